"""Pickling of user values, by value where the other process could not import them."""

from __future__ import annotations

import io
import pickle
import sys
import weakref
from typing import Any

import cloudpickle
import numpy as np

from shmvec._errors import NotPicklableError, from_signal_handler

# Protocol 5 would keep a read-only array read-only, and results must be writable.
_PROTOCOL = 4
_ARRAY, _WITH_CLASSES = b"A", b"C"

# A class from the caller's script reaches a worker by value, but must come back by reference:
# cloudpickle would overwrite the original's methods with copies bound to stale globals.
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received_classes: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


def _sent_class(token: int) -> type:
    return _sent_classes[token]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, to_caller: bool) -> None:
        super().__init__(file, _PROTOCOL)
        self.to_caller = to_caller
        self.classes: dict[int, type] = {}

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, type):
            return super().reducer_override(obj)
        if self.to_caller and obj in _received_classes:
            return _sent_class, (_received_classes[obj],)
        if self.to_caller and _sent_classes.get(id(obj)) is obj:
            return _sent_class, (id(obj),)  # the worker is a fork of the caller, or the caller
        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented and not self.to_caller:
            self.classes[id(obj)] = _sent_classes[id(obj)] = obj
        return reduced


def dumps_by_value(value: Any, *, to_caller: bool = False) -> bytes:
    """Pickle anything that cloudpickle can, such as a lambda or a class defined in a notebook."""
    file = io.BytesIO()
    file.write(_WITH_CLASSES)
    pickler = _Pickler(file, to_caller)
    pickler.dump(value)
    pickler.dump(dict(pickler.classes))
    return file.getvalue()


def dumps(value: Any, what: str, *, to_caller: bool = False) -> bytes:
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
        return dumps_by_value(value, to_caller=to_caller)
    except Exception as error:
        if from_signal_handler(error):
            raise
        place = _unpicklable_key(value)
        raise NotPicklableError(f"{what}{place} cannot be pickled: {error}") from error


def loads(data: bytes) -> Any:
    """Undo `dumps` or `dumps_by_value`."""
    tag = data[:1]
    if tag == _ARRAY:
        dtype, shape, content = pickle.loads(memoryview(data)[1:])
        return np.ndarray(shape, dtype, content).copy()
    if tag != _WITH_CLASSES:
        return pickle.loads(data)
    file = io.BytesIO(data)
    file.seek(1)
    unpickler = pickle.Unpickler(file)
    value = unpickler.load()
    for token, cls in unpickler.load().items():
        _received_classes[cls] = token
    return value


def _unpicklable_key(value: Any, depth: int = 0) -> str:
    if isinstance(value, dict) and depth < sys.getrecursionlimit() // 100:
        for key, item in value.items():
            try:
                dumps_by_value(item)
            except Exception:
                return f"[{key!r}]{_unpicklable_key(item, depth + 1)}"
    return ""
