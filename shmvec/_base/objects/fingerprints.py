"""Tell whether an object has changed, within one process."""

from __future__ import annotations

import hashlib
import pickle
import random
import types
from typing import Any

import numpy as np

from shmvec._base.objects.pickling import Reduction
from shmvec._base.trees import is_tensor

_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def fingerprint(value: object) -> bytes:
    """Code, random generators and what cannot be pickled count by their identity alone."""
    hashed = hashlib.blake2b()
    _Pickler(types.SimpleNamespace(write=hashed.update), pickle.HIGHEST_PROTOCOL).dump(value)
    return hashed.digest()


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: object) -> int | None:
        is_torchs = type(obj).__name__ == "Generator"
        return id(obj) if is_torchs or issubclass(type(obj), (*_CODE, *_GENERATORS)) else None

    def reducer_override(self, obj: object) -> Reduction:
        if is_tensor(obj):  # a tensor's own pickle has its address
            tensor: Any = obj
            return tuple, ((str(tensor.dtype), tensor.detach().cpu().double().numpy()),)
        try:
            reduced = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL - 1)
        except Exception:
            reduced = ""
        return (int, (id(obj),)) if isinstance(reduced, str) else reduced
