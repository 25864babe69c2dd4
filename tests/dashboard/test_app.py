import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from fleet import ConfigError
from fleet.bench.dashboard import dashboard
from fleet.dashboard import page
from fleet.dashboard.app import make_app
from fleet.server import web
from tests.support.runs import ScriptedRun

TOKEN = "a-long-enough-secret"


def client_of(folder, token=None, host="localhost"):
    web.guard(app := make_app(folder), token)
    return TestClient(app, f"http://{host}")


def test_the_figures_are_json_and_an_update_holds_only_the_new_steps(run):
    client = client_of(run.folder)
    first = client.get("/api/run?name=mine").json()
    assert first["steps"][4]["failed"]["rollout-0"]["errors"] == {"non_finite": 16}
    run.step()
    for epoch, steps in (first["epoch"], [6]), ("another", [1, 2, 3, 4, 5, 6]):
        update = client.get(f"/api/run?name=mine&steps=5&epoch={epoch}").json()
        assert [row["step"] for row in update["steps"]] == steps


def test_no_browser_may_guess_the_type_of_an_answer(run):
    assert client_of(run.folder).get("/api/runs").headers["x-content-type-options"] == "nosniff"


def test_the_metrics_count_errors_and_have_all_that_the_alert_rules_use(run):
    run.writer.log({"grad_norm": float("nan")})
    run.generate(failing=2, tag="eval").writer.save()
    families = text_string_to_metric_families(client_of(run.folder).get("/metrics").text)
    samples = {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}
    assert samples["fleet_rollout_errors_total", "mine", "non_finite"] == 16
    assert samples["fleet_rollout_errors_total", "mine", "timeout"] == 0
    assert samples["fleet_replica_errors_total", "mine", "rollout-0"] == 16
    assert samples["fleet_tagged_errors_total", "eval", "mine", "non_finite"] == 2
    assert samples["fleet_non_finite_metrics_total", "mine"] == 1
    (group,) = yaml.safe_load(Path("deploy/alerts.yaml").read_text())["groups"]
    used = {name for rule in group["rules"] for name in re.findall(r"fleet_\w+", rule["expr"])}
    assert used and used <= {key[0] for key in samples}


def test_no_request_reads_outside_the_folder(run, tmp_path):
    outside = ScriptedRun(tmp_path / "outside", steps=1).folder
    (run.folder.parent / "link").symlink_to(outside)
    (stored := run.folder / "rollouts" / "step-000001.parquet").unlink()
    stored.symlink_to(outside / "rollouts" / stored.name)
    client = client_of(run.folder.parent)
    assert [one["name"] for one in client.get("/api/runs").json()["runs"]] == ["mine"]
    for name in ("../outside", str(outside), "link", "mine/.."):
        assert client.get("/api/run", params={"name": name}).status_code == 404
    assert client.get("/api/rollouts?name=mine&step=1").status_code == 404
    assert client.get("/static/..%2Fapp.py").status_code == 404


def test_without_a_vocabulary_tokens_are_ids_and_a_damaged_file_is_named(run):
    (run.folder / "tokenizer.json").unlink()
    client = client_of(run.folder)
    bad = client.get("/api/rollouts?name=mine&step=5").json()["rollouts"][0]["first_non_finite"]
    assert (bad["index"], int(bad["token"])) == (2, bad["id"])
    (run.folder / "rollouts" / "step-000005.parquet").write_bytes(b"torn")
    assert "cannot read step-000005" in client.get("/api/rollouts?name=mine&step=5").text
    assert "cannot read step-000005" in page.report(run.folder)


def test_configs_differ_without_showing_a_secret(tmp_path):
    config = "{{model: {0}, engine: {{hf_token: {0}-SECRET}}, max_tokens: {1}, task: {2}}}"
    ScriptedRun(tmp_path / "a", config=config.format("a", 1, "{dataset: 'https://u:SECRET@h/d'}"))
    ScriptedRun(tmp_path / "b", config=config.format("b", 2, "{token: '${oc.env:T}'}"))
    old = shutil.copytree(Path(__file__).parents[1] / "released/killed", tmp_path / "old")
    (old / "config.yaml").write_text("{model: a, task: {system: SECRET of the environment}}")
    answer = client_of(tmp_path).get("/api/configs?name=a&name=b&name=old")
    keys = {key: [*values.values()] for key, values in answer.json()["keys"].items()}
    assert (keys["model"], keys["max_tokens"]) == (['"a"', '"b"', '"a"'], ["1", "2", None])
    assert keys["engine.hf_token"] == ["(hidden text 1)", "(hidden text 2)", None]
    assert keys["task.token"][1] == '"${oc.env:T}"'
    assert "SECRET" not in answer.text and "-SECRET" not in page.report(tmp_path)


def test_loopback_answers_only_to_its_own_name(run):
    assert client_of(run.folder, host="127.0.0.1").get("/").status_code == 200
    assert client_of(run.folder, host="rebound.example").get("/api/runs").status_code == 403


def test_any_other_address_needs_a_token(run, monkeypatch):
    monkeypatch.setenv("FLEET_TOKEN", "short")
    monkeypatch.setattr(web.socket, "create_server", pytest.fail)
    with pytest.raises(ConfigError, match="set FLEET_TOKEN"):
        web.listen("0.0.0.0", 0)
    client = client_of(run.folder, TOKEN, host="node.example")
    assert {client.get(path).status_code for path in ("/", "/metrics", "/?token=é")} == {401}
    assert client.get("/metrics", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
    assert "fleet_step" in client.get(f"/metrics?token={TOKEN}").text
    assert "token" not in str(client.get(f"/?token={TOKEN}").url)
    assert client.get("/api/runs").status_code == 200


def test_a_token_that_is_set_is_required_on_loopback(run, monkeypatch):
    monkeypatch.setenv("FLEET_TOKEN", "short")
    with dashboard(run.folder) as address, httpx.Client(timeout=60) as browser:
        root = address.partition("/?")[0]
        assert browser.get(f"{root}/api/runs").status_code == 401
        browser.get(address.replace("$FLEET_TOKEN", "short"))
        assert browser.get(f"{root}/api/runs").status_code == 200


def test_the_cookie_that_other_ports_are_sent_is_only_good_for_reading_this_one(run):
    client = client_of(run.folder, TOKEN, host="node.example:1")
    client.get(f"/?token={TOKEN}")
    (cookie,) = client.cookies.values()
    assert TOKEN not in cookie
    assert client.post("/api/runs").status_code == 401
    elsewhere = {"Cookie": f"fleet-2={cookie}", "Authorization": f"Bearer {cookie}"}
    assert client.get("http://node.example:2/api/runs", headers=elsewhere).status_code == 401


@pytest.mark.parametrize("token", ["sécret", "secret\n", " "])
def test_a_token_that_no_client_could_send_is_refused(token, monkeypatch):
    monkeypatch.setenv("FLEET_TOKEN", token)
    with pytest.raises(ConfigError, match="FLEET_TOKEN: must be printable ASCII"):
        web.listen("127.0.0.1", 0)


def test_it_starts_without_ray_torch_or_vllm():
    code = "import sys, fleet.dashboard.app; assert not {'ray', 'torch', 'vllm'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
