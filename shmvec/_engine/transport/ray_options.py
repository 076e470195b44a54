"""The public settings of the Ray back end. This module does not import Ray."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

from shmvec._base.errors import is_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class RayBackend:
    """Where a pool's Ray actors run. Pass it as `backend=`.

    Attributes:
        address: The cluster to join. By default, the Ray that is already initialised or that
            `RAY_ADDRESS` names, and otherwise a local one that shmvec starts and stops.
        num_cpus: CPUs to reserve for each actor. With none reserved, several pools can share a
            cluster, and the actors of a lost node always fit on the others.
        num_gpus: GPUs to reserve for each actor.
        resources: Custom resources to reserve for each actor.
        placement: "spread" over the nodes, "pack" as Ray does by default, or one of Ray's
            scheduling strategy objects.
        runtime_env: Ray's runtime environment for the actors.
        schedule_timeout: Seconds that an actor may take to be placed and started.
    """

    address: str | None = None
    num_cpus: float = 0
    num_gpus: float = 0
    resources: Mapping[str, float] | None = None
    placement: object = "spread"
    runtime_env: Mapping[str, object] | None = None
    schedule_timeout: float = 30.0

    def __post_init__(self) -> None:
        amounts = {"num_cpus": self.num_cpus, "num_gpus": self.num_gpus, **(self.resources or {})}
        for name, amount in {**amounts, "schedule_timeout": self.schedule_timeout}.items():
            if not (is_number(amount) and amount >= 0):
                raise ValueError(f"{name} must be a number of at least 0, not {amount!r}")
            if name != "schedule_timeout" and not math.isfinite(amount):
                raise ValueError(f"{name} must be finite, not {amount!r}")
        # Ray takes only Python's own numbers.
        for name in ("num_cpus", "num_gpus", "schedule_timeout"):
            object.__setattr__(self, name, float(getattr(self, name)))
        if self.resources is not None:
            plain = {name: float(amount) for name, amount in self.resources.items()}
            object.__setattr__(self, "resources", plain)
        if isinstance(self.placement, str) and self.placement not in ("spread", "pack"):
            raise ValueError(
                "placement must be 'spread', 'pack' or a Ray scheduling strategy, "
                f"not {self.placement!r}"
            )
