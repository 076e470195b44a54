"""Closing loses nothing: work in `close` is waited for, and only a lack of progress ends it."""

import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import shmvec
from tests.support.closing import Closes, Closing, close, polls, writes
from tests.support.envs import Counter, counters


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

    @pytest.mark.slow
    def test_an_env_whose_step_was_cut_short_closes_in_peace(self, tmp_path):
        class Slow(Closes):
            def step(self, action):
                time.sleep(999)

        envs = shmvec.AsyncVectorEnv([lambda: Slow(writes, tmp_path)])
        envs.reset()
        envs.send([0])
        with pytest.warns(RuntimeWarning, match="env 0"):
            envs.close()
        assert (tmp_path / "closed-0").exists()

    @pytest.mark.slow
    @pytest.mark.timeout(40)
    @pytest.mark.filterwarnings("error::RuntimeWarning")
    def test_a_job_for_a_pool_of_processes_finishes(self, tmp_path):
        class Encodes(Counter):
            def close(self):
                self.executor = ProcessPoolExecutor(1)
                self.executor.submit(time.sleep, 1)
                self.executor.submit(Path.touch, tmp_path / f"video-{self.name}")

        shmvec.AsyncVectorEnv(counters(4, Encodes), context="forkserver").close()
        assert len(list(tmp_path.glob("video-*"))) == 4

    @pytest.mark.slow
    def test_a_long_wait_is_told_of(self, impatient, tmp_path, caplog):
        close(writes, tmp_path, {})
        assert caplog.text.count("close has waited 3 s") == 1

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
