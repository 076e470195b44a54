"""Closing loses nothing: work in `close` is waited for, and only a lack of progress ends it."""

import pytest

from tests.closing import Closing


class TestWorkers(Closing):
    @pytest.fixture
    def options(self):
        return {}


@pytest.mark.slow
class TestThreads(Closing):
    @pytest.fixture
    def options(self):
        return {"threaded": True}
