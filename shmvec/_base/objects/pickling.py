"""Pickling of user values, by value where the other process could not import them."""

from __future__ import annotations

import io
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import cloudpickle
import numpy as np

from shmvec._base.envs import generators
from shmvec._base.errors import NotPicklableError, from_signal_handler
from shmvec._base.objects import script

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

Reduction: TypeAlias = tuple[Any, ...]  # as `__reduce__` returns it
State: TypeAlias = tuple[dict[str, object] | None, dict[str, object]]  # attributes, and slots

# Protocol 5 would keep a read-only array read-only, and results must be writable.
_PROTOCOL = 4
_ARRAY, _WITH_CLASSES = b"A", b"C"

# A class from the caller's script reaches a worker by value, but must come back by reference:
# cloudpickle would overwrite the original's methods with copies bound to stale globals.
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received_classes: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


# In a worker: the classes that came with its pool's factories, by number.
known_objects: list[type] = []


class Known(NamedTuple):
    """The caller's record of what the workers of one pool have already."""

    numbers: dict[int, int]  # by `id`; whoever makes this keeps those objects alive
    script: script.Snapshot | None


class TooLargeError(Exception):
    pass


class LimitedFile(io.BytesIO):
    def __init__(self, limit: int) -> None:
        self._room = limit

    def write(self, data: ReadableBuffer) -> int:
        self._room -= memoryview(data).nbytes
        if self._room < 0:
            raise TooLargeError
        return super().write(data)


class Call:
    """It unpickles as what a function returns."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> Reduction:
        return self._reduction


def know(classes: list[type]) -> Known:
    """Return the record for workers that will have these as their `known_objects`."""
    _sent_classes.update({id(cls): cls for cls in classes})
    return Known({id(cls): number for number, cls in enumerate(classes)}, script.Snapshot())


def set_attributes(obj: object, state: State | dict[str, object]) -> None:
    """Do what unpickling does for a class with no `__setstate__`, without looking for one."""
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        object.__getattribute__(obj, "__dict__").update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(obj, name, value)


def class_sent_as(token: int) -> type | None:
    """In a worker too, which may read what it has pickled for the caller."""
    received = (cls for cls, own in _received_classes.items() if own == token)
    return _sent_classes.get(token) or next(received, None)


def was_received(cls: type) -> bool:
    return cls in _received_classes


def _sent_class(token: int) -> type:
    if (cls := class_sent_as(token)) is None:
        raise KeyError(token)
    return cls


def _known_object(number: int) -> type:
    return known_objects[number]


def _global_generator(of_numpy: bool) -> object:
    return generators.NUMPY if of_numpy else generators.PYTHON


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, to_caller: bool, known: Known | None = None) -> None:
        super().__init__(file, _PROTOCOL)
        self.to_caller = to_caller
        self.known = known
        self.classes: dict[int, type] = {}

    def reducer_override(self, obj: object) -> Reduction:
        if type(obj) is types.CodeType:  # cloudpickle would drop the file's name
            return marshal.loads, (marshal.dumps(obj),)
        if obj is generators.PYTHON or obj is generators.NUMPY:
            return _global_generator, (obj is generators.NUMPY,)  # as `random.choice` holds it
        if hasattr(kind := type(obj), "__getattr__") and _has_no_hooks(kind):
            # Looking for `__setstate__` on the empty object could recurse without end.
            return *(*obj.__reduce_ex__(_PROTOCOL), None, None, None)[:5], set_attributes
        if issubclass(kind, type):
            return self._reduce_type(cast(type, obj))
        reduced: Reduction = super().reducer_override(obj)
        if type(obj) is types.FunctionType and reduced is not NotImplemented:
            return self._bound_to_script(obj, reduced)
        return reduced

    def _reduce_type(self, cls: type) -> Reduction:
        if self.known is not None and id(cls) in self.known.numbers:
            return _known_object, (self.known.numbers[id(cls)],)
        if self.to_caller and cls in _received_classes:
            return _sent_class, (_received_classes[cls],)
        if self.to_caller and _sent_classes.get(id(cls)) is cls:
            return _sent_class, (id(cls),)  # the worker is a fork of the caller, or the caller
        reduced: Reduction = super().reducer_override(cls)
        if reduced is not NotImplemented and "self_contained" in vars(cls):
            # cloudpickle leaves out what equals a base's attribute, but each class must say this.
            reduced[2][0]["self_contained"] = vars(cls)["self_contained"]
        if reduced is not NotImplemented and not self.to_caller:
            self.classes[id(cls)] = _sent_classes[id(cls)] = cls
        return reduced

    def _bound_to_script(self, function: types.FunctionType, reduced: Reduction) -> Reduction:
        """See script.py. The reduction of a function is cloudpickle's since version 3.0."""
        snapshot = self.known and self.known.script
        if not snapshot or function.__globals__ is not script.own_globals():
            return reduced
        make, (code, _, *rest), state, _, _, setter = reduced
        if not snapshot.still_holds(state[1]["__globals__"]):
            return reduced
        arguments = (code, Call(script.shared_globals), *rest)
        return make, arguments, (setter, state), None, None, script.set_function_state


