"""Swap the states of the two global generators between the envs of a process."""

from __future__ import annotations

import random

from shmvec._base.trees import Array


class Streams:
    """`live` has each generator's bytes, and `stored` a copy of them for each env.

    `normals` has each env's left-over normal draw, which `random` keeps as an attribute. Env 0
    holds the generators at first.
    """

    def __init__(
        self,
        live: tuple[Array, Array],
        stored: tuple[Array, Array],
        instance: random.Random,
        normals: list[float | None],
    ) -> None:
        self._live = [each.data for each in live]
        self._stored = [(one.data, other.data) for one, other in zip(*stored, strict=True)]
        self._attributes, self._normals = vars(instance), normals
        self._holder = 0

    def hand_to(self, index: int) -> None:
        """No call or loop stands between the copies, so no other thread can run there."""
        if index != self._holder:
            first, second = self._live
            old_first, old_second = self._stored[self._holder]
            old_first[:], old_second[:] = first, second
            first[:], second[:] = self._stored[index]
            self._normals[self._holder] = self._attributes["gauss_next"]
            self._attributes["gauss_next"], self._holder = self._normals[index], index
