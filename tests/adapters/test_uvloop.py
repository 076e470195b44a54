"""What depends on the event loop, on another than asyncio's own."""

import asyncio

import pytest

from tests.adapters import require

uvloop = require("uvloop")

from tests.engine.test_loop_sharing import Apart, Sharing
from tests.features.test_ready import Senders


@pytest.fixture(autouse=True, scope="module")
def on_uvloop():
    uvloop.new_event_loop().close()  # libuv keeps a pipe from its first loop on
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    yield
    asyncio.set_event_loop_policy(None)


class TestSharing(Sharing):
    def pool(self, factory, threaded=True, num_workers=0):
        """In this process, as a worker that starts clean has asyncio's own policy."""
        return super().pool(factory, threaded, 0)

    def test_the_envs_are_on_uvloop(self):
        with self.pool(Apart) as envs:
            envs.reset()
            envs.step([1, 1, 1])
            kinds = envs.call("run", lambda _: type(asyncio.get_event_loop()).__module__)
        assert set(kinds) == {"uvloop"}


class TestSenders(Senders):
    pass
