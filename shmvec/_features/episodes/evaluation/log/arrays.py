"""Any library's array as JSON and a form, for values.py."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable
from typing import Any, Final, TypeAlias, cast

import numpy as np
from numpy.lib import format as npy

from shmvec._base.leaves import as_plain, is_added_float
from shmvec._base.trees import Array, is_tensor

Form: TypeAlias = dict[str, Any]  # as JSON has it
_MOST_LISTED: Final = 256  # elements; as text, more would cost several times their bytes


def is_numeric(value: object) -> bool:
    """Return whether it is an array, or one of numpy's scalars, that holds no objects."""
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return not value.dtype.hasobject
    return is_tensor(value) or type(value).__module__.startswith("jaxlib.")


def write(value: object, store: Callable[[Array], str] | None) -> tuple[object, Form]:
    """`store` takes a large array, and returns its name. Without it, that becomes base64."""
    given, array = cast(Array, value), as_plain(value)
    dtype = array.dtype.descr if array.dtype.names else array.dtype.str
    form: Form = {"type": "array", "dtype": dtype, "shape": array.shape}
    if is_tensor(value):
        form |= {"of": "torch", "as": str(given.dtype).partition(".")[2]}
        form["device"] = str(given.device)
    elif not isinstance(value, np.ndarray | np.generic):
        form |= {"of": "jax.numpy", "as": given.dtype.name}
    elif is_added_float(given.dtype):
        form |= {"of": "ml_dtypes", "as": given.dtype.name}
    if isinstance(value, np.generic):
        form["scalar"] = True
    if array.size <= _MOST_LISTED and array.dtype.char in "?bhilqBHILQefd":
        if np.isfinite(array).all():
            return array.tolist(), form
        cells = [x if math.isfinite(x) else repr(x) for x in array.ravel().tolist()]
        return np.array(cells, object).reshape(array.shape).tolist(), form
    if store is not None:
        return store(array), form | {"in": "file"}
    return base64.b64encode(array.tobytes()).decode(), form | {"in": "base64"}


def read(plain: object, form: Form, load: Callable[[str], Array] | None) -> Array:
    """Return numpy's array, whichever library's it was."""
    if form.get("in") == "file" and load is not None:
        return load(str(plain))
    dtype, shape = npy.descr_to_dtype(_descr(form["dtype"])), shape_in(form)
    if form.get("in") == "base64":
        data = bytearray(base64.b64decode(str(plain), validate=True))
        return (np.frombuffer(data, dtype) if data else np.zeros(shape, dtype)).reshape(shape)
    return np.array(plain, dtype).reshape(shape)


def shape_in(form: Form) -> list[int]:
    return [int(each) for each in form["shape"]]  # as some tools write 3 as 3.0


def as_it_was(array: Array, form: Form, library: Any) -> object:  # noqa: ANN401 - a module
    """`library` is the module that the form names, if it does."""
    if form.get("of") == "torch":
        tensor = library.tensor(array, dtype=vars(library)[form["as"]])
        is_there = form["device"] != "cpu" and library.cuda.is_available()
        return tensor.to(form["device"]) if is_there else tensor
    if form.get("of") == "jax.numpy":
        return library.asarray(array, form["as"])
    array = array.astype(form["as"]) if "as" in form else array
    return array[()] if form.get("scalar") else array


def _descr(found: Any) -> Any:  # noqa: ANN401 - as numpy's
    """JSON has made lists of the tuples of a record's fields."""
    if isinstance(found, str):
        return found
    return [
        (name if isinstance(name, str) else tuple(name), _descr(kind), *map(tuple, shape))
        for name, kind, *shape in found
    ]
