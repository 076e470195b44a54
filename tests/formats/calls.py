"""The calls that a release took. To store a release's, run this with its code, as write.py says."""

import importlib
import inspect
import json

import shmvec
from tests.formats.stored import FOLDER

CALLS = FOLDER / "calls"
MODULES = ("shmvec", "shmvec.wrappers", "shmvec.adapters.envpool")


def parameters(function):
    """Return "name" or "name=default" for each. One by keyword alone begins with ":"."""
    try:
        found = [
            x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()
        ]
    except (TypeError, ValueError):  # a property, or an exception
        return []
    return [
        ":" * (x.kind is x.KEYWORD_ONLY) + str(x) for x in found if x.name not in ("self", "cls")
    ]


def calls_of(modules):
    found = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            found[place := f"{module.__name__}:{name}"] = parameters(value := getattr(module, name))
            for owner in reversed(getattr(value, "__mro__", ())):
                names = vars(owner) if owner.__module__.startswith("shmvec") else ()
                for member in (x for x in names if not x.startswith("_")):
                    found[f"{place}.{member}"] = parameters(getattr(value, member))
    return found


if __name__ == "__main__":
    lines = [f"{json.dumps(x)}: {json.dumps(y)}" for x, y in sorted(calls_of(MODULES).items())]
    CALLS.mkdir(exist_ok=True)
    (CALLS / f"{shmvec.__version__}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
