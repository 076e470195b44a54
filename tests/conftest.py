"""Every test ends with a check that it left no process, descriptor or segment behind."""

import ctypes
import gc
import os
import signal
import threading

import pytest
from hypothesis import HealthCheck, settings

from shmvec._features.episodes.evaluation import kept_loop
from tests.support import leaks

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

pytest.register_assert_rewrite(
    "tests.support.closing",
    "tests.support.conformance",
    "tests.support.rollouts",
    "tests.stress.driver",
)

PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that an orphan cannot hide
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it


def pytest_collection_finish():
    gc.freeze()  # keeps the collection after each test quick


@pytest.fixture(autouse=True, scope="session")
def outside_the_checkout(tmp_path_factory):
    """Also for what outlives one test, such as a Ray cluster."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("run"))
        yield


@pytest.fixture
def another_thread():
    """As a tracker or a notebook runs one, which makes a fork unsafe."""
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    yield
    done.set()
    thread.join()


@pytest.fixture(autouse=True)
def nothing_leaks(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo and the trainers write logs where they run
    if "ray_running" in request.fixturenames:  # Ray's own processes and descriptors come and go
        yield
        leaks.assert_no_actors()
        return
    before = leaks.snapshot()
    yield
    kept_loop.close_all()  # as at the exit
    leaks.assert_none_since(before)
