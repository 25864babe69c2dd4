"""How the configs of several runs differ."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from fleet.dashboard.index import current
from fleet.dashboard.run import Run
from fleet.errors import describe
from fleet.runs import records

SECRET_KEY = re.compile(
    r"(token|key|secret|password|credentials?|auth\w*)$|storage_options|headers", re.I
)
SECRET_ADDRESS = re.compile(r"://\S*[@?]")


def differences(runs: Mapping[str, Run]) -> dict[str, Any]:
    """Under `keys`, each key that differs has its value in each run, as text or as null.

    Text that looks like a secret is hidden. So is text that only runs of 0.1.0 have, since that
    release saved what it had read from the environment.
    """
    configs, is_safe, problems = dict[str, dict[str, str]](), set[str](), []
    for name, run in runs.items():
        with current(run):
            file = run.started and run.started.config
        try:
            if not (path := run.file(file or records.CONFIG)):
                raise FileNotFoundError("it is missing")
            configs[name] = dict(_flat(yaml.safe_load(path.read_bytes())))
        except (OSError, yaml.YAMLError) as error:
            problems.append(f"The config of {name} cannot be read: {describe(error)}")
        else:
            is_safe.update(configs[name].values() if file else ())
    keys = {}
    for key in dict.fromkeys(key for config in configs.values() for key in config):
        values = {name: config.get(key) for name, config in configs.items()}
        if key != "run_dir" and len(distinct := [*dict.fromkeys(values.values())]) > 1:
            texts = [one for one in distinct if one and '"' in one]
            texts = [one for one in texts if one not in is_safe or _is_secret(key, one)]
            hidden = {text: f"(hidden text {number})" for number, text in enumerate(texts, 1)}
            keys[key] = {name: hidden.get(value or "", value) for name, value in values.items()}
    return {"keys": keys, "problems": problems}


def _is_secret(key: str, text: str) -> bool:
    is_variable = re.fullmatch(r'"\$\{oc\.env:\w+\}"', text)
    return bool(SECRET_KEY.search(key) or SECRET_ADDRESS.search(text)) and not is_variable


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}" if key else str(name))
    else:
        yield key, json.dumps(value, ensure_ascii=False, default=str)
