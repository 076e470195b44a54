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
