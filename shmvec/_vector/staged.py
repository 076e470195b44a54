"""`Staged`: a source whose actions and rows pass through a stage."""

from __future__ import annotations

import numpy as np

from shmvec._base.errors import ResetNeededError, is_interrupt, lose, lost_envs
from shmvec._base.infos import Infos
from shmvec._base.leaves import as_numpy
from shmvec._base.rows import RowQueue, Rows
from shmvec._base.source import USUAL, IdList, Relay, Resets, Source, Terms
from shmvec._base.stage import Plain, Stage
from shmvec._base.store import Latest
from shmvec._base.trees import Array, Tree
from shmvec._vector import repeats

_OF_A_BRIDGE = {"resets due": "resets_due", "merged": "merged"}  # by stored name
_ONE = np.array(1)  # numpy takes an array faster than Python's number


class Staged(Relay):
    """Gap rule: it notes an env's count of rows once the stage has had one. Any other next count
    means that a row went astray, and the stage is told.

    `tree` is that of the observations beneath, and `name` the wrapper's.
    """

    def __init__(self, beneath: Source, stage: Stage, tree: Tree, name: str) -> None:
        super().__init__(beneath)
        self.stage, self._inner, self._name, self._tree = stage, stage.inner, name, tree
        spec = beneath.spec
        obstacle = name if stage.inner.stays else spec.worker_obstacle
        self.spec = spec._replace(stages=(*spec.stages, stage), worker_obstacle=obstacle)
        self._follows_rows = stage.sees_rows_once or type(stage.inner).on_gap is not Stage.on_gap
        self._kept = RowQueue(tree)  # received, and held back by another row's error
        self._everyone = np.arange(0)
        self._expected: Array | None
        self._fit()

    def step(self, actions: object, terms: Terms = USUAL) -> Rows:
        if self._kept.parts:
            self._kept.require_idle(self._everyone)
        rows = self.beneath.step(self.stage.on_actions(actions, self._everyone), terms)
        self._inner.on_sent(self._everyone)
        return self._through(rows, None)

    def reset(self, resets: Resets) -> Rows:
        rows, self._kept.parts = self.beneath.reset(resets), []
        self._fit()
        if resets.mask is not None and self.stage.sees_rows_once:
            return self._with_repeats(rows)
        return self._through(rows, None)

    def send(self, actions: object, env_ids: IdList, terms: Terms = USUAL) -> None:
        ids = env_ids if type(env_ids) is np.ndarray else np.array(env_ids, np.int64)
        if self._kept.parts:
            self._kept.require_idle(ids)
        self.beneath.send(self.stage.on_actions(actions, ids), ids, terms)
        self._inner.on_sent(ids)

    def send_reset(self, resets: Resets, env_ids: IdList | None, terms: Terms = USUAL) -> None:
        self._kept.require_idle(self._everyone if env_ids is None else env_ids)
        self.beneath.send_reset(resets, env_ids, terms)
        self._fit()

    def take(self, count: int | None, timeout: float | None) -> Rows:
        try:
            if not self._kept.parts:
                rows = self.beneath.take(count, timeout)
            else:
                more = len(self.beneath.in_flight()) if count is None else count - len(self._kept)
                self._kept.parts += [self.beneath.take(more, timeout)] if more > 0 else []
                rows = self._kept.take(count)
            return self._through(rows, rows.env_ids)
        except BaseException as error:
            if is_interrupt(error):
                self._kept.parts = []
            raise

    def in_flight(self) -> Array:
        beneath = self.beneath.in_flight()
        return np.union1d(beneath, self._kept.env_ids()) if self._kept.parts else beneath

    def is_ready(self, count: int) -> bool:
        kept = len(self._kept)
        return 0 < count <= kept or self.beneath.is_ready(max(count - kept, 0))

    # Snapshots and rollouts in the workers.

    def require_at_rest(self) -> None:
        self._kept.require_idle(self._everyone)

    def latest(self, tree: Tree) -> tuple[object, Infos] | None:
        """Return its latest observations and infos, where they differ from those beneath."""
        changes, size = self.stage.changes, len(self._everyone)
        if changes and not self._latest.has_all(size):
            raise ResetNeededError(f"call reset() first: {self._name} has seen no rows")
        obs = self._latest.obs(tree, size) if "obs" in changes else None
        return (obs, self._latest.infos(None, size)) if changes else None

    def jump_to(self, obs: object, infos: Infos) -> None:
        """The envs are at these rows now, and the stage knows all that it must of those before."""
        self._expected = self.beneath.row_counts + 1
        self._latest.note(None, obs if "obs" in self.stage.changes else None, infos)

    def take_back(self, group: range, report: Plain, latest: Latest) -> None:
        """Go on from where a worker's copy of the stage has come to."""
        self.stage.take_back(report, group)
        self._expected = self.beneath.row_counts + 1
        self._latest.update(latest)

    def catch_up(self) -> None:
        """Tell the stage of the idle envs whose latest row went astray."""
        if self._follows_rows and self._expected is not None:
            self._inner.on_gap(np.flatnonzero(self.beneath.row_counts + 1 != self._expected))

    def save_state(self) -> Plain:
        """A bridge beneath is no layer, so what it knows is saved here."""
        self.catch_up()
        bridge = {x: getattr(self.beneath, y, None) for x, y in _OF_A_BRIDGE.items()}
        return bridge | self._inner.save_state()

    def load_state(self, state: Plain) -> None:
        self._expected = None  # the layers beneath may be loaded later
        for stored, name in _OF_A_BRIDGE.items():
            if state.get(stored) is not None and hasattr(self.beneath, name):
                setattr(self.beneath, name, state[stored])
        self._inner.load_state(state)

    def _fit(self) -> None:
        counts = self.beneath.row_counts
        if len(counts) != len(self._everyone):
            self._everyone, self._expected = np.arange(len(counts)), counts + 1
            self._latest = Latest()
            self._inner.resize(len(counts))

    def _with_repeats(self, rows: Rows) -> Rows:
        """A row that has passed the stage by is new to it, whether or not it was reset."""
        if self._expected is None or not self._latest.has_all(len(self._everyone)):
            return self._through(rows, None)
        is_new = as_numpy(rows.first) | (self.beneath.row_counts != self._expected)
        if is_new.all():
            return self._through(rows, None)
        new, old, fresh = np.flatnonzero(is_new), np.flatnonzero(~is_new), None
        self._expected[old] += 1
        if len(new):
            fresh = self._through(repeats.chosen(rows, self._tree, new), new, is_whole=True)
        whole = repeats.completed(fresh, rows, old, self._latest, self.stage.tree_above())
        self._latest.note(None, whole.obs, whole.public_infos())
        return whole

    def _through(self, rows: Rows, env_ids: Array | None, is_whole: bool = False) -> Rows:
        """No ids means a lock-step. In first-k, the rows that an error does not blame are kept."""
        at = ... if env_ids is None else env_ids
        if self._follows_rows:
            if self._expected is None:
                self._expected = self.beneath.row_counts + 1
                self._expected[at] -= 1
            counts, expected = self.beneath.row_counts, self._expected
            if env_ids is not None:
                counts, expected = counts[env_ids], expected[env_ids]
            if counts.tobytes() != expected.tobytes():
                self._inner.on_gap(rows.env_ids[counts != expected])
        try:
            result = self.stage.on_rows(rows)
        except Exception as error:
            good = ~np.isin(rows.env_ids, lost_envs(error))
            if env_ids is None or is_whole or good.all():
                lose(error, rows.env_ids.tolist())
            elif good.any():
                self._kept.parts.insert(0, rows.take(self._tree, good.nonzero()[0]))
            raise
        if self._follows_rows and self._expected is not None:
            self._expected[at] = counts + _ONE
        if changes := self.stage.changes:
            ids = None if env_ids is None else result.env_ids
            self._latest.note(ids, result.obs if "obs" in changes else None, result.public_infos())
        return result
