"""What only the lines of log versions 1 and 2 have: steps as JSON, and a digest of data alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final, cast

import numpy as np

from shmvec._base.batch import Transitions
from shmvec._base.errors import BadValueError
from shmvec._base.trees import Outline, Tree
from shmvec._features.episodes.evaluation.log import makeup
from shmvec._features.episodes.evaluation.log.digests import NO_DIGEST, hashed

DATA: Final = "data"  # what that digest is of
_DEEPEST: Final = 50
_SCALARS = {"env_ids": np.int64, "rewards": np.float64, "terminated": bool, "truncated": bool}


def digests_in(fields: Mapping[str, object]) -> dict[str, str]:
    return {DATA: digest} if isinstance(digest := fields.get("digest"), str) else {}


def digest_of(value: object, above: tuple[int, ...] = ()) -> bytes | None:
    """Only data counts, so that any other object has none."""
    if id(value) in above or len(above) > _DEEPEST or (found := makeup.of_data(value)) is None:
        return None
    return hashed(found, [digest_of(x, (*above, id(value))) or NO_DIGEST for x in found.parts])


def steps_from_json(given: object, trees: Mapping[str, Tree] | None) -> Transitions:
    """A leaf of no fixed shape stays as JSON has it."""
    fields: Any = given
    try:
        arrays: dict[str, Any] = {name: np.array(fields[name], x) for name, x in _SCALARS.items()}
        for name in ("obs", "actions", "next_obs"):
            arrays[name] = (
                _typed(fields[name], trees[name], name) if trees else _arrays(fields[name])
            )
    except (KeyError, TypeError, ValueError) as error:
        raise BadValueError(f"the log has steps that do not fit these envs: {error}") from None
    return Transitions(**arrays, extras={})


def _typed(value: object, tree: Tree, name: str) -> object:
    pairs = zip(tree.flatten(_with_keys(value, tree.outline), name), tree.leaves, strict=True)
    return tree.unflatten([tuple(x) if y.dtype is None else np.array(x, y.dtype) for x, y in pairs])


def _with_keys(value: object, outline: Outline) -> object:
    """JSON has the repr of each key that is no text."""
    if isinstance(outline, tuple) and isinstance(value, list):
        return [_with_keys(*pair) for pair in zip(value, outline, strict=True)]
    if isinstance(outline, dict) and isinstance(value, dict):
        keys = {key if isinstance(key, str) else repr(key): key for key in outline}
        return {keys[x]: _with_keys(each, outline[keys[x]]) for x, each in value.items()}
    return value


def _arrays(value: object) -> object:
    """Without the spaces, numbers of one shape make an array."""
    if isinstance(value, dict):
        return {key: _arrays(each) for key, each in value.items()}
    cells = np.array(value, object)
    if all(isinstance(x, int | float) for x in cells.flat):
        return np.array(value)
    return tuple(cast(list[object], value))
