"""What `shmvec bench` says of an env that is not known to be self-contained."""

from pathlib import Path

import pytest

from tests.support import scripts

MODULE = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv
class Mine(CartPoleEnv):
    pass
class Outer(gymnasium.Wrapper):
    pass
def make():
    print("built", flush=True)
    return Outer(Mine())
"""


ON_ONE_CORE = """
import os, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from shmvec._bench.cli import main
sys.exit(main())
"""


@pytest.mark.slow
def test_tuning_races_the_real_default_and_advises_no_sharing_without_its_condition():
    Path("mine.py").write_text(MODULE)
    options = "--num-envs", 2, "--num-workers", 0, "--tune"
    result = scripts.python("-c", ON_ONE_CORE, "bench", "mine:make", *options)
    assert result.returncode == 0, result.stderr
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert "2 lock-step 1.00x" in lines and "built" not in lines
    sharing = [line for line in lines if line.startswith("0 ")]
    assert sharing and all(line.endswith("only if self-contained") for line in sharing)
    assert lines[-1].endswith("num_workers=2)")
    for layer in ("Outer", "Mine"):
        assert result.stdout.count(f"`self_contained = True` to the class {layer}") == 1
