"""docs/reference.md, from the code. `python -m tools.reference` rewrites what it can import."""

import dataclasses
import importlib
import inspect
import re

from tests.support import scripts

PAGE = scripts.ROOT / "docs/reference.md"


def call(name, function):
    try:
        parameters = [*inspect.signature(function).parameters.values()]
    except ValueError:
        return name
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name not in ("self", "cls")]
    text = str(inspect.Signature(bare)).replace("(/, ", "(")
    text = re.sub(r"<(\w+\.\w+): [^>]*>", r"\1", text)
    return "async " * inspect.iscoroutinefunction(function) + name + text


def prose(documented):
    """Turn a docstring's sections into lists."""
    text = inspect.cleandoc(documented.__doc__ or "")
    text = re.sub(r"\n {8}|(?<=\S)\n(?=\S)", " ", text)
    text = re.sub(r"^(Args|Attributes):$", r"\1:\n", text, flags=re.M)
    return re.sub(r"^    ([\w*, ]+?):", r"- `\1`:", text, flags=re.M)


def our_classes(cls):
    return [each for each in cls.__mro__ if each.__module__.startswith("shmvec")]


def member_prose(cls, name):
    """An override with no docstring has that of the member of ours that it overrides."""
    found = [getattr(owner, name) for owner in our_classes(cls) if name in vars(owner)]
    return next(filter(None, map(prose, found)), "")


def members(cls, described):
    for owner in our_classes(cls):
        for name, value in vars(owner).items():
            function = getattr(value, "fget", getattr(value, "__func__", value))
            is_own = inspect.getattr_static(cls, name) is value and inspect.isfunction(function)
            if is_own and not name.startswith("_") and function not in described:
                described.add(function)
                summary = " ".join(member_prose(cls, name).partition("\n\n")[0].split())
                shown = name if isinstance(value, property) else call(name, function)
                yield f"| `{shown}` | {summary} |"


def section(module_name):
    module, parts, described = importlib.import_module(module_name), [], set()
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            continue
        parts += [f"### {name}", f"`{call(name, value)}`"]
        if not (dataclasses.is_dataclass(value) and value.__doc__.startswith(f"{name}(")):
            parts.append(prose(value))
        if inspect.isclass(value) and (rows := list(members(value, described))):
            parts.append("\n".join(["| Member | |", "| --- | --- |", *rows]))
    return "\n\n".join([f"## {module_name}", *filter(None, parts)]) + "\n"


def sections():
    head, *found = re.split(r"\n(?=## )", PAGE.read_text())
    return head, {each.split()[1]: each for each in found}


def check(module_name):
    assert sections()[1][module_name] == section(module_name), "run python -m tools.reference"


if __name__ == "__main__":
    head, found = sections()
    for name in found:
        try:
            found[name] = section(name)
        except ImportError as error:
            print(f"left {name} as it is: {error}")
    PAGE.write_text("\n".join([head, *found.values()]))
