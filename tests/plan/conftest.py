import json

import pytest

from fleet.config import load_config
from fleet.plan import make_plan
from tests.support.sizes import DEFAULT_SIZES


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """The default job, of which planning reads only the model's sizes."""
    folder = tmp_path_factory.mktemp("sizes")
    (folder / "config.json").write_text(json.dumps(DEFAULT_SIZES))
    (folder / "model.safetensors").touch()
    on_gpus = [f"model={folder}", "device=cuda"]
    return lambda *overrides: make_plan(load_config("configs/local.yaml", [*on_gpus, *overrides]))
