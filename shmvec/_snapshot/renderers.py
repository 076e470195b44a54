"""MuJoCo's renderer. Its viewers are made again when needed, and then look where they did.

A viewer aims its camera at what it first draws, so the frames of a new one would differ.
"""

from __future__ import annotations

import copy
from typing import Any, TypeAlias

import numpy as np

from shmvec._base.objects import pickling

_Settings: TypeAlias = dict[tuple[str, str], object]  # by a viewer's part and that part's field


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

    def __reduce__(self) -> tuple[Any, ...]:
        return Viewers, (self.waiting,)


def is_renderer(obj: object) -> bool:
    return type(obj).__name__ == "MujocoRenderer"


def reduce(renderer: Any) -> tuple[Any, ...]:
    settings = {mode: _settings_of(viewer) for mode, viewer in renderer._viewers.items()}
    viewers = Viewers(getattr(renderer._viewers, "waiting", {}) | settings)
    state = vars(renderer) | {"viewer": None, "_viewers": viewers}
    return object.__new__, (type(renderer),), state, None, None, pickling.set_attributes


def close(renderer: Any) -> None:
    for viewer in renderer._viewers.values():
        viewer.make_context_current()  # or it would free the buffers of whichever env drew last
        viewer.con.free()
    renderer.close()


def _settings_of(viewer: Any) -> _Settings:
    fields = [("scn", "flags")]
    for part in ("cam", "vopt"):
        fields += [(part, x) for x in dir(getattr(viewer, part)) if not x.startswith("_")]
    return {(part, x): copy.copy(getattr(getattr(viewer, part), x)) for part, x in fields}
