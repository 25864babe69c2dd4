import os
import pickle
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from fleet import ConfigError, FleetError, main
from fleet.config import dump_config, load_config
from tests.support.live import eventually

SECRET = "hf_s3cr3t\\'t0ken"
BASE = {"model": "m", "pools": {"a": {}}}
FROM_THE_ENVIRONMENT = "engine.hf_token=${oc.env:SECRET}"


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setattr("fleet.errors.MASKS", {})
    monkeypatch.setenv("SECRET", SECRET)
    monkeypatch.setenv("OPTIONS", "{token: an0ther-s3cr3t, retries: 3}")
    monkeypatch.setenv("COUNT", "4")


@pytest.mark.parametrize(
    "override",
    [
        "task.system=Bearer ${oc.env:SECRET}",
        "task.system=${engine.hf_token}",
        "task.system=${oc.select:engine.hf_token,none}",
        "engine.other=${.hf_token}",
        "task.options=${engine}",
        "task.options=${oc.decode:${oc.env:OPTIONS}}",
        "task.tools=[a, '${oc.env:SECRET}']",
        "pools.a.replicas=${oc.env:COUNT}",
    ],
)
def test_a_saved_config_holds_no_value_of_the_environment_and_reads_back(override):
    config = load_config(BASE, [FROM_THE_ENVIRONMENT, override, "run_dir=runs/${seed}"])
    assert config.engine["hf_token"] == SECRET
    for copy in (config, load_config(config), pickle.loads(pickle.dumps(config))):
        saved = dump_config(copy)
        assert "s3cr3t" not in saved and "replicas: 4" not in saved
        assert load_config(yaml.safe_load(saved)) == config
        assert "run_dir: runs/0" in saved


def test_a_key_that_was_given_another_value_is_saved_with_that():
    config = load_config(BASE, ["model=${oc.env:SECRET}"])
    assert load_config(replace(config, model="other")).model == "other"


@pytest.mark.parametrize(
    "key", ["seed", "device", "train.pool", "model", "engine.max_num_seqs", "task.reward"]
)
def test_no_message_quotes_one(key, tiny_llama, capsys):
    with pytest.raises(SystemExit):
        main(["check", "configs/local.yaml", f"model={tiny_llama}", key + "=${oc.env:SECRET}"])
    message = capsys.readouterr().err
    assert message.startswith(f"error: {key}: ") and "s3cr3t" not in message


def test_nor_does_an_error_that_a_program_catches():
    with pytest.raises(ConfigError, match=r"seed: .*'\$\{oc.env:SECRET\}'") as caught:
        load_config(BASE, ["seed=${oc.env:SECRET}"])
    assert "s3cr3t" not in str(caught.value)


def test_check_prints_the_variables_name(tiny_llama, monkeypatch, capsys):
    monkeypatch.setenv("MODEL", str(tiny_llama))
    with pytest.raises(SystemExit, match="0"):
        main(["check", "configs/local.yaml", "model=${oc.env:MODEL}"])
    assert "Model: ${oc.env:MODEL}, about" in capsys.readouterr().out


def test_a_process_that_is_sent_a_config_masks_its_log_to_the_last_line(tmp_path):
    script = """
import os, pickle, sys
from pathlib import Path
from fleet.runs.logs import send_output_to
config = pickle.load(sys.stdin.buffer)
send_output_to(Path(sys.argv[1]))
print(config.engine, config.task.options, flush=True)
os.system("echo from a child: an0ther-s3cr3t")
os.write(2, b"\\xff last words")
os.kill(os.getpid(), 9)
"""
    options = "task.options=${oc.decode:${oc.env:OPTIONS}}"
    sent = pickle.dumps(load_config(BASE, [FROM_THE_ENVIRONMENT, options]))
    elsewhere = {name: value for name, value in os.environ.items() if "s3cr3t" not in value}
    command = [sys.executable, "-c", script, log := tmp_path / "a.log"]
    subprocess.run(command, input=sent, env=elsewhere, timeout=60)
    eventually(lambda: log.read_bytes().endswith(b"\xff last words"))
    assert b"s3cr3t" not in log.read_bytes()
    assert b"${oc.env:SECRET}" in log.read_bytes() and b"from a child: ${" in log.read_bytes()


def test_nor_does_the_trainers_traceback(tmp_path, monkeypatch):
    from fleet.recipes.trainer import group

    def fail(*_, **__):
        raise OSError("it failed") from ValueError(f"cannot log in with {SECRET}")

    load_config(BASE, [FROM_THE_ENVIRONMENT])
    monkeypatch.setattr(group.ray, "get", fail)
    (tmp_path / "logs").mkdir()
    with pytest.raises(FleetError, match="the trainer failed"):
        group.TrainerGroup([], 1).attach(SimpleNamespace(run_dir=tmp_path))
    assert (tmp_path / "logs/trainer.log").read_text() == "cannot log in with ${oc.env:SECRET}"
