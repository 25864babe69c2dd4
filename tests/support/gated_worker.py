"""A vLLM worker that does not start while its model's folder holds a file named `closed`."""

from pathlib import Path

from vllm.v1.worker.cpu_worker import CPUWorker

from tests.support.live import eventually


class GatedWorker(CPUWorker):
    def load_model(self, **options):
        eventually(lambda: not Path(self.model_config.model, "closed").exists(), seconds=300)
        super().load_model(**options)
