"""A stored log of version 3 opens and resumes. tests/features has those of versions 1 and 2."""

import shutil
from pathlib import Path

import pytest

import shmvec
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
