"""Exact comparison of nested results, types and dtypes included."""

import numpy as np


def row_of(infos, row):
    """Return one env's info from Gymnasium's layout, in which `_key` says who has a `key`."""
    return {
        key: row_of(column, row) if isinstance(column, dict) else column[row]
        for key, column in infos.items()
        if not (str(key).startswith("_") and key[1:] in infos)
        and (f"_{key}" not in infos or infos[f"_{key}"][row])
    }


def assert_same(ours, theirs, where="result"):
    assert type(ours) is type(theirs), f"{where}: {type(ours)} is not {type(theirs)}"
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), where
        for key in ours:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(ours, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        if ours.dtype == object:
            assert_same(ours.tolist(), theirs.tolist(), where)
        else:
            assert ours.tobytes() == theirs.tobytes(), f"{where}: {ours} is not {theirs}"
    elif isinstance(ours, tuple | list):
        assert len(ours) == len(theirs), where
        for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            assert_same(one, other, f"{where}[{index}]")
    else:
        assert ours == theirs, f"{where}: {ours!r} is not {theirs!r}"


def assert_same_run(ours, theirs, steps, seed=7):
    """Drive two vector envs alike, resetting by mask where they do not reset themselves."""
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert_same(ours.reset(seed=seed), theirs.reset(seed=seed))
    theirs.action_space.seed(seed)
    episodes = 0
    for step in range(steps):
        actions = theirs.action_space.sample()
        result = theirs.step(actions)
        assert_same(ours.step(actions), result, f"step {step}")
        done = result[2] | result[3]
        episodes += done.sum()
        if done.any() and theirs.metadata["autoreset_mode"].value == "Disabled":
            assert_same(
                ours.reset(options={"reset_mask": done}), theirs.reset(options={"reset_mask": done})
            )
    return episodes
