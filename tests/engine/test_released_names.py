"""What each release exported is still there, and the reference has what is exported today."""

import importlib
import inspect
import json
import pickle
from pathlib import Path

import pytest

from tools import reference

RELEASED = [json.loads(x.read_text()) for x in Path(__file__).parent.glob("released-*.json")]


def check(module_name):
    module = importlib.import_module(module_name)
    reference.check(module_name)
    for path, old in [x for names in RELEASED for x in names.get(module_name, {}).items()]:
        found = module
        assert path.partition(".")[0] in module.__all__
        for name in path.split("."):
            found = getattr(found, name)
        if old is None:
            continue
        new = [
            [each.name, each.kind.name, repr(each.default)]
            for each in inspect.signature(found).parameters.values()
        ]
        by_place = [each for each in old if each[1].startswith("POSITIONAL")]
        assert new[: len(by_place)] == by_place and all(each in new for each in old), path
        added = [each for each in new if each not in old and not each[1].startswith("VAR")]
        assert all(each[2] != repr(inspect.Parameter.empty) for each in added), path


@pytest.mark.parametrize("module", ["shmvec", "shmvec.wrappers", "shmvec.adapters.envpool"])
def test_released_names(module):
    check(module)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_objects_that_a_release_pickled_still_load(release):
    sample = Path(__file__).parents[1] / f"features/samples/objects-{release}.pickle"
    statistics, (result,) = pickle.loads(sample.read_bytes())
    assert statistics.count == 2 and statistics.normalize(statistics.mean).tolist() == [0] * 4
    assert (result.index, result.episode_return, result.error) == (0, 11, None)
