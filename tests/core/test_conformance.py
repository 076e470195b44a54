"""The conformance suite on the two local back ends. frameworks/test_ray.py has the third."""

import pytest

from tests.conformance import Conformance, ConformanceWithWorkers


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
    @pytest.fixture
    def options(self):
        return {"num_workers": 2, "threaded": "loop"}
