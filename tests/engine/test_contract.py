"""What the fleet assumes of vLLM, checked against the installed one without starting an engine."""

import ast
import inspect
import pickle
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import get_args
from unittest.mock import create_autospec

import pytest
import torch
import vllm
from packaging.version import Version
from vllm import AsyncEngineArgs, CompletionOutput, RequestOutput, envs
from vllm.config import (
    AttentionConfig,
    CacheConfig,
    CompilationConfig,
    ParallelConfig,
    StructuredOutputsConfig,
)
from vllm.config.lora import MaxLoRARanks
from vllm.logprobs import Logprob
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER as LOADERS
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.outputs import WeightVersionSpan
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.stats import RequestStateStats
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

from fleet import Sampling
from fleet.bench.tiny import language_model_of, save_as_released
from fleet.config import load_config
from fleet.engine import engine, environment, lora, private
from fleet.engine.audit import Audit
from fleet.engine.protocol import Request
from fleet.engine.transfer import StoreTransferEngine
from fleet.engine.worker import WorkerExtension
from fleet.packed import Packed, pack
from fleet.plan import make_plan
from fleet.plan.checks import REFUSED_ENGINE_KEYS
from fleet.profiles import EVERY_PROFILE, PROFILES
from fleet.sync.adapter import RANKS, factor_names, ranks_of
from fleet.sync.export import Exporter
from tests.support.layers import CPU, worker_context
from tests.support.models import adapted, load, save, tiny_model
from tests.support.weights import staged

pytestmark = pytest.mark.contract

SOURCES = sorted(file for top in ("fleet", "jobs") for file in Path(top).rglob("*.py"))
GPU_CONFIGS = [f for f in sorted(Path("configs").glob("*")) if load_config(f).device == "cuda"]


