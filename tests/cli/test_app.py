import json
import subprocess
import sys

import pytest

from fleet import FleetError, main
from fleet.bench import suite
from fleet.bench.measure import compare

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


@pytest.mark.parametrize("command", [["run"], ["check", "configs/local.yaml"]])
def test_a_bad_config_exits_2_with_one_line(command, capsys):
    assert exit_status(*command, "train.stepz=1") == 2
    assert capsys.readouterr().err == "error: train.stepz: unknown key. Did you mean: 'steps'?\n"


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
