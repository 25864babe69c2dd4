"""vLLM workers whose kernels keep weights that a reload should have replaced."""

from pathlib import Path

from vllm.v1.worker.cpu_worker import CPUWorker

from fleet.sync.checkpoint import read_checkpoint


class StaleExpertWorker(CPUWorker):
    """One expert has its first weights, whatever is loaded."""

    def _expert(self):
        return self.get_model().model.layers[0].mlp.experts.routed_experts.w2_weight.data[2]

    def start_weight_update(self):
        self._kept = self._expert().clone()
        super().start_weight_update()

    def finish_weight_update(self):
        super().finish_weight_update()
        self._expert().copy_(self._kept)


class LateExpertsWorker(CPUWorker):
    """Its experts are always one load behind, which loading the same weights would hide."""

    _next = None

    def _experts(self):
        return (
            self.get_model().model.layers[0].block_sparse_moe.experts.routed_experts.w2_weight.data
        )

    def finish_weight_update(self):
        super().finish_weight_update()
        late, self._next = self._next, self._experts().clone()
        if late is not None:
            self._experts().copy_(late)


class WakingWorker(CPUWorker):
    _woke = False

    def wake_up(self, tags=None):
        self._woke = True


class RereadingWorker(WakingWorker):
    """After a wake, it reads the checkpoint again over what was loaded."""

    def finish_weight_update(self):
        super().finish_weight_update()
        if self._woke:
            self.get_model().load_weights(read_checkpoint(Path(self.model_config.model)))


class MovingWorker(WakingWorker):
    """The first load after a wake leaves a buffer at another address."""

    def finish_weight_update(self):
        super().finish_weight_update()
        if self._woke:
            self._woke, rotary = False, self.get_model().model.layers[0].self_attn.rotary_emb
            rotary.cos_sin_cache = rotary.cos_sin_cache.clone()
