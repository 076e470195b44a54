"""Run something on a module as soon as it has been imported, without importing it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

_waiting: dict[str, Callable[[ModuleType], None]] = {}


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    _waiting[name] = action
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    searching: set[str] = set()  # noqa: RUF012

    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        if name not in _waiting or name in cls.searching:
            return None
        cls.searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            cls.searching.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ in _waiting:
                    _waiting.pop(module.__name__)(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
