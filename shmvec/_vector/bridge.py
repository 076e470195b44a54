"""Get a source from any vector env, also through code that speaks only Gymnasium's API.

Such code is another library's wrapper, or a user's own `step` or `send`. It can carry neither a
request's terms nor what the engine knows of a row. So for one call, those take a *detour* around
it, to and from our next layer beneath.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from gymnasium.vector import AutoresetMode, VectorWrapper

from shmvec._base.batch import Batch
from shmvec._base.rows import Rows
from shmvec._base.source import USUAL, IdList, Keywords, Relay, Resets, Source, Spec, Steps, Terms
from shmvec._base.stage import Stage
from shmvec._base.trees import Array, Tree
from shmvec._engine import Call, Outcome, Pool
from shmvec._vector.face import (
    METHODS,
    Envs,
    Face,
    Inside,
    inside_of,
    is_replaced,
    layers,
    owner_of,
)
from shmvec._vector.merger import Merger
from shmvec._vector.staged import Staged

_Result = TypeVar("_Result")
# Gymnasium's classes whose `step` passes rewards on as they are. Some need a framework to import.
_PLAIN_WRAPPERS = (
    "ArrayConversion",
    "HumanRendering",
    "JaxToNumpy",
    "JaxToTorch",
    "NumpyToTorch",
    "RecordVideo",
    "VectorActionWrapper",
    "VectorObservationWrapper",
    "VectorWrapper",
    "VectorizeTransformObservation",
)


def source_of(envs: Envs) -> Source:
    inside = inside_of(envs)
    if inside is not None and not (inside.halves or any(is_replaced(envs, x) for x in METHODS)):
        return inside.own
    kinds = [_gymnasiums(envs, name) for name in ("reset", "step")]
    is_plain = kinds[0] == "VectorWrapper" and kinds[1] in _OfGymnasium.KINDS
    if not (is_plain and insides_of(envs)):
        return Bridge(envs)
    beneath = cast(VectorWrapper, envs).env
    tree = Tree(beneath.single_observation_space)
    source = Staged(source_of(beneath), _OfGymnasium(envs, kinds[1]), tree, _full_name(envs))
    source.spec = source.spec._replace(first_k_obstacle=_full_name(envs))
    return source


def kept_source(envs: Envs) -> Source:
    """For whatever goes on using it. See the stack rule in face.py."""
    for inside in insides_of(envs):
        inside.is_wrapped = True
    return source_of(envs)


def mode_of(metadata: Mapping[str, Any]) -> AutoresetMode:
    return AutoresetMode(metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def insides_of(envs: Envs) -> list[Inside]:
    """Return those of our layers, down to any wrapper that has rows of its own."""
    alike = itertools.takewhile(lambda layer: layer.num_envs == envs.num_envs, layers(envs))
    return list(filter(None, map(inside_of, alike)))


def detour(
    insides: Sequence[Inside],
    call: Callable[[], _Result],
    terms: Terms = USUAL,
    each: Mapping[int, Keywords] | None = None,
) -> tuple[_Result, list[Rows]]:
    """Return the result of a call of the public API, and the rows that it got from these layers."""
    if not insides:
        return call(), []
    heard: list[Rows] = []
    try:
        try:
            for inside in insides:
                inside.source = _Detour(inside.own, terms, each, heard)
            return call(), heard
        finally:
            _end_detours(insides)
    finally:  # twice, so that no interrupt can leave one in place
        _end_detours(insides)


def _end_detours(insides: Sequence[Inside]) -> None:
    for inside in insides:
        inside.source = inside.own


class _Detour(Relay):
    def __init__(
        self, beneath: Source, terms: Terms, each: Mapping[int, Keywords] | None, heard: list[Rows]
    ) -> None:
        super().__init__(beneath)
        self._terms, self._each, self._heard = terms, each, heard

    def step(self, actions: object, terms: Terms = USUAL) -> Rows:
        return self._hear(self.beneath.step(actions, self._terms))

    def reset(self, resets: Resets) -> Rows:
        return self._hear(self.beneath.reset(resets))

    def begin(self, request: Steps | Resets | Call) -> None:
        own = request._replace(terms=self._terms) if isinstance(request, Steps) else request
        cast(Pool, self.beneath).begin(own)

    def finish(self, name: str, timeout: float | None) -> Rows | Outcome:
        result = cast(Pool, self.beneath).finish(name, timeout)
        return self._hear(result) if isinstance(result, Rows) else result

    def send(self, actions: object, env_ids: IdList, terms: Terms = USUAL) -> None:
        self.beneath.send(actions, env_ids, self._terms)

    def send_reset(self, resets: Resets, env_ids: IdList | None, terms: Terms = USUAL) -> None:
        """Each env's own options go over those that the code between has added."""
        if self._each is not None and env_ids is not None:
            each: list[Any] = [self._each.get(x, {}) for x in np.asarray(env_ids).tolist()]
            if added := resets.options:
                each = [{**own, "options": {**added, **(own.get("options") or {})}} for own in each]
            resets = Resets(each=each)
        self.beneath.send_reset(resets, env_ids, self._terms)

    def take(self, count: int | None, timeout: float | None) -> Rows:
        return self._hear(self.beneath.take(count, timeout))

    def _hear(self, rows: Rows) -> Rows:
        rows.own_rewards = rows.paid().copy()  # that code may change them in place
        self._heard.append(rows)
        return rows


