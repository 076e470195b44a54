"""Start a transport and build the envs in it. If anything fails, nothing is left behind."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

from shmvec._base.checks import check_num_envs
from shmvec._base.envs.generators import Entropy
from shmvec._base.envs.self_contained import Doubt
from shmvec._base.errors import FactoryNotPortableError, ResourceError, from_signal_handler
from shmvec._base.machine import split_evenly, usable_cores
from shmvec._base.objects import pickling
from shmvec._engine import core as _core
from shmvec._engine.inherit import fallback
from shmvec._engine.inherit.entropy import for_new_pool
from shmvec._engine.inherit.inheritance import Start
from shmvec._engine.pool.construction import Construction, NotForkedError, Started
from shmvec._engine.pool.options import PoolOptions
from shmvec._engine.transport.base import Transport
from shmvec._engine.transport.local import LocalThreadsTransport, LocalTransport
from shmvec._engine.transport.ray_options import RayBackend
from shmvec._engine.transport.throttle import Throttle
from shmvec._engine.wire.messages import Grace
from shmvec._engine.worker.building import Description, Factory
from shmvec._engine.worker.host import Threads

_log = logging.getLogger("shmvec")


def require_factories(factories: Sequence[Factory]) -> None:
    for at, factory in enumerate(factories):
        if not callable(factory):
            raise TypeError(f"env_fns[{at}] must be a function that returns an env: {factory!r}")


def judge(
    factories: Sequence[Factory], options: PoolOptions
) -> tuple[list[Description], Doubt | None]:
    """Build some envs in a worker of their own, up to the first doubt, and close them again."""
    started = start(factories, dataclasses.replace(options, num_workers=1), judges=True)
    started.transport.close(Grace.of(None))
    return started.descriptions, started.doubt


def start(factories: Sequence[Factory], options: PoolOptions, judges: bool = False) -> Started:
    if not factories:
        raise ValueError("env_fns is empty: a pool needs at least one env")
    check_num_envs(len(factories), "len(env_fns)")
    require_factories(factories)
    entropy = None if options.num_workers == 0 else for_new_pool()
    begin = functools.partial(_start_to_judge if judges else _start, factories, options, entropy)
    attempt = functools.partial(_start_in_a_way, begin)
    if options.backend != "shm" or options.num_workers == 0 or options.context is not None:
        return attempt(Start(options.context or "", chosen=True))
    return fallback.start_by_default(attempt, lambda x: x.transport.close(Grace.of(None)))


def _start_in_a_way(begin: Callable[[Start], Started], way: Start) -> Started:
    try:
        return begin(way)
    except NotForkedError:
        _log.info("Each worker imports the envs' modules itself, as that starts threads.")
        return begin(way._replace(preloads=False))


def _start_to_judge(
    factories: Sequence[Factory], options: PoolOptions, entropy: Entropy | None, way: Start
) -> Started:
    transport = _new_transport(factories, options, way)
    try:
        construction = Construction(_makers(factories, transport), entropy, way.patience)
        transport.start()
        return construction.run(transport, judges=True)
    except BaseException:
        transport.close(Grace.of(None))
        raise


def _start(
    factories: Sequence[Factory], options: PoolOptions, entropy: Entropy | None, way: Start
) -> Started:
    """Placement rule: unless the user has chosen, envs share processes only if all are known to be
    self-contained. Only a built env can tell, so the first is built before the others are placed.
    """
    size, is_ours = len(factories), options.num_workers is None and not options.threaded
    if is_ours and options.self_contained is False:
        options, is_ours = dataclasses.replace(options, num_workers=size), False
    transport = _new_transport(factories, options, way._replace(may_regroup=is_ours))
    groups, doubt, judges = transport.groups, None, False
    try:
        construction = Construction(_makers(factories, transport), entropy, way.patience)
        if is_ours and len(groups) < size:
            transport.start_first()
            doubt = construction.run(transport, options.self_contained is None).doubt
            judges = options.self_contained is None and doubt is None
            with _explained(doubt):
                transport.regroup(split_evenly(size, size) if doubt else groups)
        else:
            transport.start()
        if options.max_concurrency and options.max_concurrency < len(transport.groups):
            transport = Throttle(transport, options.max_concurrency)
        started = construction.run(transport, judges)
        if started.doubt and not is_ours:
            _warn_of_sharing(started.doubt, size)
    except BaseException:
        transport.close(Grace.of(None))
        raise
    if judges and (doubt := started.doubt):  # a mixed pool, in which it has met its neighbours
        transport.close(Grace.of(None))
        with _explained(doubt):
            started = _start(
                factories, dataclasses.replace(options, num_workers=size), entropy, way
            )
    return started._replace(doubt=doubt)


@contextlib.contextmanager
def _explained(doubt: Doubt | None) -> Iterator[None]:
    """Say why each env gets a process, also if the machine has no room for them."""
    if doubt:
        _log.info("%s", doubt.as_advice())
    try:
        yield
    except ResourceError as error:
        if doubt:
            raise ResourceError(f"{error} {doubt.as_advice('needs')}") from None
        raise


def _warn_of_sharing(doubt: Doubt, num_envs: int) -> None:
    warnings.warn(
        f"Several envs share each worker, but {doubt.reason}. That can change their results. "
        f"Pass num_workers={num_envs} to give each env a process of its own.",
        RuntimeWarning,
        stacklevel=8,
    )


def _new_transport(factories: Sequence[Factory], options: PoolOptions, way: Start) -> Transport:
    core = _core.choose()
    one_loop = options.threaded == "loop"
    threads = Threads(options.max_concurrency, one_loop) if options.threaded else None
    if options.num_workers == 0:
        if threads is not None:
            return LocalThreadsTransport(core, factories, threads)
        return LocalTransport(core, factories)
    if options.backend != "shm":
        from shmvec._engine.transport.ray.caller import RayTransport

        settings = options.backend if isinstance(options.backend, RayBackend) else RayBackend()
        return RayTransport(
            core, len(factories), options.num_workers, settings, options.step_timeout, threads
        )
    from shmvec._engine.processes.caller import ShmTransport  # cannot be imported on Windows

    wanted = options.num_workers or min(usable_cores(), options.max_concurrency or len(factories))
    groups = split_evenly(len(factories), min(wanted, len(factories)))
    return ShmTransport(core, groups, factories, way, threads)


def _makers(factories: Sequence[Factory], transport: Transport) -> Sequence[bytes | None]:
    if transport.inherits_factories:
        return [None] * len(factories)
    return pickle_factories(dict(enumerate(factories)), transport.known)


def pickle_factories(factories: Mapping[int, Factory], known: pickling.Known | None) -> list[bytes]:
    by_identity: dict[int, bytes] = {}
    for env_id, factory in factories.items():
        if id(factory) not in by_identity:
            try:
                by_identity[id(factory)] = pickling.dumps_by_value(factory, known=known)
            except Exception as error:
                if from_signal_handler(error):
                    raise
                message = f"the factory of env {env_id} cannot be pickled: {error}"
                raise FactoryNotPortableError(message) from error
    return [by_identity[id(factory)] for factory in factories.values()]
