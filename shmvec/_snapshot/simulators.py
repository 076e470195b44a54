"""MuJoCo's model and data, which take as long to unpickle as dozens of steps.

Both are stored as MuJoCo pickles them, but the model only once: the data's pickle has it too. A
worker unpickles each state once, and copies it into every env that is to have it.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import sys
import weakref
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from shmvec._base.objects.pickling import Reduction
from shmvec._snapshot.blobs import BlobReader, Blobs, Content

if TYPE_CHECKING:
    from mujoco import MjData, MjModel  # type: ignore[import-untyped, unused-ignore]

    from shmvec._snapshot.loading import Loading

_T = TypeVar("_T")
# The latest model's pickle, for as long as that model lives. It is replaced, and never changed.
_latest: weakref.WeakKeyDictionary[MjModel, Content] = weakref.WeakKeyDictionary()


class Made:
    """The models and data of one restore of one env."""

    def __init__(self) -> None:
        self.models: list[MjModel] = []
        self.data: list[MjData] = []


class Spares:
    """What a restore may fill again, instead of building it.

    Spare rule: only what one restore made for this very env, and the next one took away from it.
    So no other env has it, and a restore that fails has not touched what the env runs on.
    """

    def __init__(self, free: Made | None = None, in_use: Made | None = None) -> None:
        self.free, self._in_use, self.made = free or Made(), in_use, Made()

    @staticmethod
    def take_from(env: object) -> Spares:
        """The env has none then, unless its restore comes as far as `leave_with`."""
        return _spares.pop(id(env), (Spares(), None))[0]

    def leave_with(self, env: object) -> None:
        """Once the env holds nothing that it held before this restore."""
        if self.made.models or self.made.data:
            with contextlib.suppress(TypeError):  # it may take no weak reference
                key = id(env)
                forget = weakref.ref(env, lambda _: _spares.pop(key, None))
                _spares[key] = Spares(self._in_use, self.made), forget


_spares: dict[int, tuple[Spares, object]] = {}  # by the env's `id`


def reduce(obj: object, loading: object, blobs: Blobs) -> Reduction | None:
    """Return None for what is left to MuJoCo's own pickle, such as a model with plugins."""
    mujoco = sys.modules.get("mujoco")
    if mujoco is None or type(obj) not in (mujoco.MjModel, mujoco.MjData):
        return None
    simulator = cast("MjModel | MjData", obj)
    if simulator.nplugin or not hasattr(mujoco, "mj_copyData"):
        return None
    if type(obj) is mujoco.MjModel:
        return _model, (loading, blobs.put_content(_content_of(simulator)))
    whole, model = simulator.__getstate__(), _content_of(simulator.model)
    at = whole.find(model.data[:64])
    if at < 0 or not whole.startswith(model.data, at):
        return None
    keys = blobs.put_content(model), blobs.put(whole[at + len(model.data) :])
    return _data, (loading, simulator.model, whole[:at], *keys)


def _content_of(model: MjModel) -> Content:
    known = next(iter(_latest.values()), None)
    is_known = known is not None and _is_equal(model, known)
    return _remember(model, known if known and is_known else Content(model.__getstate__()))


def _stored(reader: BlobReader, key: bytes) -> Content:
    known = next(iter(_latest.values()), None)
    return known if known and known.key == key else Content(reader.get(key), key)


def _remember(model: MjModel, content: Content) -> Content:
    global _latest
    _latest = weakref.WeakKeyDictionary({model: content})
    return content


def _is_equal(model: MjModel, content: Content) -> bool:
    """A model's pickle ends with its binary file, which has every field and is quicker to get."""
    mujoco = sys.modules["mujoco"]
    file = np.empty(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, file)
    return content.data.endswith(file.data)


def _unpickled(kind: type[_T], state: bytes) -> _T:
    obj = kind.__new__(kind)
    obj.__setstate__(state)  # type: ignore[attr-defined]
    return obj


def _model(loading: Loading, key: bytes) -> MjModel:
    mujoco, reader, spares = importlib.import_module("mujoco"), loading.reader, loading.spares
    content = _stored(reader, key)
    model = spares.free.models.pop(0) if spares.free.models else None
    if model is None or not _is_equal(model, content):
        model = copy.copy(reader.once([key], lambda: _unpickled(mujoco.MjModel, content.data)))
    _remember(model, content)
    spares.made.models.append(model)
    return model


def _data(loading: Loading, model: MjModel, head: bytes, model_key: bytes, key: bytes) -> MjData:
    mujoco, reader, spares = importlib.import_module("mujoco"), loading.reader, loading.spares

    def unpickled() -> MjData:
        parts = head, _stored(reader, model_key).data, reader.get(key)
        return _unpickled(mujoco.MjData, b"".join(parts))

    saved = reader.once([model_key, key], unpickled)
    data = spares.free.data.pop(0) if spares.free.data else None
    if data is None or data.model is not model or getattr(data, "threadpool", False):
        data = mujoco.MjData(model)
    mujoco.mj_copyData(data, model, saved)
    spares.made.data.append(data)
    return data
