"""Routed experts on a CPU.

vLLM records them only in its V2 model runner, which on a CPU needs a Triton that PyPI lacks. These
two connect the same recorder to the V1 runner, so the engine's outputs are the same either way.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.distributed.aux_output_connector.connector import AuxOutputSchedulerConnector
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.worker.cpu_worker import CPUWorker


class RoutingScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.aux_output_connector = AuxOutputSchedulerConnector()


class RoutingWorker(CPUWorker):
    def initialize_from_config(self, kv_cache_config: Any) -> None:
        super().initialize_from_config(kv_cache_config)
        model = self.get_model()
        self._recorder = get_aux_output_connector(model, self.vllm_config, kv_cache_config)

    def execute_model(self, scheduler_output: Any) -> Any:
        self._recorder.begin_step(scheduler_output.aux_output_connector_metadata)
        self._scheduled = scheduler_output.num_scheduled_tokens
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        output, batch = super().sample_tokens(grammar_output), self.model_runner.input_batch
        as_in_v2 = SimpleNamespace(
            req_ids=batch.req_ids,
            query_start_loc_np=np.cumsum([0, *map(self._scheduled.get, batch.req_ids)]),
            num_computed_tokens_np=batch.num_computed_tokens_cpu[: batch.num_reqs].copy(),
        )
        if pending := self._recorder.prepare_output(as_in_v2):  # on the first rank only
            sampled = np.array(list(map(len, output.sampled_token_ids)))
            pending.enqueue_cpu_copy(sampled, np.zeros_like(sampled))
            output.aux_output_connector_output = pending.process_output()
        return output
