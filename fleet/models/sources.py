"""Reads the source of transformers and vLLM, since importing either takes many seconds.

What is not installed, or not written as expected, reads as empty.
"""

import ast
from contextlib import suppress
from functools import cache
from importlib import util
from pathlib import Path
from typing import Any

AUTO = "transformers.models.auto"


def text_of(module: str) -> str:
    return file.read_text("utf-8") if (file := _file_of(module)) else ""


def table(module: str, name: str) -> dict[str, Any]:
    """A constant that is a literal dict, or an OrderedDict of literal pairs."""
    for value in _assigned(module, name):
        with suppress(ValueError):
            return dict(ast.literal_eval(value.args[0] if isinstance(value, ast.Call) else value))
    return {}


def literals(module: str, name: str) -> set[Any]:
    """The values of a type that is a Literal."""
    parts = (part for value in _assigned(module, name) for part in ast.walk(value))
    return {part.value for part in parts if isinstance(part, ast.Constant)}


def transformers_module(model_type: str, kind: str) -> str:
    """`kind` is `configuration` or `modeling`."""
    special = table(f"{AUTO}.auto_mappings", "SPECIAL_MODEL_TYPE_TO_MODULE_NAME")
    package = special.get(model_type, model_type.replace("-", "_"))
    return f"transformers.models.{package}.{kind}_{package}"


def config_defaults(model_type: str) -> dict[str, Any]:
    """What transformers takes for each key that a config of this type leaves out."""
    name, defaults = table(f"{AUTO}.auto_mappings", "CONFIG_MAPPING_NAMES").get(model_type), {}
    for node in _statements(transformers_module(model_type, "configuration")):
        for field in node.body if isinstance(node, ast.ClassDef) and node.name == name else ():
            if isinstance(field, ast.AnnAssign) and isinstance(field.value, ast.Constant):
                defaults[ast.unparse(field.target)] = field.value.value
    return defaults


@cache
def ancestry(module: str, name: str) -> frozenset[tuple[str, str]]:
    """The module and the name of a class, and of each of its bases in the same package."""
    for node in _statements(module):
        if isinstance(node, ast.ClassDef) and node.name == name:
            bases = (ast.unparse(base).partition("[")[0] for base in node.bases)
            return frozenset([(module, name)]).union(*(ancestry(module, base) for base in bases))
    package = module.partition(".")[0]
    found = (at for *at, local in imports(module) if local == name and at[0].startswith(package))
    return frozenset().union(*(ancestry(*at) for at in found))


@cache
def imports(module: str) -> list[tuple[str, str, str]]:
    """For each `from ... import`, the module, and the name there and here."""
    file = _file_of(module)
    package = module if file and file.stem == "__init__" else module.rpartition(".")[0]
    return [
        (
            util.resolve_name("." * node.level + (node.module or ""), package),
            n.name,
            n.asname or n.name,
        )
        for statement in _statements(module)
        if not isinstance(statement, ast.ClassDef | ast.FunctionDef)
        for node in ast.walk(statement)
        if isinstance(node, ast.ImportFrom)
        for n in node.names
    ]


def _assigned(module: str, name: str) -> list[ast.expr]:
    assignments = (node for node in _statements(module) if isinstance(node, ast.Assign))
    return [node.value for node in assignments if ast.unparse(node.targets[0]) == name]


@cache
def _statements(module: str) -> list[ast.stmt]:
    return ast.parse(text_of(module)).body


def _file_of(module: str) -> Path | None:
    package, *parts = module.split(".")
    spec = util.find_spec(package) if all(map(str.isidentifier, parts)) else None
    if not (spec and spec.origin):
        return None
    path = Path(spec.origin).parent.joinpath(*parts)
    return next(filter(Path.is_file, [path / "__init__.py", path.with_suffix(".py")]), None)
