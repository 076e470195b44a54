"""What it takes to rebuild an env: its seed, its attributes and its last good observation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Final, TypedDict

import numpy as np

from shmvec._base.envs.generators import Entropy
from shmvec._base.objects import pickling
from shmvec._base.trees import Array
from shmvec._engine.pool.ledger import Ledger
from shmvec._engine.wire import messages
from shmvec._engine.wire.info_columns import InfoColumns, per_env
from shmvec._engine.wire.messages import Extras, Maker, Report, Revival
from shmvec._engine.wire.ring import Ring
from shmvec._engine.worker.building import Description
from shmvec._engine.worker.episodes import derived_seed

MAX_RESTARTS_WITHOUT_PROGRESS: Final = 5


class Record(TypedDict, total=False):
    """What the pool knows of one env. It is all that a rebuilt env gets."""

    counts: dict[str, Any]  # plain data, of its seed, its faults and its calls
    seed: object  # that it has been given since
    settings: dict[str, tuple[bytes, bytes]]  # by name, a pickled function and its arguments
    options: bytes | None  # for each reset
    given: tuple[Sequence[tuple[str, object, object]], Mapping[str, Any] | None]  # both, unpickled
    factory: Maker
    is_swapped: bool  # whether `rebuild` gave it that
    entropy: Entropy | None  # the whole pool's
    needs_reset: str  # why, if it does


class History:
    """Seeds and attributes are always kept. Rows are kept only if the layout `keeps`."""

    def __init__(self, factories: Sequence[Maker], entropy: Entropy | None) -> None:
        self.entropy = entropy
        self.ring: Ring  # once the envs have been built
        self.columns: InfoColumns
        self.factories, self._first_factories = list(factories), list(factories)
        self.on_trial: dict[int, Maker] = {}  # in the place of those, during a `rebuild`
        self.descriptions: list[Description] = []  # a new list whenever one changes
        self._calls: dict[int, dict[str, None]] = {}  # that may have changed each env
        self._settings: dict[int, dict[str, tuple[bytes, bytes]]] = {}
        self._options: dict[int, bytes | None] = {}
        self._seeds: dict[int, int] = {}
        self._rebuilds: Counter[int] = Counter()  # since the last seed
        self._builds: Counter[int] = Counter()  # beyond the first, also before a snapshot
        self.restarts: Counter[int] = Counter()
        self._faults: Counter[Hashable] = Counter()
        self._just_rebuilt: set[int] = set()
        self._after_job: dict[int, bytes] = {}  # observations that are newer than the ring's
        self._extras: dict[int, Extras] = {}  # of each env's latest row
        self._episode_over = np.zeros(len(factories), np.bool_)

    def note_seed(self, env_id: int, seed: object) -> None:
        if isinstance(seed, (int, np.integer)) and seed >= 0:
            self._seeds[env_id] = int(seed)
            self._rebuilds.pop(env_id, None)

    def swap_setting(
        self, env_id: int, name: str, call: tuple[bytes, bytes] | None
    ) -> tuple[bytes, bytes] | None:
        """Keep the call that sets an attribute, and return the one that it replaces."""
        settings = self._settings.setdefault(env_id, {})
        replaced = settings.pop(name, None)  # replay them in the order last set
        if call is not None:
            settings[name] = call
        return replaced

    def keep(self, makers: Mapping[int, Maker], described: Mapping[int, Description]) -> None:
        factories = [makers.get(at, each) for at, each in enumerate(self.factories)]
        descriptions = [described.get(at, each) for at, each in enumerate(self.descriptions)]
        self.factories, self.descriptions, self.on_trial = factories, descriptions, {}

    def note_effect(self, env_id: int, label: str) -> None:
        self._calls.setdefault(env_id, {})[label] = None

    def calls_of(self, env_ids: Iterable[int]) -> list[str]:
        """Return those whose effects a rebuild would lose."""
        return list(dict.fromkeys(x for each in env_ids for x in self._calls.get(each, ())))

    def record_of(self, env_id: int) -> Record:
        return {
            "counts": {
                "seed": self._seeds.get(env_id),
                "rebuilds": self._rebuilds[env_id],
                "builds": self._builds[env_id],
                "faults": self._faults[env_id],
                "just rebuilt": env_id in self._just_rebuilt,
                "calls": self.calls_of([env_id]),
            },
            "settings": dict(self._settings.get(env_id, {})),
            "factory": self.factories[env_id],
            "is_swapped": self.factories[env_id] is not self._first_factories[env_id],
            "entropy": self.entropy,
        }

    def adopt(self, env_id: int, record: Record) -> None:
        """Take over whatever it has."""
        if (counts := record.get("counts")) is not None:
            self._seeds.pop(env_id, None)
            self.note_seed(env_id, counts["seed"])
            self._rebuilds[env_id], self._builds[env_id] = counts["rebuilds"], counts["builds"]
            self._faults.pop(env_id, None)
            self._faults.update({env_id: counts["faults"]} if counts["faults"] else {})
            self._just_rebuilt.discard(env_id)
            self._just_rebuilt.update([env_id] * counts["just rebuilt"])
            self._calls[env_id] = dict.fromkeys(counts.get("calls", ()))
        if "settings" in record:
            self._settings[env_id] = record["settings"]
        if "options" in record:
            self._options[env_id] = record["options"]
        self.note_seed(env_id, record.get("seed"))
        self.entropy = record.get("entropy", self.entropy)

    def note_ending(self, env_id: int) -> None:
        """The row that said so may have been lost to an error."""
        self._episode_over[env_id] = True

    def has_row(self, env_id: int) -> bool:
        return bool(self.ring.arrivals[env_id])

    def record(self, ledger: Ledger, index: Array) -> None:
        """Take note of rows as they arrive, once each; see the ring's keeping rule."""
        ring = self.ring
        if ledger.resets:  # a repeated observation is on record already
            index = index[[ledger.resets.get(each, b"") is not None for each in index.tolist()]]
        if len(index) == len(self._episode_over):
            ring.arrivals += 1
            np.logical_or(ring.terminated, ring.truncated, self._episode_over)
        else:
            ring.arrivals[index] += 1
            self._episode_over[index] = ring.terminated[index] | ring.truncated[index]
        for env_id in index.tolist() if self._after_job else ():
            self._after_job.pop(env_id, None)
        ledger.drop_last_steps(index)
        for env_id in index.tolist() if self._extras or ledger.extras else ():
            self._extras.pop(env_id, None)
            if env_id in ledger.extras:
                self._extras[env_id] = ledger.extras[env_id]
        if self._faults:
            # Progress is a real step: neither a reset nor the row that reports a lost episode.
            for env_id in set(index.tolist()) - self._just_rebuilt:
                if not ring.first[env_id]:
                    self._faults.pop(env_id, None)
                    self._faults.pop(("worker", ledger.worker_of[env_id]), None)
        if self._just_rebuilt:
            self._just_rebuilt.difference_update(index.tolist())

    def note_report(self, worker: int, group: range, report: Report) -> None:
        """Only a job's end is progress for its worker, as the next would begin it again."""
        for env_id in report.made_progress:
            self._faults.pop(env_id, None)
        self._just_rebuilt.difference_update(report.made_progress)
        if report.latest:
            self._faults.pop(("worker", worker), None)
            self._episode_over[group.start : group.stop] = False
            self._after_job.update(zip(group, report.latest, strict=True))

    def allows_restart(self, worker: int, culprit: int | None) -> bool:
        """Count a fault against its env, or against its worker if no env was running."""
        key = ("worker", worker) if culprit is None else culprit
        self._faults[key] += 1
        if self._faults[key] <= MAX_RESTARTS_WITHOUT_PROGRESS:
            return True
        del self._faults[key]
        return False

    def revival(self, env_id: int, last_step: bytes | None) -> Revival:
        self._rebuilds[env_id] += 1
        self._calls.pop(env_id, None)
        self._builds[env_id] += 1
        if last_step is None:
            self._just_rebuilt.add(env_id)
        seed = None
        if env_id in self._seeds:
            seed = derived_seed(self._seeds[env_id], env_id, self._rebuilds[env_id])
        return Revival(
            env_id,
            self.on_trial.get(env_id, self.factories[env_id]),
            list(self._settings.get(env_id, {}).values()),
            self._options.get(env_id),
            seed,
            self._last_obs(env_id) if self.has_row(env_id) else None,
            self._last_info(env_id),
            last_step,
            bool(self._episode_over[env_id]) and self.ring.layout.autoreset == "NextStep",
            self._builds[env_id],
        )

    def _pickled(self, env_id: int, key: str) -> bytes | None:
        found = self._extras.get(env_id, {}).get(key)
        return found if isinstance(found, bytes) else None

    def _last_info(self, env_id: int) -> bytes | None:
        """It is right for an env that was idle. Any other first gives a new row."""
        if self.ring.info_schemas.item(env_id) not in self.columns.plans:
            return None if env_id in self._after_job else self._pickled(env_id, messages.INFO)
        (info,) = per_env(1, self.columns.read(np.array([env_id])), {})
        return pickling.dumps(info, "the last info")

    def _last_obs(self, env_id: int) -> bytes:
        if env_id in self._after_job:
            return pickling.dumps(pickling.loads(self._after_job[env_id]), "the last observation")
        layout, pickled = self.ring.layout, self._pickled(env_id, messages.OBS)
        if pickled is not None and not layout.checked:
            return pickled
        loose = iter(() if pickled is None else pickling.loads(pickled))
        row = self.ring.kept_row(env_id)
        leaves = [next(loose) if kept is None else kept[row] for kept in self.ring.kept]
        return pickling.dumps(layout.observations.unflatten(leaves), "the last observation")
