"""Stored logs open and resume. tests/features has more on versions 1 and 2."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

import shmvec
from tests.features.test_finite import Task
from tests.formats import logged
from tests.support.compare import assert_same

SAMPLES = Path(__file__).parent / "samples"


def test_a_log_of_version_3_opens_whole_and_is_still_known_as_its_own():
    shutil.copy(SAMPLES / "log-v3.jsonl", ".")
    shutil.copytree(SAMPLES / "log-v3.jsonl.steps", "log-v3.jsonl.steps")
    fresh = logged.run(None)
    for stored in (shmvec.read_log("log-v3.jsonl"), logged.run("log-v3.jsonl", pytest.fail)):
        assert stored == fresh and [(x.seed, x.env_id) for x in stored] == [(4, 0), (5, 0)]
        for one, other in zip(stored, fresh, strict=True):
            assert_same(one.info, other.info)
            assert_same(one.steps.__getstate__(), other.steps.__getstate__())


def test_the_steps_of_version_2_get_their_integer_keys_back():
    header, line, _ = (SAMPLES / "log-v2.jsonl").read_text().splitlines()
    fields = json.loads(line)
    for name in ("obs", "next_obs"):
        fields["steps"][name] = {"7": fields["steps"][name]}
    Path("log").write_text(f"{header}\n{json.dumps(fields)}\n")
    space = spaces.Dict({7: Task.observation_space})
    factory = lambda: TransformObservation(Task(), lambda obs: {7: obs}, space)  # noqa: E731
    with shmvec.AsyncVectorEnv([factory], num_workers=0) as envs:
        options = {"seed": 0, "log": "log", "keep_steps": True}
        old, _ = shmvec.evaluate(envs, lambda obs: [0], [2, 3], **options)
        assert envs.get_attr("started") == ([3],)
    assert_same(old.steps.obs, {7: np.array([[2.0, 3], [2, 2], [2, 1]])})
