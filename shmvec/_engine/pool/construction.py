"""Have a started transport's workers build their envs, and wait until they have."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

from shmvec._base.envs.generators import Entropy
from shmvec._base.envs.self_contained import Doubt
from shmvec._base.objects import pickling
from shmvec._engine.inherit.fallback import StuckForkError
from shmvec._engine.pool.history import History
from shmvec._engine.pool.inbox import Inbox
from shmvec._engine.pool.ledger import Ledger
from shmvec._engine.transport.base import Transport
from shmvec._engine.wire.failures import Failure, combine
from shmvec._engine.wire.messages import NOT_FORKED, Build, Result
from shmvec._engine.worker.building import Description


class Started(NamedTuple):
    transport: Transport
    ledger: Ledger
    history: History
    inbox: Inbox
    descriptions: list[Description]
    doubt: Doubt | None  # about sharing a process


class NotForkedError(Exception):
    """Importing the envs' modules started threads in the template."""


class Construction(NamedTuple):
    factories: Sequence[bytes | None]
    entropy: Entropy | None
    patience: float | None  # seconds that it may go without progress

    def run(self, transport: Transport, judges: bool) -> Started:
        """If it `judges`, the first doubt ends it, and there are then no descriptions."""
        ledger = Ledger(transport.core, transport.groups)
        history = History(self.factories, self.entropy)
        inbox = Inbox(transport, ledger, history)
        build = Build(ledger.new_id(), (), self.entropy, judges)
        shares = [self.factories[group.start : group.stop] for group in transport.groups]
        ledger.ask({worker: build._replace(factories=own) for worker, own in enumerate(shares)})
        for worker, request in ledger.asked.items():
            transport.send(worker, request)
        results = self._wait(transport, ledger, inbox, judges)
        doubt = next((each for each in results if isinstance(each, Doubt)), None)
        pickled = [] if judges and doubt else [x for x in results if isinstance(x, bytes)]
        distinct = {data: pickling.loads(data) for data in set(pickled)}
        return Started(transport, ledger, history, inbox, [distinct[x] for x in pickled], doubt)

    def _wait(
        self, transport: Transport, ledger: Ledger, inbox: Inbox, judges: bool
    ) -> list[Result]:
        answers: dict[int, list[Result]] = {}
        seen, idle, looked_at = None, 0.0, monotonic()
        while ledger.asked:
            inbox.absorb(transport.poll(ledger.table, self.patience and 0.25, 1, False), 0)
            new = {x: own for x, own in ledger.answers.items() if isinstance(own, list)}
            ledger.answers.clear()
            answers |= new
            endings = [own[-1] for own in new.values()]
            if judges and any(isinstance(each, Doubt) for each in endings):
                break
            if failures := [x for own in new.values() for x in own if isinstance(x, Failure)]:
                raise combine(failures)
            if ledger.deaths:
                raise NotForkedError if NOT_FORKED in str(ledger.deaths[0]) else ledger.deaths[0]
            if self.patience:
                gap, looked_at = monotonic() - looked_at, monotonic()
                if (now := [transport.activity(worker) for worker in ledger.asked]) != seen:
                    seen, idle = now, 0.0
                else:  # many that build at once are all slow
                    idle += gap * min(transport.paces(ledger.asked).values(), default=1.0)
                if idle > self.patience:
                    raise StuckForkError
        ledger.take_answers()
        return [each for _, own in sorted(answers.items()) for each in own]
