"""Write a value as plain JSON and a *form*, which gives it its types back. Reading runs no code.

The form is None where JSON alone is exact. What cannot come back is written as its data, or
as its repr.
"""

from __future__ import annotations

import base64
import collections
import contextlib
import datetime
import enum
import importlib
import math
import os
import sys
import types
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, Final, NamedTuple, TypeAlias, cast

import numpy as np

from shmvec._base.errors import from_signal_handler
from shmvec._base.objects.installed import package_of_class
from shmvec._base.trees import Array
from shmvec._features.episodes.evaluation.log import arrays
from shmvec._features.episodes.evaluation.log.arrays import Form

Written: TypeAlias = "tuple[object, Form | None]"
_DEEPEST: Final = 50
_LONGEST_DECIMAL: Final = 10_000  # bits; Python refuses to convert far longer integers


class _Text(NamedTuple):
    """How one of the standard library's values is written, and made again of its class."""

    write: Callable[[Any], object] = str
    read: Callable[[Any, Any], object] = lambda kind, text: kind(text)


_ISO = _Text(lambda x: x.isoformat(), lambda kind, text: kind.fromisoformat(text))
_BYTES = _Text(lambda x: base64.b64encode(x).decode(), lambda kind, x: kind(base64.b64decode(x)))
_TEXTS: Final = {
    "builtins.float": _Text(),
    "builtins.complex": _Text(),
    "builtins.int": _Text(
        lambda x: hex(x) if x.bit_length() > _LONGEST_DECIMAL else str(x), lambda _, x: int(x, 0)
    ),
    "builtins.bytes": _BYTES,
    "builtins.bytearray": _BYTES,
    "builtins.range": _Text(lambda x: [x.start, x.stop, x.step], lambda kind, x: kind(*x)),
    "datetime.date": _ISO,
    "datetime.datetime": _ISO,
    "datetime.time": _ISO,
    "datetime.timedelta": _Text(
        lambda x: [x.days, x.seconds, x.microseconds], lambda _, x: datetime.timedelta(*x)
    ),
    "decimal.Decimal": _Text(),
    "fractions.Fraction": _Text(),
    "pathlib.PosixPath": _Text(os.fspath),
    "pathlib.PurePosixPath": _Text(os.fspath),
    "uuid.UUID": _Text(),
}
# What an object may be built on. Any other class of C's has state that we cannot see.
_BASES: Final[dict[str, Any]] = {
    each.__name__: each
    for each in (
        *(collections.OrderedDict, collections.defaultdict, dict, collections.deque),
        *(list, tuple, set, frozenset, str, int, float, types.SimpleNamespace, object),
    )
}
_FACTORIES: Final = {name: _BASES[name] for name in ("dict", "list", "set", "str", "int", "float")}


class _InexactError(Exception):
    """A part of an object cannot come back, and so the object cannot."""


