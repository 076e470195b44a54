"""`Bookmark`: how far an env has come in its own shard, so that a rebuilt one can catch up."""

from __future__ import annotations

import numpy as np

from shmvec._base.errors import ShmvecError
from shmvec._base.objects.fingerprints import fingerprint
from shmvec._base.source import Keywords

_MAX_LOSSES = 10  # at one sample, those with a neighbour's worker included


class Bookmark:
    """A rebuilt env gets this pass's resets again, and must answer each as it did before."""

    def __init__(self, env_id: int) -> None:
        self._env_id = env_id
        self._resets: list[tuple[Keywords, bytes]] = []  # with a digest of each one's result
        self._made = 0  # how many of them the env has had since it was built
        self._builds = self._losses = 0  # the losses since it last came to a new sample
        self.is_unfinished = False  # the episode of the latest sample was lost

    def keywords(self, usual: Keywords) -> Keywords:
        """Return those of the next reset."""
        return self._resets[self._made][0] if self._made < len(self._resets) else usual

    def note_builds(self, builds: int) -> None:
        if builds != self._builds:
            self._builds, self._made, self._losses = builds, 0, self._losses + 1

    def on_reset(self, keywords: Keywords, obs: object, info: dict[str, object]) -> bool:
        """Return whether this is the sample to play, and not one that has been played."""
        if self._losses >= _MAX_LOSSES:
            raise ShmvecError(
                f"env {self._env_id} was lost to a fault {self._losses} times at one sample. The "
                "`shmvec` logger has each cause."
            )
        # A number's type depends on the rest of its batch.
        digest = fingerprint((np.asarray(obs) if np.isscalar(obs) else obs, info))
        if self._made == len(self._resets):
            self._resets.append((keywords, digest))
            self._made, self._losses = self._made + 1, 0
            return True
        if digest != self._resets[self._made][1]:
            raise ShmvecError(
                f"env {self._env_id} was rebuilt after a fault, and its resets no longer give what "
                "they gave in this pass, so samples would be lost or run twice. Have it go through "
                "its shard in a fixed order, or hand out the samples with shmvec.evaluate."
            )
        self._made += 1
        is_due = self.is_unfinished and self._made == len(self._resets)
        self.is_unfinished &= not is_due
        return is_due
