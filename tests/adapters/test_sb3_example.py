from tests.adapters import require
from tests.support import scripts

require("stable_baselines3")


def test_the_example_learns():
    """Random play scores about 22. On busy cores, a second torch thread costs half a minute."""
    result = scripts.python(scripts.ROOT / "examples/train_with_sb3.py", OMP_NUM_THREADS="1")
    assert result.stderr == ""
    assert float(result.stdout.split()[-1]) > 100
