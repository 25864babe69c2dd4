"""AsyncLLM's methods, over an engine core in this process that steps only when it is asked to."""

from types import SimpleNamespace

from vllm.v1.engine.llm_engine import LLMEngine


class SteppedLLM:
    def __init__(self, arguments):
        self._engine = LLMEngine.from_vllm_config(arguments.create_engine_config())
        self._core = self._engine.engine_core.engine_core
        self._outputs = {}
        self.vllm_config, self.model_config = self._engine.vllm_config, self._engine.model_config
        self.get_tokenizer = self._engine.get_tokenizer
        self.shutdown = self._core.shutdown

    async def collective_rpc(self, method, args=(), kwargs=None):
        return self._core.collective_rpc(method, None, args, kwargs)

    async def init_weight_transfer_engine(self, request):
        await self.collective_rpc("init_weight_transfer_engine", (request.init_info,))

    async def start_weight_update(self):
        await self.collective_rpc("start_weight_update")

    async def update_weights(self, request):
        await self.collective_rpc("update_weights", (request.update_info,))

    async def finish_weight_update(self, version):
        await self.collective_rpc("finish_weight_update")
        await self.update_weight_version(version)

    async def update_weight_version(self, version):
        self._core.set_weight_version(version)

    async def pause_generation(self, *, mode, clear_cache):
        self._core.pause_scheduler(mode, clear_cache)

    async def resume_generation(self):
        self._core.resume_scheduler()

    async def sleep(self, level):
        self._core.sleep(level)

    async def wake_up(self, tags=None):
        return self._core.wake_up(tags)

    async def add_request(self, name, prompt, params, lora_request):
        self._engine.add_request(name, prompt, params, lora_request=lora_request)

        async def get():
            while self._core.scheduler.has_requests() or self._core.batch_queue:
                self._outputs |= {output.request_id: output for output in self._engine.step()}
            return self._outputs.pop(name)

        return SimpleNamespace(get=get)
