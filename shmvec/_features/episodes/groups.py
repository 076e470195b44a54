"""`Groups`: hand out episodes so that each env stays on one group of samples."""

from __future__ import annotations

import dataclasses
import reprlib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeAlias

from shmvec._base.errors import add_note
from shmvec._base.trees import is_tensor
from shmvec._features.episodes.passes import Episode

Sample: TypeAlias = tuple[int, object]  # with its index


@dataclasses.dataclass(eq=False)
class _Group:
    episodes: Iterator[Episode]
    left: int
    envs: int = 0


class Groups:
    """An env whose group is spent begins the largest that no env has had. Once all are begun, it
    joins the one where it can stay longest. So it must know all samples from the start.

    `count_of` gives the number of episodes that `episodes_of` makes of the sample with an index.
    """

    def __init__(
        self,
        samples: Iterable[Sample],
        group_by: Callable[[object], object],
        episodes_of: Callable[[Iterator[Sample]], Iterator[Episode]],
        count_of: Callable[[int], int],
    ) -> None:
        by_key: defaultdict[Hashable, deque[Sample]] = defaultdict(deque)
        for index, sample in samples:
            by_key[_key_of(sample, index, group_by)].append((index, sample))
        groups = [
            _Group(episodes_of(_drained(own)), sum(count_of(index) for index, _ in own))
            for own in by_key.values()
        ]
        self._not_begun = deque(sorted(groups, key=lambda group: -group.left))
        self._begun: list[_Group] = []
        self._of_env: dict[int, _Group] = {}

    def next_for(self, env_id: int) -> Episode | None:
        group = self._of_env.get(env_id)
        if group is None or not group.left:
            if (group := self._choose()) is None:
                return None
            self._of_env[env_id] = group
            group.envs += 1
        group.left -= 1
        return next(group.episodes)

    def _choose(self) -> _Group | None:
        if self._not_begun:
            self._begun.append(self._not_begun.popleft())
            return self._begun[-1]
        self._begun = [group for group in self._begun if group.left]
        return max(self._begun, key=lambda group: group.left / (group.envs + 1), default=None)


def _key_of(sample: object, index: int, group_by: Callable[[object], object]) -> Hashable:
    try:
        key = group_by(sample)
    except Exception as error:
        add_note(error, f"Raised by group_by for sample {index}.")
        raise
    if not _can_be_a_key(key):
        raise TypeError(
            f"group_by gave {reprlib.repr(key)} for sample {index}, which cannot be a key. Return "
            "a number, a text or a tuple of such."
        )
    return key


def _can_be_a_key(key: object) -> bool:
    if isinstance(key, tuple):
        return all(map(_can_be_a_key, key))
    try:
        hash(key)
    except TypeError:
        return False
    return not is_tensor(key)  # equal ones have other hashes


def _drained(samples: deque[Sample]) -> Iterator[Sample]:
    """Let go of each as it is handed out."""
    while samples:
        yield samples.popleft()
