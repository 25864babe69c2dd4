"""A vLLM worker that dies whenever it is given one prompt."""

import os

from vllm.v1.worker.cpu_worker import CPUWorker

CRASHING = [13, 13, 13]


class Worker(CPUWorker):
    def execute_model(self, step):
        if any(request.prompt_token_ids == CRASHING for request in step.scheduled_new_reqs):
            os._exit(1)
        return super().execute_model(step)
