"""A user's reward or tool, held by name so that another process can import and call it too."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fleet.errors import ConfigError, describe

if TYPE_CHECKING:
    from fleet import Fleet


@dataclass(frozen=True)
class Function:
    module: str
    name: str
    folder: str
    """Searched for the module first."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of every call."""
    harmless: bool = False
    """It can neither hang nor crash, so it needs no process of its own."""
    is_async: bool = False
    names: tuple[str, ...] = ()
    """Of its parameters."""
    takes_any: bool = True
    requires: tuple[str, ...] = ()
    takes_fleet: bool = False
    """It is a reward that is also given the fleet's handle, by the process that calls it."""

    @classmethod
    def find(cls, key: str, spec: str, **known: Any) -> "Function":
        """`module:function`, or `path/to/file.py:function`."""
        module, _, name = spec.rpartition(":")
        if not (module and name):
            raise ConfigError(f"{key}: expected module:function, not {spec!r}")
        file = Path(module).expanduser().absolute() if module.endswith(".py") else None
        if file and not (file.is_file() and file.stem.isidentifier()):
            raise ConfigError(f"{key}: {module} is not a file that Python can import")
        folder = str(file.parent) if file else os.getcwd()
        function = cls(file.stem if file else module, name, folder, **known)
        try:
            parameters = inspect.signature(found := function.load()).parameters.values()
        except (Exception, SystemExit) as error:
            raise ConfigError(f"{key}: cannot load {spec}: {describe(error)}") from None
        if file and not file.samefile(getattr(sys.modules[file.stem], "__file__", ".")):
            raise ConfigError(f"{key}: another module is named {file.stem}, so rename {module}")
        if any(p.kind is p.POSITIONAL_ONLY for p in parameters):
            raise ConfigError(f"{key}: {name} is called by keyword, so remove its /")
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        needs = (p.name for p in named if p.default is p.empty and p.name not in function.fixed)
        return replace(
            function,
            is_async=any(map(inspect.iscoroutinefunction, (found, type(found).__call__))),
            names=tuple(p.name for p in named),
            takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
            requires=tuple(needs),
        )

    def load(self) -> Callable[..., Any]:
        if self.folder not in sys.path:
            sys.path.insert(0, self.folder)
        found: Callable[..., Any] = attrgetter(self.name)(import_module(self.module))
        return found

    def as_reward(self) -> "Function":
        """A reward that names `fleet` means the handle. A tool's arguments are the model's."""
        names, requires = (
            tuple(n for n in one if n != "fleet") for one in (self.names, self.requires)
        )
        return replace(self, names=names, requires=requires, takes_fleet="fleet" in self.names)

    def choose(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments to call it with: those on offer that it takes, and the fixed ones."""
        taken = {k: v for k, v in offered.items() if self.takes_any or k in self.names}
        return taken | dict(self.fixed)


class Outcome(NamedTuple):
    value: Any = None
    failure: str | None = None


class FunctionCall(NamedTuple):
    function: Function
    arguments: Mapping[str, Any]
    convert: Callable[[Any], Any]
    """Checks the result, and turns it into something that can be sent back."""

    def begin(self, fleet: "Fleet | None") -> Any:
        """The function's result, which may have to be awaited."""
        handle = {"fleet": fleet} if self.function.takes_fleet else {}
        return self.function.load()(**{**self.arguments, **handle})

    async def run(self, fleet: "Fleet | None" = None) -> Outcome:
        try:
            result = self.begin(fleet)
            return Outcome(self.convert(await result if inspect.isawaitable(result) else result))
        except (Exception, SystemExit) as error:
            return failed(error)


def failed(error: BaseException) -> Outcome:
    traceback.print_exception(error)
    return Outcome(failure=describe(error))
