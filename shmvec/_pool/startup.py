"""Start a transport and build the envs in it. If anything fails, nothing is left behind."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

from shmvec import _core
from shmvec._data import pickling
from shmvec._data.failures import Failure, combine
from shmvec._data.messages import NOT_FORKED, Build, Grace
from shmvec._errors import FactoryNotPortableError, from_signal_handler
from shmvec._group.building import Description
from shmvec._inherit import fallback
from shmvec._inherit.entropy import for_new_pool
from shmvec._inherit.inheritance import Start
from shmvec._pool.history import History
from shmvec._pool.inbox import Inbox
from shmvec._pool.ledger import Ledger
from shmvec._pool.options import PoolOptions, check_num_envs
from shmvec._transport.base import Threads, Transport, split_evenly
from shmvec._transport.local import LocalThreadsTransport, LocalTransport
from shmvec._transport.machine import usable_cores
from shmvec._transport.ray_options import RayBackend
from shmvec._transport.throttle import Throttle

_log = logging.getLogger("shmvec")

Factory = Callable[[], Any]


class Started(NamedTuple):
    transport: Transport
    ledger: Ledger
    history: History
    inbox: Inbox
    descriptions: list[Description]


def start(factories: Sequence[Factory], options: PoolOptions) -> Started:
    if not factories:
        raise ValueError("env_fns is empty: a pool needs at least one env")
    check_num_envs(len(factories), "len(env_fns)")
    for env_id, factory in enumerate(factories):
        if not callable(factory):
            raise TypeError(
                f"env_fns[{env_id}] must be a function that returns an env: {factory!r}"
            )
    if options.backend != "shm" or options.num_workers == 0 or options.context is not None:
        return _start_grouped(factories, options, Start(options.context or "", chosen=True))
    return fallback.start_by_default(
        lambda way: _start_grouped(factories, options, way),
        lambda started: started.transport.close(Grace.of(None)),
    )


class _NotForkedError(Exception):
    pass


def _start_grouped(factories: Sequence[Factory], options: PoolOptions, way: Start) -> Started:
    try:
        return _start(factories, options, way)
    except _NotForkedError:
        _log.info("Each worker imports the envs' modules itself, as that starts threads.")
        return _start(factories, options, way._replace(preloads=False))


def _start(factories: Sequence[Factory], options: PoolOptions, way: Start) -> Started:
    transport = _new_transport(factories, options, way)
    try:
        inherits = transport.inherits_factories
        pickled = [None] * len(factories) if inherits else _pickle(factories, transport.known)
        transport.start()
        if options.max_concurrency and options.max_concurrency < len(transport.groups):
            transport = Throttle(transport, options.max_concurrency)
        entropy = None if transport.in_process else for_new_pool()
        ledger, history = Ledger(transport.core, transport.groups), History(pickled, entropy)
        inbox = Inbox(transport, ledger, history)
        build = Build(ledger.new_id(), (), entropy)
        shares = [pickled[group.start : group.stop] for group in transport.groups]
        ledger.ask({worker: build._replace(factories=own) for worker, own in enumerate(shares)})
        for worker, request in ledger.asked.items():
            transport.send(worker, request)
        descriptions = _await_descriptions(transport, ledger, inbox, way)
        return Started(transport, ledger, history, inbox, descriptions)
    except BaseException:
        transport.close(Grace.of(None))
        raise


def _new_transport(factories: Sequence[Factory], options: PoolOptions, way: Start) -> Transport:
    core = _core.choose()
    one_loop = options.threaded == "loop"
    threads = Threads(options.max_concurrency, one_loop) if options.threaded else None
    if options.num_workers == 0:
        if threads is not None:
            return LocalThreadsTransport(core, factories, threads)
        return LocalTransport(core, factories)
    if options.backend != "shm":
        from shmvec._transport.ray.caller import RayTransport

        settings = options.backend if isinstance(options.backend, RayBackend) else RayBackend()
        return RayTransport(
            core, len(factories), options.num_workers, settings, options.step_timeout, threads
        )
    from shmvec._processes.launcher import Launcher  # these cannot be imported on Windows
    from shmvec._transport.shm.caller import ShmTransport

    wanted = options.num_workers or min(usable_cores(), options.max_concurrency or len(factories))
    groups = split_evenly(len(factories), min(wanted, len(factories)))
    return ShmTransport(core, groups, Launcher(factories, way, threads), threads is not None)


def _pickle(factories: Sequence[Factory], known: pickling.Known | None) -> Sequence[bytes | None]:
    by_identity: dict[int, bytes] = {}
    for env_id, factory in enumerate(factories):
        if id(factory) not in by_identity:
            try:
                by_identity[id(factory)] = pickling.dumps_by_value(factory, known=known)
            except Exception as error:
                if from_signal_handler(error):
                    raise
                message = f"the factory of env {env_id} cannot be pickled: {error}"
                raise FactoryNotPortableError(message) from error
    return [by_identity[id(factory)] for factory in factories]


def _await_descriptions(
    transport: Transport, ledger: Ledger, inbox: Inbox, way: Start
) -> list[Description]:
    answers: dict[int, Any] = ledger.answers
    seen, since = None, monotonic()
    while ledger.asked:
        inbox.absorb(transport.poll(ledger.table, way.patience and 0.25, 1, False), 0)
        if failures := [x for own in answers.values() for x in own if isinstance(x, Failure)]:
            raise combine(failures)
        if ledger.deaths:
            raise _NotForkedError if NOT_FORKED in str(ledger.deaths[0]) else ledger.deaths[0]
        if way.patience:
            if (now := [transport.activity(worker) for worker in ledger.asked]) != seen:
                seen, since = now, monotonic()
            elif monotonic() > since + way.patience:
                raise fallback.StuckForkError
    results = [each for _, own in sorted(answers.items()) for each in own]
    pickled = [each for each in results if isinstance(each, bytes)]
    ledger.take_answers()
    distinct = {data: pickling.loads(data) for data in set(pickled)}
    return [distinct[data] for data in pickled]
