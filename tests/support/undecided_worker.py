"""A vLLM worker whose runners ask the kernel whether to defer, before there is one."""

from vllm.v1.worker.cpu_worker import CPUWorker

from fleet.profiles.kimi_k3.miniature_vllm import MiniatureRunner


class AsksTheKernelWorker(CPUWorker):
    def load_model(self, **options):
        MiniatureRunner.experts_can_defer = lambda runner: bool(runner._quant_method.moe_kernel)
        super().load_model(**options)
