"""Start a transport and build the envs in it. If anything fails, nothing is left behind."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

from shmvec._data import pickling
from shmvec._data.failures import Failure, combine
from shmvec._data.messages import Build
from shmvec._errors import from_signal_handler
from shmvec._group.building import Description, FactoryNotPortableError
from shmvec._pool.history import History
from shmvec._pool.inbox import Inbox
from shmvec._pool.ledger import Ledger
from shmvec._pool.options import PoolOptions, check_num_envs
from shmvec._transport.base import Transport, split_evenly
from shmvec._transport.local import LocalTransport
from shmvec._transport.machine import usable_cores
from shmvec._transport.ray_options import RayBackend
from shmvec._transport.throttle import Throttle

CLOSE_GRACE_SECONDS: Final = 2.5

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
    try:
        return _start(factories, options)
    except FactoryNotPortableError as error:
        if options.backend != "shm" or options.context is not None:
            raise
        warnings.warn(
            f"shmvec is forking its workers from this process, because {error}. Forking is unsafe "
            "once threads run; pass context='fork' to choose it without this warning.",
            RuntimeWarning,
            stacklevel=4,
        )
    return _start(factories, dataclasses.replace(options, context="fork"))


def _start(factories: Sequence[Factory], options: PoolOptions) -> Started:
    transport = _new_transport(factories, options)
    try:
        pickled = [None] * len(factories) if transport.inherits_factories else _pickle(factories)
        transport.start()
        if options.max_concurrency and options.max_concurrency < len(transport.groups):
            transport = Throttle(transport, options.max_concurrency)
        ledger, history = Ledger(transport.groups), History(pickled)
        inbox = Inbox(transport, ledger, history)
        ledger.question = ledger.new_id()
        for worker, group in enumerate(transport.groups):
            ledger.asked[worker] = Build(ledger.question, pickled[group.start : group.stop])
            transport.send(worker, ledger.asked[worker])
        return Started(transport, ledger, history, inbox, _await_descriptions(ledger, inbox))
    except BaseException:
        transport.close(CLOSE_GRACE_SECONDS)
        raise


def _new_transport(factories: Sequence[Factory], options: PoolOptions) -> Transport:
    if options.num_workers == 0:
        return LocalTransport(factories)
    if options.backend != "shm":
        from shmvec._transport.ray.caller import RayTransport

        settings = options.backend if isinstance(options.backend, RayBackend) else RayBackend()
        return RayTransport(len(factories), options.num_workers, settings, options.step_timeout)
    from shmvec._transport.shm.caller import ShmTransport  # cannot be imported on Windows

    wanted = options.num_workers or min(usable_cores(), options.max_concurrency or len(factories))
    groups = split_evenly(len(factories), min(wanted, len(factories)))
    return ShmTransport(groups, options.context or "forkserver", factories)


def _pickle(factories: Sequence[Factory]) -> Sequence[bytes | None]:
    by_identity: dict[int, bytes] = {}
    for env_id, factory in enumerate(factories):
        if id(factory) not in by_identity:
            try:
                by_identity[id(factory)] = pickling.dumps_by_value(factory)
            except Exception as error:
                if from_signal_handler(error):
                    raise
                message = f"the factory of env {env_id} cannot be pickled: {error}"
                raise FactoryNotPortableError(message) from error
    return [by_identity[id(factory)] for factory in factories]


def _await_descriptions(ledger: Ledger, inbox: Inbox) -> list[Description]:
    answers: dict[int, Any] = ledger.answers
    while ledger.asked:
        inbox.absorb(inbox.poll(None, 1, False))
        if failures := [own[-1] for own in answers.values() if isinstance(own[-1], Failure)]:
            raise combine(failures)
        if ledger.deaths:
            raise ledger.deaths[0]
    pickled = [data for _, own in sorted(answers.items()) for data in own]
    ledger.question, ledger.answers = 0, {}
    distinct = {data: pickling.loads(data) for data in set(pickled)}
    return [distinct[data] for data in pickled]
