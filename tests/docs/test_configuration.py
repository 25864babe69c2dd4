"""docs/configuration.md lists every key of the schema, with its default, range and docstring."""

import ast
import inspect
import re
from dataclasses import MISSING, fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

import omegaconf

from fleet.config.schema import Config

PAGE = Path(__file__).parents[2] / "docs/configuration.md"


def docstrings(section):
    """Python keeps no docstring of a field, so they are read from the source."""
    body = ast.parse(inspect.getsource(section)).body[0].body
    return {
        field.target.id: following.value.value
        for field, following in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def default_of(field):
    value = field.default_factory() if field.default is MISSING else field.default
    if value == omegaconf.MISSING:
        return "required"
    if is_dataclass(value):
        return ""
    if isinstance(value, float):
        return f"`{value:g}`"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`".replace("None", "null")


def allowed_values(field):
    if limits := field.metadata.get("range"):
        return "{:,} to {:,}".format(*limits)
    literals = [kind for kind in (field.type, *get_args(field.type)) if get_origin(kind) is Literal]
    return ", ".join(f"`{choice}`" for kind in literals for choice in get_args(kind))


def rows(section, prefix=""):
    """A section has a row of its own only where it may be null or has named entries."""
    for field in fields(section):
        if field.metadata.get("omegaconf_ignore"):
            continue
        key = prefix + field.name
        if not is_dataclass(field.type):
            meaning = docstrings(section).get(field.name)
            assert meaning, f"{key} has no docstring in the schema"
            yield f"| `{key}` | {default_of(field)} | {allowed_values(field)} | {meaning} |"
        for inner in filter(is_dataclass, (field.type, *get_args(field.type))):
            yield from rows(inner, f"{key}.NAME." if get_origin(field.type) is dict else f"{key}.")


def test_the_reference_matches_the_schema():
    page = re.sub(r"\[([^\]]+)\]\([^)]+\)", r"\1", PAGE.read_text())  # only the page has links
    keys = page.partition("\n## Keys\n")[2].partition("\n## ")[0]
    shown = [line for line in keys.splitlines() if line.startswith("| `")]
    assert sorted(shown) == sorted(rows(Config))