def _has_no_hooks(kind: type[object]) -> bool:
    is_plain = kind.__reduce__ is object.__reduce__ and kind.__reduce_ex__ is object.__reduce_ex__
    return is_plain and not (
        hasattr(kind, "__setstate__") or issubclass(kind, type | types.ModuleType)
    )


class _Unpickler(pickle.Unpickler):
    resolve: Callable[[object], object] | None

    def persistent_load(self, reference: object) -> object:
        assert self.resolve is not None
        return self.resolve(reference)


def dumps_by_value(value: object, *, to_caller: bool = False, known: Known | None = None) -> bytes:
    """Pickle anything that cloudpickle can, such as a lambda or a class defined in a notebook."""
    file = io.BytesIO()
    return dump_with(Pickler(file, to_caller, known), file, value)


def dump_with(pickler: Pickler, file: io.BytesIO, value: object) -> bytes:
    file.write(_WITH_CLASSES)
    pickler.dump(value)
    if pickler.classes:
        pickler.dump(dict(pickler.classes))
    else:  # a pickler may go to great lengths to find out whose dict it is
        pickle.dump({}, file, _PROTOCOL)
    return file.getvalue()


def dumps(
    value: object, what: str, *, to_caller: bool = False, known: Known | None = None
) -> bytes:
    """Pickle `value` the fastest way that is right. `what` names it if it cannot be pickled."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        # Several times faster than numpy's own reduction for small arrays.
        return _ARRAY + pickle.dumps((value.dtype.str, value.shape, value.tobytes()), _PROTOCOL)
    try:
        data = pickle.dumps(value, _PROTOCOL)
        if to_caller or b"__main__" not in data:
            return data
    except Exception as error:  # cloudpickle may manage, and reports the error if not
        if from_signal_handler(error):
            raise
    try:
        return dumps_by_value(value, to_caller=to_caller, known=known)
    except Exception as error:
        if from_signal_handler(error):
            raise
        place = _unpicklable_key(value)
        raise NotPicklableError(f"{what}{place} cannot be pickled: {error}") from error


def loads(data: bytes, persistent_load: Callable[[Any], object] | None = None) -> Any:  # noqa: ANN401
    """Undo `dumps` or `dumps_by_value`."""
    tag = data[:1]
    if tag == _ARRAY:
        dtype, shape, content = pickle.loads(memoryview(data)[1:])
        return np.ndarray(shape, dtype, content).copy()
    if tag != _WITH_CLASSES:
        return pickle.loads(data)
    file = io.BytesIO(data)
    file.seek(1)
    unpickler = _Unpickler(file)
    unpickler.resolve = persistent_load
    value = unpickler.load()
    for token, cls in unpickler.load().items():
        _received_classes[cls] = token
    return value


def _unpicklable_key(value: object, depth: int = 0) -> str:
    if isinstance(value, dict) and depth < sys.getrecursionlimit() // 100:
        for key, item in value.items():
            try:
                dumps_by_value(item)
            except Exception:
                return f"[{key!r}]{_unpicklable_key(item, depth + 1)}"
    return ""