class Writer:
    """For one line, or one episode's steps."""

    def __init__(self, store: Callable[[Array], str] | None = None) -> None:
        self.inexact: set[str] = set()  # the classes of what cannot come back as it was
        self._store = store
        self._above: dict[int, object] = {}  # by id
        self._objects = 0  # among those above
        self._cyclic: dict[int, object] = {}  # written only once, as the ways to each are countless

    def write(self, value: object) -> Written:
        if _is_json(value):
            return value, None
        if id(value) in self._above or id(value) in self._cyclic:
            self._cyclic |= self._above
            return self._inexactly(value, lambda _: "...")
        if len(self._above) > _DEEPEST:
            return self._inexactly(value, _repr)
        self._above[id(value)] = value
        try:
            return self._exactly(value)
        except Exception as error:  # an odd value must not stop the run
            if isinstance(error, MemoryError) or from_signal_handler(error):
                raise
            return self._inexactly(value, _data_or_repr)
        finally:
            del self._above[id(value)]

    def _inexactly(self, value: object, stand_in: Callable[[object], object]) -> Written:
        if self._objects:
            raise _InexactError from None
        self.inexact.add(name := type(value).__name__)
        plain, form = self.write(stand_in(value))
        return plain, {"type": "inexact", "name": name} | ({"as": form} if form else {})

    def _exactly(self, value: object) -> Written:
        kind = type(value)
        if kind is dict or kind is list:
            plain, form = self._content(value, kind)
            return plain, form if len(form) > 1 else None
        if arrays.is_numeric(value):
            return arrays.write(value, self._store)
        if type(value) is np.ndarray and value.dtype == object:
            plain, form = self._content(value.ravel().tolist(), list)
            return plain, form | {"type": "objects", "shape": value.shape}
        if (name := f"{package_of_class(kind)}.{kind.__name__}") in _TEXTS:
            return _TEXTS[name].write(value), {"type": name}
        if isinstance(value, enum.Enum):
            is_named = value.name in type(value).__members__  # unlike a union of flags
            return value.name if is_named else value.value, {"type": "enum", "class": _name(kind)}
        base = next(each for each in kind.__mro__ if each in _BASES.values())
        if kind is base and not isinstance(value, types.SimpleNamespace) and kind is not object:
            return self._content(value, base)
        return self._object(value, base)

    def _object(self, value: object, base: type) -> Written:
        _blank(type(value), base, ())
        self._objects += 1
        try:
            plain, form = self._content(value, base)
            attributes, own = self._content(_attributes(value), dict)
        finally:
            self._objects -= 1
        if plain is None:
            return attributes, own | form | {"class": _name(type(value))}
        more = {"attributes": [attributes, own]} if attributes else {}
        return plain, form | more | {"class": _name(type(value))}

    def _content(self, value: Any, base: type) -> tuple[object, Form]:  # noqa: ANN401 - a `base`
        form: Form = {"type": base.__name__}
        if base is object or base is types.SimpleNamespace:
            return None, form
        if base in (str, int, float):
            return str(_as_base(value, base)), form
        if base is collections.deque:
            form["maxlen"] = value.maxlen
        if base is collections.defaultdict and value.default_factory is not None:
            if value.default_factory not in _FACTORIES.values():
                raise _InexactError
            form["factory"] = value.default_factory.__name__
        if base in (set, frozenset):
            value = sorted(value, key=_repr)  # as their own order differs between processes
        is_keyed, plain = issubclass(base, dict), dict[str, object]()
        for key, each in value.items() if is_keyed else enumerate(value):
            text = key if type(key) is str else _repr(key)
            if is_keyed and type(key) is not str:
                while text in value or text in plain:
                    text += "'"
                form.setdefault("keys", {})[text] = self.write(key)
            plain[text], own = self.write(each)
            if own is not None:
                form.setdefault("items", {})[text] = own
        return plain if is_keyed else list(plain.values()), form


