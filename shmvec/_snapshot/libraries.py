"""Objects of numpy, pygame and MuJoCo whose own pickle drops a part of them, or is missing."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, cast

import numpy as np

from shmvec._base.objects.pickling import Reduction, set_attributes

if TYPE_CHECKING:
    from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

_Settings: TypeAlias = dict[tuple[str, str], object]  # by a viewer's part and that part's field


def pcg64(seed: dict[str, Any], state: dict[str, object]) -> np.random.BitGenerator:
    """numpy's own pickle is slower, and before its version 2 forgets what `spawn` starts from."""
    bits: np.random.BitGenerator = np.random.PCG64(np.random.SeedSequence(**seed))
    bits.state = state
    return bits


def reduce_surface(obj: object) -> Reduction:
    surface = cast(Any, obj)  # pygame is optional
    if surface.get_parent() is not None or surface.get_bitsize() == 8:
        raise TypeError("it is a part of another Surface, or has a palette")
    form = surface.get_size(), surface.get_flags(), surface.get_bitsize(), surface.get_masks()
    pixels = surface.get_buffer().raw
    return _surface, (type(surface), form, pixels, surface.get_colorkey(), surface.get_alpha())


def _surface(
    kind: type, form: tuple[object, ...], pixels: bytes, key: object, alpha: object
) -> object:
    surface = kind(*form)
    surface.get_buffer().write(pixels)
    surface.set_colorkey(key)
    surface.set_alpha(alpha)
    return surface


class Viewers(dict[str, object]):
    """A restored renderer's viewers, by render mode. `waiting` is for those yet to come."""

    def __init__(self, waiting: dict[str, _Settings]) -> None:
        self.waiting = waiting

    def __setitem__(self, mode: str, viewer: object) -> None:
        for (part, field), value in self.waiting.pop(mode, {}).items():
            if isinstance(value, np.ndarray):
                getattr(getattr(viewer, part), field)[:] = value
            else:
                setattr(getattr(viewer, part), field, value)
        super().__setitem__(mode, viewer)

    def __reduce__(self) -> Reduction:
        return Viewers, (self.waiting,)


def is_renderer(obj: object) -> TypeGuard[MujocoRenderer]:
    return type(obj).__name__ == "MujocoRenderer"


def reduce_renderer(renderer: MujocoRenderer) -> Reduction:
    """Its viewers are made again when needed, and then look where they did.

    A viewer aims its camera at what it first draws, so the frames of a new one would differ.
    """
    live = _viewers_of(renderer)
    settings = {mode: _settings_of(viewer) for mode, viewer in live.items()}
    viewers = Viewers(getattr(live, "waiting", {}) | settings)
    state = vars(renderer) | {"viewer": None, "_viewers": viewers}
    return object.__new__, (type(renderer),), state, None, None, set_attributes


def close_renderer(renderer: MujocoRenderer) -> None:
    for viewer in _viewers_of(renderer).values():
        viewer.make_context_current()  # or it would free the buffers of whichever env drew last
        viewer.con.free()
    renderer.close()  # type: ignore[no-untyped-call, unused-ignore]


def _viewers_of(renderer: MujocoRenderer) -> dict[Any, Any]:
    return renderer._viewers  # noqa: SLF001 (its public `viewer` is only the latest)


def _settings_of(viewer: object) -> _Settings:
    fields = [("scn", "flags")]
    for part in ("cam", "vopt"):
        fields += [(part, x) for x in dir(getattr(viewer, part)) if not x.startswith("_")]
    return {(part, x): copy.copy(getattr(getattr(viewer, part), x)) for part, x in fields}
