"""The contract with Ray's private names, checked without starting Ray."""

import inspect
import re
from pathlib import Path
from unittest.mock import Mock

import ray
from ray._private import auto_init_hook, ray_constants, services
from ray._raylet import AuthenticationTokenLoader

import fleet
from fleet.cluster import connection, ray_private


def test_no_other_file_reaches_into_ray():
    private = re.compile(r"\bray(\.\w+)*\._[a-z]|from ray\S* import .*\b_[a-z]|\b_node_ip_address")
    files = Path(fleet.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["ray_private.py"]


def test_a_call_without_a_cluster_starts_none_once_that_is_disabled(monkeypatch):
    monkeypatch.setattr(auto_init_hook, "enable_auto_connect", True)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", init := Mock())
    auto_init_hook.auto_init_ray()
    assert init.call_count == 1
    ray_private.disable_auto_init()
    auto_init_hook.auto_init_ray()
    assert init.call_count == 1


def test_each_private_cluster_is_given_its_own_token():
    for _ in range(2):
        with connection.using(environment := connection.private_environment()):
            token = AuthenticationTokenLoader.instance().get_raw_token()
        assert token == environment["RAY_AUTH_TOKEN"]


def test_on_loopback_ray_looks_for_no_other_address(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(ray._private.worker, "_global_node", None)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "10.0.0.7")
    assert services.get_node_ip_address() == "10.0.0.7"
    with ray_private.on_loopback():
        assert services.get_node_ip_address() == "127.0.0.1"
    assert ray_constants.ENABLE_RAY_CLUSTER


def test_a_driver_can_name_its_node(monkeypatch):
    source = inspect.getsource(ray.init)
    monkeypatch.setattr(ray, "init", init := Mock())
    ray_private.join_from("10.0.0.7", "10.0.0.1:6379", None)
    (option,) = (name for name, value in init.call_args.kwargs.items() if value == "10.0.0.7")
    assert f'kwargs.pop("{option}"' in source
