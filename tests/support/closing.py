"""What `close` promises on every back end. The patience of 60 s is cut short here."""

import subprocess
import threading
import time
from pathlib import Path

import pytest

import shmvec
from shmvec._engine.wire import messages
from tests.support import leaks
from tests.support.envs import Counter

PATIENCE, LONGER = 1.5, 5.0


def computes():
    end = time.monotonic() + LONGER
    while time.monotonic() < end:
        pass


def writes():
    for _ in range(int(LONGER * 4)):
        Path("/dev/null").write_text("a frame")
        time.sleep(0.25)


def awaits_an_encoder():
    subprocess.run(["sh", "-c", f"timeout {LONGER} sh -c 'while :; do :; done'"], check=False)


def polls():
    while True:
        Path(__file__).read_bytes()
        time.sleep(0.1)


class Closes(Counter):
    def __init__(self, work, folder):
        super().__init__(closed_folder=folder)
        self.work = work

    def close(self):
        self.work()
        super().close()


def close(work, folder, options, timeout=None):
    shmvec.AsyncVectorEnv([lambda: Closes(work, folder)], **options).close(timeout)


def job(command, folder):
    return lambda: subprocess.Popen(["sh", "-c", command], cwd=folder)


def upload(seconds, folder):
    return lambda: threading.Timer(seconds, (folder / "video").touch).start()


class Closing:
    @pytest.fixture
    def impatient(self, monkeypatch):
        monkeypatch.setattr(messages, "PATIENCE_SECONDS", PATIENCE)

    @pytest.mark.slow
    @pytest.mark.parametrize("work", [computes, writes, awaits_an_encoder])
    def test_work_in_close_is_waited_for(self, work, options, impatient, tmp_path):
        close(work, tmp_path, options)
        assert (tmp_path / "closed-0").exists()

    @pytest.mark.slow
    def test_a_close_without_progress_is_ended(self, options, impatient, tmp_path):
        with pytest.warns(RuntimeWarning, match="env 0 did not finish closing"):
            close(polls, tmp_path, options)

    @pytest.mark.slow
    def test_a_timeout_ends_even_work(self, options, tmp_path):
        with pytest.warns(RuntimeWarning, match="env 0 did not finish closing"):
            close(computes, tmp_path, options, timeout=0.1)

    @pytest.mark.parametrize("command", ["sleep 0.3; touch video", "(sleep 0.3; touch video) &"])
    def test_a_job_that_close_starts_finishes(self, command, options, tmp_path):
        close(job(command, tmp_path), tmp_path, options)
        assert (tmp_path / "video").exists()

    @pytest.mark.slow
    def test_a_thread_that_close_starts_finishes(self, options, tmp_path):
        close(upload(LONGER, tmp_path), tmp_path, options)
        assert (tmp_path / "video").exists()

    @pytest.mark.parametrize("timeout", [0.3, pytest.param(None, marks=pytest.mark.slow)])
    def test_a_job_without_progress_is_ended(self, timeout, options, impatient, tmp_path):
        with pytest.warns(RuntimeWarning, match="env 0 did not finish closing"):
            close(job("echo $$ > pid; exec sleep 999", tmp_path), tmp_path, options, timeout)
        assert not leaks.wait_until_gone([int((tmp_path / "pid").read_text())], 10)

    @pytest.mark.timeout(40)
    @pytest.mark.filterwarnings("error::RuntimeWarning")
    def test_what_was_left_running_before_is_no_job(self, options, tmp_path):
        simulator = job("while :; do sleep 0.01; done", tmp_path)
        with shmvec.AsyncVectorEnv([Counter], **options) as envs:
            left = envs.call("run", lambda _: simulator().pid)
        assert not leaks.wait_until_gone(left, 10)
