"""Closing loses nothing: work in `close` is waited for, and only a lack of progress ends it."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import shmvec
from tests.closing import Closing, polls
from tests.envs import Counter


class TestWorkers(Closing):
    @pytest.fixture
    def options(self):
        return {}

    @pytest.mark.slow
    def test_a_job_for_an_older_executor_finishes(self, tmp_path):
        class Uploads(Counter):
            def __init__(self):
                super().__init__()
                self.executor = ThreadPoolExecutor(1)
                self.executor.submit(int).result()

            def close(self):
                self.executor.submit(lambda: time.sleep(4) or (tmp_path / "video").touch())

        shmvec.AsyncVectorEnv([Uploads]).close()
        assert (tmp_path / "video").exists()

    def test_an_older_encoder_may_come_to_its_end(self, tmp_path):
        def start(env):
            command = ["sh", "-c", "cat; sleep 0.3; touch video"]
            env.encoder = subprocess.Popen(command, stdin=subprocess.PIPE)

        with shmvec.AsyncVectorEnv([Counter]) as envs:
            envs.call("run", start)
        assert (tmp_path / "video").exists()

    @pytest.mark.slow
    def test_an_older_thread_that_is_cut_off_is_named(self):
        envs = shmvec.AsyncVectorEnv([Counter])
        envs.call("run", lambda _: threading.Thread(target=polls).start())
        with pytest.warns(RuntimeWarning, match="env 0 did not finish closing"):
            envs.close()


@pytest.mark.slow
class TestThreads(Closing):
    @pytest.fixture
    def options(self):
        return {"threaded": True}
