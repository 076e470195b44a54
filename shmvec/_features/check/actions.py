"""Random actions, which are legal where the env says which are."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces


def mask_in(*places: object) -> object:
    """Return the `action_mask` of an observation or an info, or None."""
    masks = (place.get("action_mask") for place in places if isinstance(place, Mapping))
    return next((mask for mask in masks if mask is not None), None)


def sample(space: spaces.Space[object], mask: object) -> object:
    """A mask may have a part for each choice, or be those parts end to end, as a batch's is."""
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        return {key: sample(part, mask.get(key)) for key, part in space.items()}
    if not isinstance(mask, np.ndarray | list | tuple):
        return space.sample()
    if isinstance(space, spaces.Tuple) and len(mask) == len(space):
        return tuple(map(sample, space, mask))
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return space.sample()
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    legal = np.concatenate([np.ravel(part) for part in mask])
    if len(legal) != sizes.sum():
        return space.sample()
    choices = [
        space.np_random.choice(np.flatnonzero(part)) if part.any() else 0
        for part in np.split(legal, sizes.cumsum()[:-1])
    ]
    return space.start + np.array(choices, space.dtype).reshape(np.shape(space.start))