class Bridge:
    """A source over the public API. With no layer of ours beneath, it goes by flags and errors."""

    def __init__(self, envs: Envs) -> None:
        self._envs, self._face, self._insides = envs, cast(Face, envs), insides_of(envs)
        self._counts = np.zeros(envs.num_envs, np.int64)
        self.resets_due = np.zeros(envs.num_envs, np.bool_)  # for a next-step autoreset
        self._terms = USUAL  # the latest, for a `recv` that sends again
        self._merger = Merger()
        if self._insides:
            self.spec = self._insides[0].own.spec
        else:
            changing = [type(x).__name__ for x in layers(envs) if not _leaves_rewards(x)]
            self.spec = Spec(mode_of(envs.metadata), reward_obstacle=next(iter(changing), None))
        if obstacle := _obstacle_in(envs):
            self.spec = self.spec._replace(first_k_obstacle=obstacle, reset_obstacle=obstacle)
        self.spec = self.spec._replace(
            autoreset=mode_of(envs.metadata), worker_obstacle=type(envs).__name__
        )

    @property
    def row_counts(self) -> Array:
        if not self._insides:
            return self._counts
        return self._merger.counts_above(self._insides[0].own.row_counts)

    @property
    def merged(self) -> dict[str, set[int]]:
        return self._merger.marks

    @merged.setter
    def merged(self, marks: dict[str, set[int]]) -> None:
        self._merger.marks = marks

    def step(self, actions: object, terms: Terms = USUAL) -> Rows:
        if not self._insides:
            self._counts += 2  # so that an error leaves a gap
        result, heard = detour(self._insides, lambda: self._envs.step(actions), terms)
        obs, rewards, terminated, truncated, infos = result
        ids = np.arange(self._envs.num_envs)
        if heard:
            known = self._merger.merge(heard, ids, terminated, truncated)
            batch = Batch(ids, obs, rewards, terminated, truncated, known.first, infos)
            rows = known.with_values(batch, has_finals=False)
        else:
            rows = Rows(ids, obs, rewards, terminated, truncated, self.resets_due, infos)
        if self.spec.autoreset is AutoresetMode.SAME_STEP and terms.autoreset:
            rows.split_finals()
        elif self.spec.autoreset is AutoresetMode.NEXT_STEP:
            self.resets_due = rows.ended()
        if not self._insides:
            self._counts -= 1
        return rows

    def reset(self, resets: Resets) -> Rows:
        self._counts += 2
        seed: Any = resets.seed
        mask, options = resets.mask, cast(dict[str, Any], resets.options)
        self._merger.forget(np.arange(self._envs.num_envs) if mask is None else mask.nonzero()[0])
        if mask is not None:
            options = {**(options or {}), "reset_mask": mask}
        (obs, infos), heard = detour(
            self._insides, lambda: self._envs.reset(seed=seed, options=options)
        )
        if heard:
            rows = heard[0]
            rows.obs, rows.infos = obs, infos
        else:
            everyone = np.arange(self._envs.num_envs)
            rows = Rows.of_reset(everyone, obs, infos, None if mask is None else mask.copy())
        self.resets_due = np.resize(self.resets_due, len(rows.first)) & ~rows.first
        self._counts -= 1
        return rows

    def send(self, actions: object, env_ids: IdList, terms: Terms = USUAL) -> None:
        self._terms = terms
        detour(self._insides, lambda: self._face.send(actions, env_ids), terms)

    def send_reset(self, resets: Resets, env_ids: IdList | None, terms: Terms = USUAL) -> None:
        each, options, self._terms = None, resets.options, terms
        if resets.each is not None:
            each, options = dict(zip(np.asarray(env_ids).tolist(), resets.each, strict=True)), {}
        detour(
            self._insides, lambda: self._face.send_reset(env_ids, resets.seed, options), terms, each
        )
        self._merger.forget(
            np.arange(self._envs.num_envs) if env_ids is None else np.array(env_ids)
        )

    def take(self, count: int | None, timeout: float | None) -> Rows:
        batch, heard = detour(self._insides, lambda: self._face.recv(count, timeout), self._terms)
        known = self._merger.merge(heard, batch.env_ids, batch.terminated, batch.truncated)
        return known.with_values(batch, bool(known.finals))

    def in_flight(self) -> Array:
        return self._face.in_flight

    def is_ready(self, count: int) -> bool:
        return self._insides[0].own.is_ready(count)

    async def changed(self) -> None:
        await self._insides[0].own.changed()


