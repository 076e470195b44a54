"""All that a pool's workers get from the caller, by a fork or by a clean start."""

from __future__ import annotations

import contextlib
import importlib
import signal
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from shmvec._base.envs.self_contained import Doubt
from shmvec._base.errors import FactoryNotPortableError
from shmvec._base.objects import pickling, script
from shmvec._base.objects.array_file import ArrayFile
from shmvec._base.objects.survey import Survey
from shmvec._engine.inherit.captures import Captures
from shmvec._engine.inherit.import_hooks import when_imported
from shmvec._engine.inherit.libraries import Libraries
from shmvec._engine.inherit.paths import Path
from shmvec._engine.inherit.surroundings import Surroundings
from shmvec._engine.inherit.transfer import Transfer
from shmvec._engine.worker.building import Factory


class Start(NamedTuple):
    """How workers are to be started."""

    context: str  # "fork", "forkserver" or "spawn"
    chosen: bool  # by the user, and not by us
    may_regroup: bool = False  # whether each env can still get a process of its own
    preloads: bool = True  # whether the template imports the envs' modules for all workers
    patience: float | None = None  # seconds that construction may go without progress
    carries: tuple[Path, ...] = ()  # libraries' data that an earlier try found changed


class Inheritance:
    """It is made in the caller, and opened in the template. Then it gives each env's factory."""

    def __init__(
        self, factories: Sequence[Factory], groups: list[range], start: Start, arrays: int
    ) -> None:
        """`groups` are those of the envs if they come to share processes."""
        roots = [*factories, *(path.value() for path in start.carries)]
        survey = Survey({id(each): each for each in roots}.values())
        self._start, self._arrays = start, ArrayFile(arrays)
        self._sharing = [env_id for group in groups if len(group) > 1 for env_id in group]
        self._modules = survey.modules_to_import() if start.preloads else []
        self.preloads = start.preloads
        self._classes = survey.classes
        self._error: Exception | None = None
        self._transfer: Transfer | None = None
        self._libraries: Libraries | None = None
        self.surroundings: Surroundings | None = None
        if start.context == "fork":
            self._classes += [x for x in script.own_globals().values() if issubclass(type(x), type)]
        self.known = pickling.know(self._classes)
        if start.context == "fork":
            self._captures = Captures(factories, self._sharing, self._arrays, start.may_regroup)
        else:
            if not start.chosen:
                self._libraries = Libraries(survey, self.known, start.carries)
            self._transfer = Transfer(factories, survey, self.known, self._arrays, self._libraries)
            self.surroundings = Surroundings(self.known, not start.chosen)
            if self._libraries is not None:
                self._libraries.require_no_use_of(self.surroundings.left_behind)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"known": None, "_classes": []}

    def open(self, env_ids: range | None = None) -> None:
        """In the template, or in a worker that is a clean interpreter and has these envs."""
        script.adopt_own_globals()
        for name in self._modules:
            with contextlib.suppress(Exception):  # the env that needs it will say what is wrong
                importlib.import_module(name)
        if self._transfer is not None:
            sharing = [each for each in self._sharing if env_ids is None or each in env_ids]
            try:
                self._receive(self._transfer, sharing)
            except FactoryNotPortableError as error:
                self._error = error
        if self._sharing:  # only now, or it would look like a change of the caller's
            when_imported("gymnasium.envs.mujoco.mujoco_rendering", _render_in_own_context)
        pickling.known_objects[:] = self._classes

    def factory(self, env_id: int, copied: bool) -> Factory:
        if self._error is not None:
            raise self._error
        return self._captures.factory(env_id, copied)

    def obstacle(self) -> Doubt | None:
        return None if self._error else self._captures.obstacle

    def _receive(self, transfer: Transfer, sharing: list[int]) -> None:
        assert self.surroundings is not None
        with self._libraries.opened() if self._libraries else contextlib.nullcontext():
            factories, self._classes, handlers = transfer.open(self._arrays)
        pickling.known_objects[:] = self._classes  # the registrations may refer to them
        self.surroundings.install_after_imports()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        self._captures = Captures(factories, sharing, self._arrays, self._start.may_regroup)


def _render_in_own_context(module: ModuleType) -> None:
    """Gymnasium draws into whichever OpenGL context is current, which may be a neighbour's."""

    def in_own_context(renderer: object, *args: object, **kwargs: object) -> object:
        viewer = original(renderer, *args, **kwargs)
        viewer.make_context_current()
        return viewer

    # Not the public `render`: envs also take the viewer from here, as to upload a texture.
    kind = module.MujocoRenderer
    original, kind._get_viewer = kind._get_viewer, in_own_context  # noqa: SLF001
