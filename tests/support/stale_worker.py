"""A vLLM worker whose kernel keeps one expert's first weights, whatever is loaded."""

from vllm.v1.worker.cpu_worker import CPUWorker


class StaleExpertWorker(CPUWorker):
    def _expert(self):
        return self.get_model().model.layers[0].mlp.experts.routed_experts.w2_weight.data[2]

    def start_weight_update(self):
        self._kept = self._expert().clone()
        super().start_weight_update()

    def finish_weight_update(self):
        super().finish_weight_update()
        self._expert().copy_(self._kept)