@pytest.mark.parametrize("file", [f for f in SOURCES if "from vllm" in f.read_text()], ids=str)
def test_every_name_that_we_import_exists(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm"):
            module = import_module(node.module)
            for alias in node.names:
                assert hasattr(module, alias.name) or import_module(f"{node.module}.{alias.name}")


def test_our_worker_methods_collide_with_none_of_vllms():
    ours = {name for name in vars(WorkerExtension) if not name.startswith("__")}
    assert ours and not ours & set(dir(Worker))


def test_the_gpu_runner_keeps_its_kv_where_we_wipe_it():
    assert "self.kv_caches = [" in inspect.getsource(GPUModelRunner)


def test_the_arguments_that_we_refuse_exist():
    assert REFUSED_ENGINE_KEYS.keys() <= {field.name for field in fields(AsyncEngineArgs)}


@pytest.fixture
def llm():
    """It takes only the calls that AsyncLLM's signatures take."""

    async def stream(*_, **__):
        logprobs = [{7: Logprob(-1.0)}]
        spans = [WeightVersionSpan(version="3", start=0, end=1)]
        completion = CompletionOutput(0, "", [7], None, logprobs, finish_reason="length")
        completion.weight_versions = spans
        yield RequestOutput("", None, [5], [None], [completion], True, metrics=RequestStateStats())

    llm = create_autospec(AsyncLLM, instance=True)
    llm.model_config = SimpleNamespace(max_model_len=8, hf_config=None, multimodal_config=None)
    llm.vllm_config = SimpleNamespace(
        cache_config=CacheConfig(),
        parallel_config=ParallelConfig(),
        structured_outputs_config=StructuredOutputsConfig(),
    )
    llm.generate.side_effect = stream
    report = {"violations": [], "kernels": [], "weights": [], "hardware": ""}
    replies = {"fleet_rank": (None, 0, []), "fleet_check": (None, 0.0)}
    llm.collective_rpc.side_effect = lambda method, **_: [replies.get(method, report)]
    return llm


@pytest.mark.anyio
async def test_our_calls_fit_the_engines_signatures(llm, monkeypatch, tiny_llama):
    assert "weight_versions" in {field.name for field in fields(CompletionOutput)}
    inspect.signature(AsyncLLM.from_engine_args).bind(engine_args=None)
    monkeypatch.setattr(AsyncLLM, "from_engine_args", lambda _: llm)
    plan = make_plan(load_config({"model": tiny_llama, "pools": {"a": {}}}))
    ours = await engine.Engine.create(plan.pools[0], lora_rank=12)
    await ours.check_start(plan.config.pools["a"], "node", prove=False)
    await ours.adaptable()
    rollout = await ours.generate(Request(Packed(pack([5])), Sampling(), seed=1, timeout=10))
    assert (rollout.error, rollout.weight_versions) == (None, ((3, 1),))
    assert await ours.score(Packed(pack([5, 7]))) == pack([-1.0], "f")
    await ours.ping()
    await ours.interrupt(0)
    llm.get_tokenizer.return_value.encode.return_value = [5]
    llm.add_request.return_value.get = lambda: anext(llm.generate.side_effect())
    assert [sample.token_ids for sample in await ours.probe()] == [[7]] * 8
    await ours.loader.reload(4, None)
    llm.finish_weight_update.assert_awaited_once_with("4")
    ours.stop()


@pytest.mark.parametrize("sm100", [False, True])
@pytest.mark.parametrize("file", GPU_CONFIGS, ids=str)
def test_every_gpu_config_is_valid_for_vllm(file, sm100, tiny_moe, monkeypatch):
    monkeypatch.setattr(engine, "on_sm100", lambda: sm100)
    config = load_config(file)
    if config.train:  # its model is on the hub; this one stands in for its shape
        config.model, config.train, config.engine["max_model_len"] = str(tiny_moe), None, 512
    plan = make_plan(config, to_start=False)
    for pool in plan.pools:
        for plugin in PROFILES[pool.profile].plugins(plan.model.shape):
            import_module(plugin)
        arguments = AsyncEngineArgs(model=str(tiny_moe), **engine.engine_arguments(pool))
        # These hold what arrived as dictionaries and strings, and refuse what they do not know.
        assert isinstance(arguments.compilation_config, CompilationConfig)
        assert is_dataclass(arguments.attention_config)
        AttentionConfig(backend=arguments.attention_backend)
        assert arguments.quantization in (None, *QUANTIZATION_METHODS)
        assert arguments.load_format in LOADERS
        variables = environment.required_variables(plan) | PROFILES[pool.profile].cuda_environment
        if not private._HAS_RELOAD_MODES:
            del variables["VLLM_RELOAD_MODE"], variables["VLLM_MAX_STOP_TOKEN_IDS"]
        assert {name for name in variables if "VLLM" in name} <= envs.environment_variables.keys()


@pytest.fixture(autouse=True)
def _layerwise(monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")  # as in every replica


def load_image(transfer, image):
    transfer.start_weight_update()
    update = [*image.paths.values()], image.sums.tobytes(), pickle.dumps(image.layout)
    transfer.receive_weights(transfer.update_info_cls(*update))
    transfer.finish_weight_update()


@pytest.mark.engine
@pytest.mark.parametrize("profile", ["bf16", "nvfp4"])
def test_our_reload_hooks_give_a_real_model_its_cold_start(_process_groups, tmp_path, profile):
    first, second = (save(tiny_model("qwen3_moe", n), tmp_path / str(n)) for n in (0, 1))

    import_module("fleet.profiles.nvfp4.moe")  # its plugin

    def cold_start(folder):
        arguments = AsyncEngineArgs(
            model=str(folder), enforce_eager=True, **EVERY_PROFILE, **PROFILES[profile].fixed
        )
        with worker_context(arguments.create_engine_config()) as config:
            return get_model(vllm_config=config), config

    model, config = cold_start(first)
    audit, exporter = Audit(model, CPU, PROFILES[profile]), Exporter(first)
    transfer = StoreTransferEngine(config.weight_transfer_config, config, CPU, model)
    with worker_context(config), staged(exporter, second) as image:
        audit.before_load()
        load_image(transfer, image)
    assert (audit.after_load(), transfer.faults()) == ([], [])
    assert [(k["builds"], k["conversions"]) for k in audit.kernels()] == [(1, 2)] * 2
    assert not transfer.recording.whole
    expected = cold_start(second)[0].state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.engine
def test_an_adapter_goes_into_vllms_lora_layers_and_the_experts_keep_their_kernel(
    _process_groups, tiny_moe
):
    exporter, modules = Exporter(tiny_moe), ["model.layers.1.self_attn.k_proj", "model.nowhere"]
    modules += ["model.embed_tokens", "lm_head"]
    sides = [(128, 128), (128, 128), (320, 128), (128, 320)]
    factors = {}
    for module, (inputs, outputs) in zip(modules, sides, strict=True):
        a, b = factor_names(module)
        factors |= {a: torch.ones(4, inputs), b: torch.ones(outputs, 4)}
    options = {"enforce_eager": True, **lora.engine_arguments(4), **EVERY_PROFILE}
    with worker_context(AsyncEngineArgs(str(tiny_moe), **options).create_engine_config()) as config:
        model = get_model(vllm_config=config)
        manager = LRUCacheWorkerLoRAManager(config, CPU, model.embedding_modules)
        manager.create_lora_manager(model, config)
        assert {"k_proj", "o_proj"} <= set(lora.adaptable(model))
        audit = Audit(model, CPU, PROFILES["bf16"])
        transfer = StoreTransferEngine(config.weight_transfer_config, config, CPU, model)
        with staged(exporter, load(tiny_moe).state_dict() | factors) as image:
            audit.before_load()
            load_image(transfer, image)
            transfer.install_adapter()
    assert (audit.after_load(), manager.list_adapters()) == ([], {lora.REQUEST.lora_int_id})
    assert [kernel["method"] for kernel in audit.kernels()] == ["Bf16MoEMethod"] * 2
    slots = model.model.layers[1].self_attn.qkv_proj.lora_b_stacked
    assert [slot.sum() for slot in slots] == [0, 512, 0]
    lost = "lora.model.nowhere.A was never consumed (and 1 more)"
    assert transfer.faults() == [("ledger", lost)]


@pytest.mark.engine
@pytest.mark.parametrize(
    ("kind", "text_only"), [("gemma3", False), ("qwen3_5", True), ("idefics3", True)]
)
def test_an_adapter_of_a_vision_models_language_layers_finds_them(
    _process_groups, tmp_path, kind, text_only
):
    peft = pytest.importorskip("peft")
    folder = save_as_released(trained := tiny_model(kind), tmp_path)
    targets = r"(?!.*(vis|connector)).*\.(q_proj|down_proj|in_proj_qkv)"
    trained = language_model_of(trained) if text_only else trained
    trained = adapted(trained, peft.LoraConfig(target_modules=targets))
    options = {"enforce_eager": True, **lora.engine_arguments(8), **EVERY_PROFILE}
    with worker_context(AsyncEngineArgs(str(folder), **options).create_engine_config()) as config:
        model = get_model(vllm_config=config)
        manager = LRUCacheWorkerLoRAManager(config, CPU, model.embedding_modules)
        manager.create_lora_manager(model, config)
        transfer = StoreTransferEngine(config.weight_transfer_config, config, CPU, model)
        with staged(Exporter(folder), trained, adapter_only=True) as image:
            update = [*image.paths.values()], image.sums.tobytes(), pickle.dumps(image.layout)
            transfer.receive_adapter(transfer.update_info_cls(*update))
            transfer.install_adapter()
        assert transfer.faults() == []
        assert {module.rpartition(".")[2] for module in ranks_of(image.layout.manifest)} <= set(
            lora.adaptable(model)
        )
    layers = model.lora_manager.modules.values()
    assert sum(bool(layer.lora_b_stacked[0].any()) for layer in layers) == 4


@pytest.mark.engine
def test_modules_whose_adapters_vllm_would_misapply_are_not_offered(_process_groups, tmp_path):
    folder = save(tiny_model("llama4_text"), tmp_path)
    arguments = AsyncEngineArgs(str(folder), enforce_eager=True, **EVERY_PROFILE)
    with worker_context(arguments.create_engine_config()) as config:
        model = get_model(vllm_config=config)
        model.kv_b_proj = ReplicatedLinear(8, 8)
    offered = set(lora.adaptable(model))
    assert offered & {"q_proj", "k_proj", "v_proj"} == {"v_proj"}
    assert ("kv_b_proj" in offered) == (Version(vllm.__version__).release >= (0, 36))


def test_vllm_prepares_for_the_ranks_that_we_ask_for():
    assert set(RANKS) <= set(get_args(MaxLoRARanks))


@pytest.mark.engine
def test_a_routers_fp32_bias_reaches_the_engine_exact(_process_groups, tmp_path):
    trained = load(save(tiny_model("glm4_moe").bfloat16(), tmp_path))
    bias = trained.model.layers[1].mlp.gate.e_score_correction_bias.normal_()
    arguments = AsyncEngineArgs(model=str(tmp_path), enforce_eager=True, **EVERY_PROFILE)
    with worker_context(arguments.create_engine_config()) as config:
        model = get_model(vllm_config=config)
        transfer = StoreTransferEngine(config.weight_transfer_config, config, CPU, model)
        with staged(Exporter(tmp_path), trained) as image:
            load_image(transfer, image)
    assert model.model.layers[1].mlp.gate.e_score_correction_bias.equal(bias)


@pytest.mark.engine
@pytest.mark.parametrize("left_out", [False, True])
@pytest.mark.parametrize("ignored_bias", [False, True])
def test_the_ledger_follows_vllms_loaders(_process_groups, tmp_path, left_out, ignored_bias):
    """vLLM copies each bias twice, and its Qwen3 ignores transformers' bias on o_proj."""
    trained = tiny_model("qwen3_moe", attention_bias=True, tie_word_embeddings=True)
    for layer in [] if ignored_bias else trained.model.layers:
        layer.self_attn.o_proj.bias = None
    folder = save(trained, tmp_path)
    arguments = AsyncEngineArgs(model=str(folder), enforce_eager=True, **EVERY_PROFILE)
    with worker_context(arguments.create_engine_config()) as config:
        model = get_model(vllm_config=config)
        if left_out:  # as a vision tower that was left out
            model.model.norm = StageMissingLayer("norm")
        transfer = StoreTransferEngine(config.weight_transfer_config, config, CPU, model)
        with staged(Exporter(folder), folder) as image:
            load_image(transfer, image)
    ignored = "model.layers.0.self_attn.o_proj.bias was never consumed (and 1 more)"
    assert transfer.faults() == [("ledger", ignored)] * ignored_bias
