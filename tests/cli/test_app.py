import json
import re
import subprocess
import sys

import pytest

from fleet import FleetError, main
from fleet.bench import suite
from fleet.bench.measure import compare
from tests.support.models import save, tiny_model

HEAVY = "{'torch', 'ray', 'vllm', 'transformers', 'huggingface_hub'}"


def exit_status(*arguments):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    return caught.value.code


def test_check_prints_placement_and_memory(tiny_llama, capsys):
    assert exit_status("check", "configs/local.yaml", f"model={tiny_llama}") == 0
    output = capsys.readouterr().out
    assert all(word in output for word in ("rollout (bf16)", "trainer", "GiB", "weight store"))
    task = "train.prompts=512", "train.samples=8", "train.max_tokens=256", "train.steps=1024"
    assert exit_status("check", "configs/local.yaml", f"model={tiny_llama}", *task) == 0
    assert "up to 8.0 MiB a step, and 8.0 GiB in all" in capsys.readouterr().out


TILES = "engine.mm_processor_kwargs"


@pytest.mark.parametrize(
    ("kind", "overrides", "cause"),
    [
        ("llama", "pools.other.profile=fp8", "train.pool: is required"),
        ("llama", "pools.other.profile=fp8 train.pool=other lora.rank=4", None),
        ("llama", "weights.frozen=[model.norm.*]", "weights.frozen: is for a trainer of your own"),
        ("llama", "engine.lora_target_modules=[o_proj]", "engine.lora_target_modules: cannot be"),
        ("gpt2", "lora.rank=4 engine.model_impl=transformers", "lora: the layers to train have no"),
        ("idefics3", f"{TILES}.max_image_size.longest_edge=16", f"{TILES}: they make tiles of 16"),
        ("idefics3", f"{TILES}.max_image_size=big", f"{TILES}: the image processor fails"),
        ("idefics3", f"{TILES}.do_image_splitting=false", None),
    ],
)
def test_check_refuses_what_would_fail_after_the_start(kind, overrides, cause, tmp_path, capsys):
    model = f"model={save(tiny_model(kind), tmp_path)}"
    status = exit_status("check", "configs/local.yaml", model, *overrides.split())
    assert status == (2 if cause else 0)
    assert not cause or f"error: {cause}" in capsys.readouterr().err


def test_check_plans_for_hardware_without_the_hub_or_vllm_and_imports_nothing_slow():
    script = (
        "import atexit, sys, fleet\n"
        "from fleet.plan import installed\n"
        "installed.vllm_version, installed.engine_arguments = lambda: None, dict\n"
        f"atexit.register(lambda: print('heavy:', sorted({HEAVY} & sys.modules.keys())))\n"
        "fleet.main(['check', 'configs/qwen3_moe_8xh100.yaml', '--hardware', '8 x h100'])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    for line in (
        r"0 +0 to 7 +rollout-0 to rollout-3, trainer-0 to trainer-7",
        r"8 GPUs generating +rollout +[\d.]+ GiB +[\d.]+ GiB\s+trainer, resting +[\d.]+ GiB",
        r"8 GPUs training +rollout, asleep +2.5 GiB +-\s+trainer +[\d.]+ GiB +70.3 GiB",
        r"Kernels of rollout: BF16 experts on flashinfer_cutedsl",
        r"In all: 8 GPUs",
        r"never measured on a GPU",
        r"heavy: \['huggingface_hub'\]",
    ):
        assert re.search(line, output)


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["1xL4"], r"1 GPU +trainer .*\n +2 x rollout .*KV cache for [\d,]+ tokens"),
        (["4xL4"], "2 +trainer-0.*3 +nothing.*In all: 3 GPUs"),
        (["L4", "train=null"], "your trainer +- +[\\d.]+ GiB"),
        (["L4", "train=null", "colocate=true"], "your trainer, resting +- +1.7 GiB"),
        (["L4", "train.gpus_per_worker=0"], "1 GPU +2 x rollout"),
    ],
)
def test_the_default_job_passes_on_a_small_gpu(arguments, shown, capsys):
    assert exit_status("check", "configs/local.yaml", "--hardware", *arguments) == 0
    assert re.search(shown, capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    ("config", "hardware", "cause"),
    [
        ("nvfp4_etp4", "1xL4", "it cannot run on 1 x L4: there are too few GPUs"),
        ("nvfp4_etp4_cpu", "8xH100", "device: is cpu"),
        ("local", "", "--hardware: write it as"),
    ],
)
def test_what_cannot_run_on_the_hardware_exits_2_with_one_line(config, hardware, cause, capsys):
    assert exit_status("check", f"configs/{config}.yaml", "--hardware", hardware) == 2
    output, error = capsys.readouterr()
    assert (output, error.count("\n")) == ("", 1) and error.startswith(f"error: {cause}")


@pytest.mark.parametrize("command", [["run"], ["check", "configs/local.yaml"]])
def test_a_bad_config_exits_2_with_one_line(command, capsys):
    assert exit_status(*command, "train.samplez=1") == 2
    assert (
        capsys.readouterr().err == "error: train.samplez: unknown key. Did you mean: 'samples'?\n"
    )


def test_bench_writes_each_result_and_names_what_could_not_run(monkeypatch, tmp_path, capsys):
    def run(name):
        yield compare(name, 3.0, "s", 2.0, at_most=1.6 if name == "sender" else 1.4, load=1.0)
        if name == "sender":
            raise FleetError("planted")

    monkeypatch.setattr(suite, "run", run)
    assert exit_status("bench", "sender", "granite", "--json", str(tmp_path / "b.json")) == 1
    first, second = json.loads((tmp_path / "b.json").read_text())
    assert {"name", "value", "unit", "baseline", "target", "met"} <= first.keys()
    assert (first["met"], second["met"]) == (True, False)
    assert "(1.5x). Target at most 1.4x: MISSED [load 1]" in capsys.readouterr().out
    assert exit_status("bench", "granit") == 2


@pytest.mark.parametrize("command", ["dashboard", "report"])
def test_showing_a_folder_that_is_missing_exits_2(command, capsys):
    assert exit_status(command, "missing") == 2
    assert capsys.readouterr().err == "error: missing is not a folder\n"


def test_a_rolling_reload_that_could_not_go_on_serving_is_refused(capsys):
    assert exit_status("check", "configs/local.yaml", "weights.rolling=true") == 2
    assert "needs max_staleness" in capsys.readouterr().err


def test_bad_usage_exits_2():
    assert exit_status("chekc") == 2


@pytest.mark.parametrize("arguments", [["--help"], ["run", "seed=x"]])
def test_help_and_schema_errors_import_nothing_slow(arguments):
    script = (
        "import atexit, sys, fleet\n"
        f"atexit.register(lambda: print('heavy:', sorted({HEAVY} & sys.modules.keys())))\n"
        f"fleet.main({arguments})"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert b"heavy: []" in result.stdout


@pytest.mark.parametrize("folder", ["missing", "~nobody-at-all/x", "x" * 300])
@pytest.mark.parametrize("command", [["status"], ["scale", "2"]])
def test_a_folder_that_is_no_run_exits_2(command, folder, capsys):
    assert exit_status(command[0], folder, *command[1:]) == 2
    assert capsys.readouterr().err.endswith("is not a run directory\n")


def test_the_dashboard_benchmark_names_what_it_needs(monkeypatch, capsys):
    monkeypatch.setattr("fleet.bench.dashboard.find_spec", lambda _: None)
    assert exit_status("bench", "dashboard") == 1
    assert "pip install playwright" in capsys.readouterr().err
