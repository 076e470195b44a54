"""The conformance suite on the two local back ends. frameworks/test_ray.py has the third."""

import pytest

import shmvec
from tests.support.conformance import Conformance, ConformanceWithWorkers
from tests.support.envs import KILL


class TestInProcess(Conformance):
    @pytest.fixture
    def options(self):
        return {"num_workers": 0}


class TestSharedMemory(ConformanceWithWorkers):
    @pytest.fixture
    def options(self):
        return {"num_workers": 2}


class TestThreadsInProcess(Conformance):
    @pytest.fixture
    def options(self):
        return {"num_workers": 0, "threaded": True}


class TestThreads(ConformanceWithWorkers):
    @pytest.fixture
    def options(self):
        return {"num_workers": 2, "threaded": True}


@pytest.mark.slow
class TestCleanStart(ConformanceWithWorkers):
    @pytest.fixture
    def options(self, another_thread):
        return {"num_workers": 2}


@pytest.mark.slow
class TestOneLoop(ConformanceWithWorkers):
    """The suite's hang blocks the loop, and so the neighbours too. test_threads.py has that."""

    def test_a_death_or_hang_is_named(self, options):
        super().test_a_death_or_hang_is_named(options, KILL, shmvec.WorkerDiedError, (2, 3))

    def test_a_lost_worker_is_replaced(self, options):
        super().test_a_lost_worker_is_replaced(options, KILL)

    @pytest.fixture
    def options(self):
        return {"num_workers": 2, "threaded": "loop"}
