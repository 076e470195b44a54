"""Who may send while `ready` waits. `Senders` is the part that uvloop runs too."""

import asyncio
import signal
import socket
import subprocess
import threading

import pytest
from gymnasium import error

import shmvec
from shmvec._vector import senders
from tests.support.envs import Counter


def timer(loop, send):
    loop.call_later(0.02, send)


def thread(loop, send):
    threading.Timer(0.02, loop.call_soon_threadsafe, [send]).start()


def executor(loop, send):
    loop.run_in_executor(None, threading.Event().wait, 0.02).add_done_callback(lambda _: send())


def reader(loop, send):
    near, far = socket.socketpair()

    def read():
        loop.remove_reader(near), near.close(), far.close(), child.wait()
        send()

    loop.add_reader(near, read)
    child = subprocess.Popen(["sh", "-c", "sleep 0.02; echo"], stdout=far)


def handler(loop, send):
    loop.add_signal_handler(signal.SIGUSR1, lambda: (child.wait(), send()))
    child = subprocess.Popen(["sh", "-c", "sleep 0.02; kill -USR1 $PPID"])


class Senders:
    @pytest.mark.parametrize("sender", [timer, thread, executor, reader, handler])
    def test_ready_waits_for_a_sender_that_is_no_task(self, sender):
        async def main(envs):
            envs.reset()
            envs.send([1], [0])
            sender(asyncio.get_running_loop(), lambda: envs.send([2], [1]))
            await envs.ready(2)
            assert sorted(envs.recv(2, timeout=0).rewards) == [1, 2]

        with shmvec.AsyncVectorEnv([Counter] * 2, num_workers=0, threaded=True) as envs:
            asyncio.run(main(envs))


class TestSenders(Senders):
    pass


def test_ready_raises_once_the_last_who_could_send_is_gone():
    async def main(envs):
        loop, ran = asyncio.get_running_loop(), []
        loop.call_later(1000, int).cancel()
        for sender in (timer, thread, reader):
            sender(loop, lambda: ran.append(None))
            with pytest.raises(error.NoAsyncCallError, match="no other task, callback or thread"):
                await envs.ready()
            assert ran.pop() is None

    with shmvec.AsyncVectorEnv([Counter] * 2, num_workers=1) as envs:
        envs.reset()
        asyncio.run(main(envs))


def test_ready_warns_once_where_it_cannot_tell(monkeypatch, caplog):
    monkeypatch.setattr(senders, "_WARN_AFTER_SECONDS", 0.0)

    async def main(envs):
        asyncio.get_running_loop().call_later(0.15, envs.send, [1], [1])
        await envs.ready()

    with shmvec.AsyncVectorEnv([Counter] * 2, num_workers=1) as envs:
        envs.reset()
        asyncio.run(main(envs))
    assert caplog.text.count("only 0 envs are in flight") == 1


def test_ready_outwaits_a_thread_that_is_in_its_send():
    inside, leave = threading.Event(), threading.Event()

    def slow_actions():
        inside.set()
        leave.wait(20)
        yield from (1, 2)

    async def main(envs):
        sending = asyncio.get_running_loop().run_in_executor(None, envs.send, slow_actions())
        inside.wait(20)
        asyncio.get_running_loop().call_later(0.02, leave.set)
        await envs.ready(2)
        await sending

    with shmvec.AsyncVectorEnv([Counter] * 2, num_workers=1) as envs:
        envs.reset()
        asyncio.run(main(envs))
        assert sorted(envs.recv(2, timeout=0).rewards) == [1, 2]
