"""An async policy's client outlives one `evaluate`."""

import asyncio
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shmvec
from shmvec._features.episodes.evaluation import kept_loop
from tests.support import leaks, scripts
from tests.support.envs import Counter


class Client:
    """Its queue and its task belong to the loop of its first use."""

    def __init__(self):
        self.requests, self.server, self.loops = asyncio.Queue(), None, set()

    async def serve(self):
        while True:
            if not (answer := await self.requests.get()).done():
                answer.set_result([1])

    async def __call__(self, obs):
        self.loops.add(loop := asyncio.get_running_loop())
        assert len(self.loops) == 1
        self.server = self.server or asyncio.create_task(self.serve())
        self.requests.put_nowait(answer := loop.create_future())
        return await asyncio.to_thread(list, await answer)


def score(policy, **options):
    with shmvec.AsyncVectorEnv([Counter] * 3, num_workers=0) as envs:
        return [each.episode_return for each in shmvec.evaluate(envs, policy, 3, **options)]


class Keeping:
    def test_a_client_lasts_beside_the_users_own_loops(self):
        client, threads = Client(), threading.enumerate()
        assert score(client) == [5] * 3 and threading.enumerate() == threads
        asyncio.run(asyncio.sleep(0))
        asyncio.set_event_loop(own := asyncio.new_event_loop())
        try:
            assert score(client) == [5] * 3
            assert asyncio.get_event_loop() is own and own not in client.loops
        finally:
            asyncio.set_event_loop(None)
            own.close()
        assert asyncio.all_tasks(*client.loops) == {client.server}

    def test_threads_have_a_loop_each_and_hand_it_on(self):
        def twice(client):
            for _ in range(2):
                assert score(client, on_result=lambda _: together.wait(30)) == [5] * 3

        together, clients = threading.Barrier(2), [Client(), Client()]
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(twice, clients))
        before, client = leaks.descriptors(), Client()
        for _ in range(3):
            with ThreadPoolExecutor(1) as threads:
                assert threads.submit(score, client).result() == [5] * 3
        assert leaks.descriptors() == before
        kept_loop.close_all()  # as at the exit
        assert client.server.cancelled()

    @pytest.mark.parametrize("how", ["Ctrl-C", "twice", "exit", "on_result", "handler"])
    def test_after_an_interrupt_the_client_works_and_nothing_else_goes_on(self, how, caplog):
        async def policy(obs):
            if obs[0, 1] == 2 and how != "on_result":
                if how == "exit":
                    sys.exit()
                if how == "handler" and not exits:
                    exits.append(True)
                    asyncio.get_running_loop().call_soon(sys.exit)
                for _ in range({"Ctrl-C": 1, "twice": 2}.get(how, 0)):
                    signal.raise_signal(signal.SIGINT)
                await asyncio.Event().wait()
            return await client(obs)

        client, exits, on_result = Client(), [], sys.exit if how == "on_result" else None
        with shmvec.AsyncVectorEnv([Counter] * 3, num_workers=0) as envs:
            with pytest.raises((KeyboardInterrupt, SystemExit)) as caught:
                shmvec.evaluate(envs, policy, 9, on_result=on_result)
            assert caught.value.results and signal.getsignal(2) is signal.default_int_handler
            assert asyncio.all_tasks(*client.loops) == {client.server}
            assert len(shmvec.evaluate(envs, client, 9)) == 9
        assert not caplog.text


class TestKeeping(Keeping):
    pass


def test_a_fork_leaves_the_loop_alone_and_the_exit_ends_its_tasks():
    code = """
        import asyncio, os, sys
        from pathlib import Path
        import shmvec
        from tests.support.envs import Counter

        tasks, parent = [], os.getpid()

        async def connection():
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0)
                print("closed")

        async def policy(obs):
            if os.getpid() == parent and not tasks:
                tasks.append(asyncio.create_task(connection()))
            return [1]

        def hooks():
            files = [f"/proc/self/fdinfo/{x}" for x in os.listdir("/proc/self/fd")]
            return sum(Path(x).read_text().count("tfd:") for x in files if os.path.exists(x))

        def score():
            with shmvec.AsyncVectorEnv([Counter]) as envs:
                return shmvec.evaluate(envs, policy, 1)[0].episode_return

        score()
        before = hooks()
        if (child := os.fork()) == 0:
            sys.exit(score() != 5)
        print(os.waitpid(child, 0)[1], score(), hooks() == before > 0)
    """
    assert scripts.output_of(code).splitlines() == ["0 5.0 True", "closed"]
