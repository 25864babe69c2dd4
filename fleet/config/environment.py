"""What the user sets in the environment. Any config value that comes from it may be a secret."""

import os
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import Any

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fleet.errors import mask

TOKEN = "FLEET_TOKEN"
LOOPBACK = "127.0.0.1"
"""The only address that the fleet's servers listen on, unless TOKEN is set."""

RESOLVER = "oc.env"
VARIABLE = r"oc\.env\s*:\s*['\"]?([\w.-]+)"

Key = tuple[Any, ...]


@dataclass
class Environment:
    """Every process that is sent a config masks these values, from the moment that it arrives."""

    templates: dict[Key, str] = field(default_factory=dict)
    """What the user wrote, for each key that depends on a variable."""
    masks: dict[str, str] = field(default_factory=dict, repr=False)
    values: dict[Key, Any] = field(default_factory=dict, repr=False)
    """What each template gave."""

    def __post_init__(self) -> None:
        mask(self.masks)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.templates, self.masks, self.values)

    @classmethod
    def of(cls, written: dict[Any, Any]) -> "Environment":
        """A key depends on a variable if removing the keys that name one changes its value."""
        candidates = {key: text for key, text in leaves(written) if "${" in str(text)}
        without = deepcopy(written)
        for key, text in candidates.items():
            if RESOLVER in text:
                put(without, key, MISSING)
        whole, blind = OmegaConf.create(written), OmegaConf.create(without)
        templates: dict[Key, str] = {}
        masks: dict[str, str] = {}
        for key, text in candidates.items():
            if (value := find(whole, key)) != find(blind, key):
                templates[key] = text
                masks |= {str(part): text for _, part in leaves(value)}
        for name in re.findall(VARIABLE, " ".join(candidates.values())):
            masks[os.environ.get(name, "")] = f"${{{RESOLVER}:{name}}}"
        folder = str(find(whole, ("run_dir",)))  # its name is no secret, and users must be told it
        return cls(templates, {value: text for value, text in masks.items() if value not in folder})

    def unresolve(self, resolved: dict[Any, Any]) -> dict[Any, Any]:
        """Put the templates back, but not in keys that were given other values since."""
        written = deepcopy(resolved)
        for key, text in self.templates.items():
            now, given = find(resolved, key), self.values[key]
            extended = type(now) is type(given) is dict and given.items() <= now.items()
            if now == given or extended:
                put(written, key, text)
        return written


def leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*key, name))
    else:
        yield key, value


def put(values: Any, key: Key, value: Any) -> None:
    reduce(getitem, key[:-1], values)[key[-1]] = value


def find(values: Any, key: Key) -> Any:
    """MISSING if there is no value, or if it does not resolve."""
    try:
        value = reduce(getitem, key, values)
        if OmegaConf.is_config(value):
            return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        return value
    except (OmegaConfBaseException, LookupError, TypeError):
        return MISSING
