"""The examples run, and reach what they promise."""

import pytest

from tests import scripts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "floor"),
    [("evaluate_dataset", 1000, 100), ("plan_with_a_model", 10, -400), ("ppo_first_k", 20, 300)],
)
def test_example(name, count, floor):
    result = scripts.python(scripts.ROOT / "examples" / f"{name}.py")
    assert result.stderr == ""
    words = result.stdout.splitlines()[-1].split()
    assert int(words[0]) == count
    assert float(words[-1]) > floor
