"""The batches that users get."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Batch:
    """One row for each env that was ready, oldest first.

    Attributes:
        env_ids: The env of each row.
        obs: Observations, batched as `step` batches them.
        rewards: Zero where `first` is true.
        terminated: As in `step`.
        truncated: As in `step`.
        first: The row only starts an episode: no action was applied. In same-step mode a row
            that ends one also has the next one's first observation, and is not `first`.
        infos: Gymnasium's layout, with one entry for each row.
    """

    env_ids: NDArray[np.int64]
    obs: Any
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    first: NDArray[np.bool_]
    infos: dict[str, Any]

    def __init__(
        self,
        env_ids: NDArray[np.int64],
        obs: object,
        rewards: NDArray[np.float64],
        terminated: NDArray[np.bool_],
        truncated: NDArray[np.bool_],
        first: NDArray[np.bool_],
        infos: dict[str, Any],
    ) -> None:
        # A frozen dataclass's own constructor is several times slower.
        fields = self.__dict__
        fields["env_ids"], fields["obs"], fields["rewards"] = env_ids, obs, rewards
        fields["terminated"], fields["truncated"] = terminated, truncated
        fields["first"], fields["infos"] = first, infos


class _Stored(Protocol):
    """Transitions that lie on disk."""

    def __len__(self) -> int: ...

    def field(self, name: str) -> object: ...


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Transitions:
    """One row for each real step, in the order of completion.

    Attributes:
        next_obs: The final observation where the episode ended, in every autoreset mode.
        extras: What was sent along with each action.
    """

    env_ids: NDArray[Any]
    obs: Any
    actions: Any
    rewards: NDArray[Any]
    next_obs: Any
    terminated: NDArray[Any]
    truncated: NDArray[Any]
    extras: dict[str, Any]

    def __len__(self) -> int:
        return len(vars(self)["stored" if "stored" in vars(self) else "env_ids"])

    def __repr__(self) -> str:
        return f"Transitions({', '.join(f'{name}={x!r}' for name, x in vars(self).items())})"

    def __getstate__(self) -> dict[str, object]:
        """A copy or a pickle holds the data, wherever that lay."""
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    if not TYPE_CHECKING:  # or any misspelt name would pass

        def __getattr__(self, name):
            if "stored" in vars(self) and name in self.__dataclass_fields__:
                return self.stored.field(name)
            raise AttributeError(f"'Transitions' object has no attribute {name!r}")


def read_on_use(stored: _Stored) -> Transitions:
    """Return transitions that hold none of their fields, and ask for each when it is used."""
    steps = object.__new__(Transitions)
    vars(steps)["stored"] = stored
    return steps
