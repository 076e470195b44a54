"""`rebuild`: have recovery replace some idle envs, and keep their factories if all went well."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, cast

from shmvec._base.errors import BadValueError, blame, from_signal_handler, lost_envs, name_envs
from shmvec._base.objects import pickling
from shmvec._engine.inherit.entropy import uncounted
from shmvec._engine.pool import reports, startup
from shmvec._engine.pool.ledger import Fault, as_ids
from shmvec._engine.pool.line import Line
from shmvec._engine.pool.options import PoolOptions
from shmvec._engine.pool.parcel import Packer
from shmvec._engine.pool.requests import Splitter
from shmvec._engine.wire.messages import Maker, Run
from shmvec._engine.worker import seat
from shmvec._engine.worker.building import Description, Factory

Check: TypeAlias = Callable[[int, Description], None]  # it may refuse an env


class Rebuilding:
    def __init__(
        self, line: Line, splitter: Splitter, options: PoolOptions, packer: Packer
    ) -> None:
        self._line, self._splitter, self._options = line, splitter, options
        self._packer = packer

    def run(self, env_ids: list[int], factories: Sequence[Factory] | None, check: Check) -> None:
        """If any fails, all are built once more, by the factories that they had."""
        line, history = self._line, self._line.history
        makers = old = {env_id: history.factories[env_id] for env_id in env_ids}
        if factories is not None:
            makers = self._packed(by_id := dict(zip(env_ids, factories, strict=True)))
            self._require_a_safe_place(by_id, check)
        line.wait(lambda: line.behind_with_jobs(self._splitter.positions(env_ids)))
        line.inbox.recovery.warn_of_calls(env_ids)
        line.working = True
        line.ledger.need_reset(env_ids)
        line.ledger.note_unseen_rows(as_ids(env_ids))
        try:
            described = self._try(makers)
            for env_id, description in described.items():
                check(env_id, description)
        except Exception as error:
            if from_signal_handler(error) or line.closed_because or line.ledger.deaths:
                raise
            self._swap(old)
            line.inbox.recovery.swapped.clear()
            line.fail(error)
        history.keep(makers, described)
        line.inbox.recovery.swapped.clear()

    def _packed(self, factories: Mapping[int, Factory]) -> dict[int, Maker]:
        transport, recovery = self._line.transport, self._line.inbox.recovery
        if (known := transport.known) is None:  # the envs are in this process
            return dict(factories)
        distinct = _distinct(factories)
        pairs = zip(distinct.values(), startup.pickle_factories(distinct, known), strict=True)
        parcels = {id(each): self._packer.pack(each, pickled, known) for each, pickled in pairs}
        return {
            env_id: parcels[id(each)]._replace(is_alone=recovery.is_alone(env_id)).build
            for env_id, each in factories.items()
        }

    def _require_a_safe_place(self, factories: Mapping[int, Factory], check: Check) -> None:
        """Keep the placement rule. Only a built env can tell, so one is built elsewhere first."""
        options, is_alone = self._options, self._line.inbox.recovery.is_alone
        if options.num_workers is not None or options.threaded or options.self_contained:
            return
        if not (crowded := {x: each for x, each in factories.items() if not is_alone(x)}):
            return
        distinct = _distinct(crowded)
        try:
            with uncounted():
                found, doubt = startup.judge(list(distinct.values()), options)
        except Exception as error:
            if lost_envs(error):  # by their places in that worker
                blame(error, [list(distinct)[at] for at in lost_envs(error)], lost=())
            raise
        if doubt is not None:
            raise BadValueError(
                f"in this pool {name_envs(crowded)} would have neighbours in one process, but "
                f"{doubt.in_full()} Or build the pool with self_contained=False, which gives each "
                "env a process of its own."
            )
        for env_id, description in zip(distinct, found, strict=True):
            check(env_id, description)

    def _try(self, makers: Mapping[int, Maker]) -> dict[int, Description]:
        line, results = self._line, self._swap(makers)
        faults = [cast(Fault, each) for each in results.values() if type(each) is not bytes]
        if faults := line.inbox.recovery.accidents + faults:
            raise reports.faults(faults, lost=())
        distinct = {data: pickling.loads(cast(bytes, data)) for data in set(results.values())}
        return {env_id: distinct[data] for env_id, data in results.items()}

    def _swap(self, makers: Mapping[int, Maker]) -> dict[int, object]:
        """Return each new env's pickled description, or its fault."""
        line, ledger, env_ids = self._line, self._line.ledger, list(makers)
        positions, request = self._splitter.positions(env_ids), ledger.new_id()
        shares = {worker: [env_ids[at] for at in own] for worker, own in positions.items()}
        line.inbox.recovery.swap(shares, makers)
        line.wait(lambda: line.behind_with_jobs(shares))
        line.ask({x: Run(request, ids, seat.describe, ids, None) for x, ids in shares.items()})
        line.wait(lambda: len(shares) - len(ledger.answers))
        return {
            env_id: answer[at] if isinstance(answer, list) else answer
            for worker, answer in ledger.take_answers().items()
            for at, env_id in enumerate(shares[worker])
        }


def _distinct(factories: Mapping[int, Factory]) -> dict[int, Factory]:
    """Return each factory once, by the id of one of its envs."""
    return dict({id(each): (env_id, each) for env_id, each in factories.items()}.values())