class Reader:
    """It finds a class among the modules that are imported, or that it `may_import`.

    An object is made without its constructor. Of a class that is not found, the data stay.
    """

    def __init__(
        self, may_import: Container[str] = (), load: Callable[[str], Array] | None = None
    ) -> None:
        self.inexact: set[str] = set()  # the classes of what did not come back as it was
        self.may_import, self._load = may_import, load
        self._classes: dict[tuple[str, ...], type | None] = {}

    def read(self, plain: Any, form: Form | None) -> object:  # noqa: ANN401 - as JSON has it
        if form is None:
            return plain
        if (name := form["type"]) in _TEXTS:
            module, kind = name.split(".")
            return _TEXTS[name].read(getattr(importlib.import_module(module), kind), plain)
        if name == "array":
            array, library = arrays.read(plain, form, self._load), form.get("of")
            if library is not None and self._module(library) is None:
                self.inexact.add(f"{library}'s array")
                return array
            return arrays.as_it_was(array, form, library and self._module(library))
        if name == "objects":
            cells = np.fromiter(self._items(plain, form), object, len(plain))
            return cells.reshape(arrays.shape_in(form))
        if name == "inexact":
            self.inexact.add(form["name"])
            return self.read(plain, form.get("as"))
        if name == "enum":
            return self._member(plain, form["class"])
        if name not in _BASES:
            raise ValueError(f"its `types` has the unknown type {name!r}")
        return self._object(plain, form, _BASES[name])

    def _member(self, plain: object, name: Iterable[str]) -> object:
        if (kind := self._class(name, enum.Enum)) is not None:
            with contextlib.suppress(KeyError, ValueError):  # it has been renamed or removed
                return kind[plain] if type(plain) is str else kind(plain)
        self.inexact.add(".".join(name))
        return plain

    def _object(self, plain: Any, form: Form, base: Any) -> object:  # noqa: ANN401
        kind = self._class(form["class"], base) if "class" in form else base
        is_bare = base is object or base is types.SimpleNamespace
        if is_bare or issubclass(base, dict):
            content: Any = self._pairs(plain, form)
        else:
            content = base(plain) if base in (str, int, float) else self._items(plain, form)
        if is_bare:
            return content if kind is None else _filled(_blank(kind, base, ()), content)
        if base in (set, frozenset) and not all(map(_is_hashable, content)):
            return content
        made, fill = _blank(kind or base, base, (content,)), base.__init__
        if base is collections.defaultdict:
            fill(made, form.get("factory") and _FACTORIES[form["factory"]], content)
        elif base is collections.deque:
            fill(made, content, form["maxlen"])
        elif fill is not object.__init__:
            fill(made, content)
        if kind is None or "attributes" not in form:
            return made
        return _filled(made, self._pairs(*form["attributes"]))

    def _items(self, plain: list[object], form: Form) -> list[object]:
        forms = form.get("items", {})
        if not isinstance(plain, list):
            raise TypeError(f"{plain!r:.40} is no list")
        return [self.read(each, forms.get(str(at))) for at, each in enumerate(plain)]

    def _pairs(self, plain: dict[str, object], form: Form) -> dict[Any, object]:
        keys, forms = form.get("keys", {}), form.get("items", {})
        made = {text: key for text in keys if _is_hashable(key := self.read(*keys[text]))}
        return {made.get(x, x): self.read(each, forms.get(x)) for x, each in plain.items()}

    def _module(self, name: str) -> types.ModuleType | None:
        return importlib.import_module(name) if name in self.may_import else sys.modules.get(name)

    def _class(self, name: Iterable[str], base: type) -> Any:  # noqa: ANN401 - one or None
        if (key := tuple(name)) not in self._classes:
            found: object = self._module(key[0])
            for part in key[1].split("."):
                found = getattr(found, "__dict__", {}).get(part)
            if "<locals>" in key[1]:  # the latest of those that its function has made
                found = next((x for x in _subclasses(base) if _name(x) == key), None)
            self._classes[key] = found if isinstance(found, type) else None
        if (kind := self._classes[key]) is None or not issubclass(kind, base):
            self.inexact.add(".".join(key))
            return None
        return kind


def _is_json(value: object) -> bool:
    if type(value) is int:
        return -(2**63) <= value < 2**64  # as far as pandas reads them
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) is str or type(value) is bool


def _is_hashable(value: object) -> bool:
    """An object whose class is not found is a dict. A set of such is a list, and a key is text."""
    with contextlib.suppress(TypeError):
        hash(value)
        return True
    return False


def _as_base(value: object, base: type) -> object:
    """Past whatever a subclass has made of `str` and `repr`."""
    return cast(Any, base).__getnewargs__(value)[0]


def _data_or_repr(value: object) -> object:
    with contextlib.suppress(Exception):
        if isinstance(value, np.ndarray):
            is_view = type(value) is not np.ndarray and not hasattr(value, "mask")
            return np.asarray(value) if is_view else value.tolist()
        if isinstance(value, dict | types.MappingProxyType):
            return dict(value)
    return _repr(value)


def _repr(value: object) -> str:
    with contextlib.suppress(Exception):
        return repr(value)
    return object.__repr__(value)


def _name(kind: type) -> tuple[str, str]:
    return kind.__module__.replace("__mp_main__", "__main__"), kind.__qualname__


def _subclasses(base: type) -> Iterable[type]:
    direct: list[type] = type.__subclasses__(base)
    for each in reversed(direct):
        yield each
        yield from _subclasses(each)


def _blank(kind: type, base: Any, content: tuple[object, ...]) -> object:  # noqa: ANN401
    """A class of C's makes this a TypeError. So does one whose objects could act unasked."""
    if any(name in vars(each) for each in kind.__mro__ for name in ("__del__", "__call__")):
        raise TypeError(f"a {kind.__name__} is not data")
    return base.__new__(kind, *content)


def _slots(kind: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: slot
        for each in reversed(kind.__mro__)
        if "__slots__" in vars(each)
        for name, slot in vars(each).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def _attributes(value: object) -> dict[str, object]:
    found: dict[str, object] = {}
    with contextlib.suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    for name, slot in _slots(type(value)).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def _filled(made: object, attributes: Mapping[str, object]) -> object:
    """Past properties and `__setattr__`."""
    slots = _slots(type(made))
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(made, value)
        else:
            object.__getattribute__(made, "__dict__")[name] = value
    return made
