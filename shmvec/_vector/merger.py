"""`Merger`: what is known of a row that a user's code has made of several."""

from __future__ import annotations

import collections

import numpy as np

from shmvec._base.leaves import as_numpy
from shmvec._base.rows import Rows, join
from shmvec._base.trees import Array, Tree

_BARE = Tree(None)


class Merger:
    """Merge rule: such rows count as one, with all that the env paid in them. If they mix the
    steps of two episodes, or hide an end, they count as they are, so the stages above see a gap.
    """

    def __init__(self) -> None:
        self._kept: list[Rows] = []  # taken by that code, and not yet passed on
        self._uncounted = collections.Counter[int]()  # by env
        # The envs whose latest row ended an episode, and those in which it hid the next's start.
        self.marks: dict[str, set[int]] = {"ended": set(), "begun": set()}

    def counts_above(self, counts: Array) -> Array:
        if not self._uncounted:
            return counts
        above: Array = counts - [self._uncounted[x] for x in range(len(counts))]
        return above

    def forget(self, env_ids: Array) -> None:
        """These envs are being reset."""
        self.marks["begun"].difference_update(env_ids.tolist())
        others = [(x, np.flatnonzero(~np.isin(x.env_ids, env_ids))) for x in self._kept]
        self._kept = [rows.take(_BARE, at) for rows, at in others if len(at)]

    def merge(self, heard: list[Rows], env_ids: Array, terminated: Array, truncated: Array) -> Rows:
        """Return what is known of the rows that the code gave, after it took those in `heard`."""
        parts, self._kept = self._kept + heard, []
        ended, begun, ids = self.marks["ended"], self.marks["begun"], env_ids.tolist()
        if begun:
            self._uncounted.subtract(begun.intersection(ids))
            begun.difference_update(ids)
        ends, had_ended = as_numpy(terminated | truncated).ravel(), ended.intersection(ids)
        ended -= had_ended
        ended.update(env_ids[ends].tolist())
        if len(parts) == 1 and parts[0].env_ids.tobytes() == env_ids.tobytes():
            return parts[0]
        for each in parts:
            each.obs, each.infos = each.env_ids, {}  # only what the engine knows counts
        known = join(_BARE, parts or [Rows.of_reset(env_ids, env_ids, {})])
        places = collections.defaultdict[int, list[int]](list)
        for at, env_id in enumerate(known.env_ids.tolist()):
            places[env_id].append(at)
        is_idle = np.zeros_like(known.first) if known.idle is None else known.idle
        is_step, is_edge = ~(known.first | is_idle), known.first | (known.ended() & ~is_idle)
        chosen, paid, known.spans_reset = [], known.paid().copy(), np.zeros_like(known.first)
        for env_id, is_end in zip(ids, ends, strict=True):
            if own := places.pop(env_id, None):
                steps = [at for at in own if is_step[at]]
                chosen.append(last := (steps or own)[-1])
                paid[last], known.spans_reset[last] = paid[steps].sum(0), known.first[own].any()
                is_due = env_id in had_ended and known.first[own[0]]  # that start is expected
                if any(is_edge[x] and (x < last or not is_end) for x in own[int(is_due) :]):
                    begun.update([env_id] if is_end and not is_edge[last] else [])
                elif len(own) > 1:
                    self._uncounted[env_id] += len(own) - 1
        if places:
            self._kept = [known.take(_BARE, np.concatenate(list(places.values())))]
        known.own_rewards = paid
        return known.take(_BARE, np.array(chosen, np.intp))