class _OfGymnasium(Stage):
    """Gymnasium's wrappers of actions and of rewards do this, and nothing at a reset."""

    KINDS = ("VectorActionWrapper", "VectorRewardWrapper")
    stays = True  # and it takes only whole batches

    def __init__(self, wrapper: Envs, kind: str) -> None:
        self._wrapper: Any = wrapper
        self._of_actions, self._has_stepped = kind == self.KINDS[0], False

    def on_actions(self, actions: object, env_ids: Array) -> object:
        return self._wrapper.actions(actions) if self._of_actions else actions

    def on_sent(self, env_ids: Array) -> None:
        self._has_stepped = True

    def on_rows(self, rows: Rows) -> Rows:
        has_stepped, self._has_stepped = self._has_stepped, False
        if has_stepped and not self._of_actions:
            rows.own_rewards = rows.paid().copy()
            rows.rewards = self._wrapper.rewards(rows.rewards)
        return rows


def _obstacle_in(envs: Envs) -> str | None:
    """Return what first-k stepping would fail at, or pass by."""
    if (inside := inside_of(envs)) is None:
        return _full_name(envs)
    for name, twins in (("step", ("send", "recv")), ("reset", ("send_reset", "send", "recv"))):
        is_alone = is_replaced(envs, name) and not any(is_replaced(envs, x) for x in twins)
        if is_alone and inside.members is None:
            return f"{type(envs).__name__}, whose own `{name}` it would bypass"
    return None


def _gymnasiums(envs: Envs, name: str) -> str:
    """Return the name of the class that defines a method, if that is one of Gymnasium's."""
    owner = owner_of(envs, name)
    is_theirs = owner.__module__.startswith("gymnasium.") and name not in vars(envs)
    return owner.__name__ if is_theirs else ""


def _leaves_rewards(layer: Envs) -> bool:
    """One that has rows of its own has their rewards too."""
    if not isinstance(layer, VectorWrapper) or layer.num_envs != layer.env.num_envs:
        return True
    return _gymnasiums(layer, "step") in _PLAIN_WRAPPERS


def _full_name(envs: Envs) -> str:
    return f"{type(envs).__module__}.{type(envs).__name__}"
