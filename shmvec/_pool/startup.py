"""Start a transport and build the envs in it. If anything fails, nothing is left behind."""

from __future__ import annotations

import dataclasses
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shmvec import _core
from shmvec._data import pickling
from shmvec._data.failures import Failure, combine
from shmvec._data.messages import Build, Grace, NeedsOwnProcess
from shmvec._errors import from_signal_handler, lost_envs
from shmvec._group.building import Description, FactoryNotPortableError
from shmvec._group.generators import callers_entropy
from shmvec._group.sharing import global_simulator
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
        return _start_grouped(factories, options, options.context)
    from shmvec._transport.shm import forking  # cannot be imported on Windows

    reason = forking.reason_to_start_clean()
    if reason is None:
        _log.info("Forking the workers from this process, which is safe now.")
        return _start_grouped(factories, options, "fork")
    _log.info("Starting the workers in a clean interpreter, because %s.", reason)
    try:
        return _start_grouped(factories, options, "forkserver")
    except FactoryNotPortableError as error:
        _warn_of_fork(str(error))
        return _start_grouped(factories, options, "fork")
    except Exception as error:
        if not lost_envs(error) or from_signal_handler(error):
            raise
        failure = error
    try:
        started = _start_grouped(factories, options, "fork")
    except Exception as error:
        raise (error if from_signal_handler(error) else failure) from failure.__cause__
    try:
        _warn_of_fork(f"a factory failed in a clean worker and works in a fork ({failure!r})")
    except BaseException:
        started.transport.close(Grace.of(None))
        raise
    return started


def _warn_of_fork(reason: str) -> None:
    warnings.warn(
        f"shmvec is forking its workers from this process, because {reason}. Forking is unsafe "
        "once threads run; pass context='fork' to choose it without this warning.",
        RuntimeWarning,
        stacklevel=5,
    )


class _NeedsOwnProcessError(Exception):
    pass


def _start_grouped(
    factories: Sequence[Factory], options: PoolOptions, context: str | None
) -> Started:
    """Start with the default groups, and again with an env in each if the envs need that."""
    may_regroup = options.num_workers is None and options.backend == "shm" and not options.threaded
    try:
        if may_regroup and (need := global_simulator()):
            raise _NeedsOwnProcessError(need.reason)
        return _start(factories, options, context, may_regroup)
    except _NeedsOwnProcessError as error:
        _log.info("Giving each env a process of its own, because %s.", str(error))
    return _start(
        factories, dataclasses.replace(options, num_workers=len(factories)), context, False
    )


def _start(
    factories: Sequence[Factory], options: PoolOptions, context: str | None, may_regroup: bool
) -> Started:
    transport = _new_transport(factories, options, context)
    try:
        inherits = transport.inherits_factories
        pickled = [None] * len(factories) if inherits else _pickle(factories, transport.known)
        transport.start()
        if options.max_concurrency and options.max_concurrency < len(transport.groups):
            transport = Throttle(transport, options.max_concurrency)
        entropy = None if transport.in_process else callers_entropy()
        ledger, history = Ledger(transport.core, transport.groups), History(pickled, entropy)
        inbox = Inbox(transport, ledger, history)
        build = Build(ledger.new_id(), (), entropy, may_regroup)
        shares = [pickled[group.start : group.stop] for group in transport.groups]
        ledger.ask({worker: build._replace(factories=own) for worker, own in enumerate(shares)})
        for worker, request in ledger.asked.items():
            transport.send(worker, request)
        descriptions = _await_descriptions(transport, ledger, inbox, may_regroup)
        return Started(transport, ledger, history, inbox, descriptions)
    except BaseException:
        transport.close(Grace.of(None))
        raise


def _new_transport(
    factories: Sequence[Factory], options: PoolOptions, context: str | None
) -> Transport:
    core = _core.choose()
    if options.num_workers == 0:
        if options.threaded:
            return LocalThreadsTransport(core, factories, options.max_concurrency)
        return LocalTransport(core, factories)
    threads = Threads(options.max_concurrency) if options.threaded else None
    if options.backend != "shm":
        from shmvec._transport.ray.caller import RayTransport

        settings = options.backend if isinstance(options.backend, RayBackend) else RayBackend()
        return RayTransport(
            core, len(factories), options.num_workers, settings, options.step_timeout, threads
        )
    from shmvec._transport.shm.caller import ShmTransport  # cannot be imported on Windows

    assert context is not None
    wanted = options.num_workers or min(usable_cores(), options.max_concurrency or len(factories))
    groups = split_evenly(len(factories), min(wanted, len(factories)))
    return ShmTransport(core, groups, context, factories, options.context is not None, threads)


def _pickle(factories: Sequence[Factory], known: Any) -> Sequence[bytes | None]:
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
    transport: Transport, ledger: Ledger, inbox: Inbox, may_regroup: bool
) -> list[Description]:
    answers: dict[int, Any] = ledger.answers
    while ledger.asked:
        inbox.absorb(transport.poll(ledger.table, None, 1, False), 0)
        for own in answers.values() if may_regroup else ():
            if isinstance(own[-1], NeedsOwnProcess):
                raise _NeedsOwnProcessError(own[-1].reason)
        if failures := [x for own in answers.values() for x in own if isinstance(x, Failure)]:
            raise combine(failures)
        if ledger.deaths:
            raise ledger.deaths[0]
    needs = [own.pop() for own in answers.values() if isinstance(own[-1], NeedsOwnProcess)]
    for need in [need for need in needs if need.changes_results][:1]:
        warnings.warn(
            f"Several envs share each worker, but {need.reason}. That can change their results. "
            f"Pass num_workers={len(ledger.everyone)} to give each env a process of its own.",
            RuntimeWarning,
            stacklevel=7,
        )
    pickled = [data for _, own in sorted(answers.items()) for data in own]
    ledger.take_answers()
    distinct = {data: pickling.loads(data) for data in set(pickled)}
    return [distinct[data] for data in pickled]
