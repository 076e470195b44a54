"""Start a back end and build the envs in it. If anything fails, nothing is left behind."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Final

from shmvec._data import pickling, protocol
from shmvec._data.failures import Failure, combine
from shmvec._group.building import Description, FactoryNotPortableError
from shmvec._pool.dispatcher import Dispatcher
from shmvec._pool.history import History
from shmvec._pool.options import PoolOptions
from shmvec._transport.base import Backend, split_evenly
from shmvec._transport.local import InProcessBackend
from shmvec._transport.machine import usable_cores
from shmvec._transport.ray_options import RayBackend
from shmvec._transport.throttle import Throttle

CLOSE_GRACE_SECONDS: Final = 2.5

Factory = Callable[[], Any]


def start(
    factories: Sequence[Factory], options: PoolOptions
) -> tuple[Dispatcher, list[Description]]:
    """Return a dispatcher whose workers hold the envs, and each env's description."""
    if not factories:
        raise ValueError("env_fns is empty: a pool needs at least one env")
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


def _start(
    factories: Sequence[Factory], options: PoolOptions
) -> tuple[Dispatcher, list[Description]]:
    backend = _new_backend(factories, options)
    try:
        pickled = [None] * len(factories) if backend.inherits_factories else _pickle(factories)
        backend.start()
        limit = options.max_concurrency
        carrier = Throttle(backend, limit) if limit and limit < len(backend.groups) else backend
        dispatcher = Dispatcher(carrier, History(pickled))
        for worker, group in enumerate(backend.groups):
            dispatcher.ask(worker, (protocol.BUILD, pickled[group.start : group.stop]))
        return dispatcher, _await_descriptions(dispatcher)
    except BaseException:
        backend.close(CLOSE_GRACE_SECONDS)
        raise


def _new_backend(factories: Sequence[Factory], options: PoolOptions) -> Backend:
    if options.num_workers == 0:
        return InProcessBackend(factories)
    if options.backend != "shm":
        from shmvec._transport.ray.backend import ActorBackend

        settings = options.backend if isinstance(options.backend, RayBackend) else RayBackend()
        return ActorBackend(len(factories), options.num_workers, settings, options.step_timeout)
    from shmvec._transport.shm.backend import ShmBackend  # cannot be imported on Windows

    wanted = options.num_workers or min(usable_cores(), options.max_concurrency or len(factories))
    groups = split_evenly(len(factories), min(wanted, len(factories)))
    return ShmBackend(groups, options.context or "forkserver", factories)


def _pickle(factories: Sequence[Factory]) -> Sequence[bytes | None]:
    by_identity: dict[int, bytes] = {}
    for env_id, factory in enumerate(factories):
        if id(factory) not in by_identity:
            try:
                by_identity[id(factory)] = pickling.dumps_by_value(factory)
            except Exception as error:
                message = f"the factory of env {env_id} cannot be pickled: {error}"
                raise FactoryNotPortableError(message) from error
    return [by_identity[id(factory)] for factory in factories]


def _await_descriptions(dispatcher: Dispatcher) -> list[Description]:
    while dispatcher.asked:
        dispatcher.pump(None)
        ends = [answers[-1] for answers in dispatcher.answers.values()]
        if failures := [end for end in ends if isinstance(end, Failure)]:
            raise combine(failures)
        if dispatcher.death is not None:
            raise dispatcher.death
    pickled = [data for _, answers in sorted(dispatcher.answers.items()) for data in answers]
    distinct = {data: pickling.loads(data) for data in set(pickled)}
    return [distinct[data] for data in pickled]
