"""The compiled core refuses an array or an id that would take it outside its memory."""

import dataclasses
import gc
import importlib
import os
import random
import sys
import types
import weakref

import numpy as np
import posix_ipc
import pytest

import shmvec
from shmvec._engine import core as cores
from shmvec._engine.core import words
from shmvec._engine.core.arrays import InfoFormat
from shmvec._engine.core.handover import line_words
from shmvec._engine.core.stepper import Plan

core = cores.load(True)
pytestmark = pytest.mark.skipif(not core.compiled, reason="the core is not compiled")

N = 4
REFUSALS = (TypeError, ValueError, IndexError, OverflowError)


def read_only(array):
    array.flags.writeable = False
    return array


# Each makes a good array one that the core must not write to.
UNFIT = {
    "short": lambda x: x[:-1].copy(),
    "empty": lambda x: x[:0].copy(),
    "read-only": lambda x: read_only(x.copy()),
    "objects": lambda x: x.astype(object),
    "no axis": lambda x: np.zeros((), x.dtype),
    "a list": np.ndarray.tolist,
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
}
# These too, where the core has one dtype in mind.
UNFIT_FOR_TYPED = UNFIT | {
    "another dtype": lambda x: x.astype(np.int16),
    "reversed": lambda x: x[::-1],
    "one more axis": lambda x: x[..., None],
    "None": lambda _: None,
}
BAD_IDS = [
    *[np.array([each]) for each in (-1, N, 1 << 40)],
    *[np.zeros(1, dtype) for dtype in (np.int32, np.float64, ">i8", object)],
    np.zeros((1, 1), np.int64),
    np.frombuffer(bytes(9), np.int64, offset=1),
    [0],
]


def zeros(*shape, dtype=np.int64):
    return np.zeros(shape, dtype)


class Env:
    def step(self, action):
        return np.ones(3), 1.0, True, False, {"x": 1.0}

    def reset(self):
        return np.ones(3), {}


class Seat:
    driver, reset_due = Env(), False


class Writer:
    def fail(self, seat, error):
        raise error


def formats(column):
    return [InfoFormat(1, (("x", float, column),))]


def plan(**changes):
    flags = ("terminated", "truncated", "first", "has_final")
    good = Plan(
        members=(Seat(), Seat()),
        first_id=N - 2,
        first_row=N - 2,
        mark=zeros(1),
        meters=zeros(N, words.RESETS + 3, dtype=float),
        rewards=zeros(N, dtype=float),
        **{name: zeros(N, dtype=bool) for name in flags},
        actions={0: (zeros(N, 2),)},
        action_outline=None,
        streams=None,
        writer=Writer(),
        reward_types=zeros(N, dtype=np.uint8),
        reward_kinds=(float,),
        schemas=zeros(2 * N),
        formats=formats(zeros(2 * N, dtype=float)),
        observations=((zeros(N, 3, dtype=float),),),
        frames=(zeros(N, 3, dtype=float),),
        claims=zeros(N),
        free_rows=-1,
        kept=(zeros(2 * N, 3, dtype=float),),
        arrivals=zeros(N),
        doubted=set(),
        outline=None,
        finals=zeros(N, 3, dtype=float),
        checked=True,
        next_step=False,
        same_step=True,
    )
    return dataclasses.replace(good, **changes)


def table(**changes):
    good = {"starts": np.array([0, 2, N]), "commands": zeros(N), "numbers": zeros(N)}
    return core.Table(*(good | {"states": zeros(N, dtype=np.uint8)} | changes).values())


def streams(live=None, stored=None):
    live = zeros(8, dtype=np.uint8) if live is None else live
    stored = zeros(2, 8, dtype=np.uint8) if stored is None else stored
    return core.Streams((live, live), (stored, stored), random.Random(), [None, None])


def ends(**changes):
    return {"tally": zeros(words.TALLY_WORDS), "line": zeros(line_words(1))} | changes


def hub(tally, line, worker_of=None):
    return core.Hub(tally, (line,), zeros(N) if worker_of is None else worker_of, -1, int)


@pytest.fixture
def port():
    semaphore = posix_ipc.Semaphore(f"/shmvec-test-{os.getpid()}", posix_ipc.O_CREX)
    yield lambda tally, line, at=0: core.Port(tally, (line,), at, semaphore.name, -1, int, int)
    semaphore.unlink()
    semaphore.close()


def refuses(function, *args, **kwargs):
    with pytest.raises(REFUSALS):
        function(*args, **kwargs)


def test_the_good_arguments_are_taken(port):
    good = plan(streams=streams())
    assert core.Stepper(good).step(words.WHOLE_GROUP) is False
    assert good.has_final.tolist() == [False, False, True, True]
    port(**ends()).finish(1)
    assert hub(**ends()).take(table(starts=np.array([0, N]))) == []


@pytest.mark.parametrize("way", UNFIT_FOR_TYPED)
def test_a_constructor_refuses_an_unfit_array(way, port):
    spoil = UNFIT_FOR_TYPED[way]
    for name in ("mark", "meters", "rewards", "reward_types", "schemas", "claims", "arrivals"):
        if (name, way) not in [("mark", "strided"), ("mark", "reversed")]:  # it has one item
            refuses(core.Stepper, plan(**{name: spoil(getattr(plan(), name))}))
    for name in ("terminated", "truncated", "first", "has_final"):
        refuses(core.Stepper, plan(**{name: spoil(zeros(N, dtype=bool))}))
    for name in ("commands", "numbers"):
        refuses(table, **{name: spoil(zeros(N))})
    refuses(table, states=spoil(zeros(N, dtype=np.uint8)))
    for name, good in ends().items():
        refuses(hub, **ends(**{name: spoil(good)}))
        refuses(port, **ends(**{name: spoil(good)}))
    if way != "None":
        refuses(streams, stored=spoil(zeros(2, 8, dtype=np.uint8)))
    if way not in ("None", "short", "empty"):
        refuses(streams, live=spoil(zeros(8, dtype=np.uint8)))


@pytest.mark.parametrize("way", UNFIT)
def test_unfit_rows_are_refused(way):
    rows, everyone = UNFIT[way](zeros(N, 3, dtype=float)), np.arange(N)
    refuses(core.Stepper, plan(observations=(None, (rows,))))
    refuses(core.Stepper, plan(finals=rows))
    refuses(core.Stepper, plan(frames=(rows,)))
    refuses(core.Stepper, plan(kept=(rows,)))
    refuses(core.scatter, rows, np.ones((N, 3)), everyone)
    refuses(core.put_info, [InfoFormat(1, (("x", np.ndarray, rows),))], N - 1, {"x": np.ones(3)})
    if way != "read-only":
        refuses(core.gather, (rows,), everyone)
        refuses(core.Stepper(plan(actions={0: (rows,)})).step, words.WHOLE_GROUP)


@pytest.mark.parametrize("ids", BAD_IDS, ids=repr)
def test_bad_ids_are_refused(ids):
    refuses(core.gather, (zeros(N),), ids)
    refuses(core.scatter, zeros(N), zeros(1), ids)
    refuses(core.line_up, zeros(N), ids)
    refuses(table().enter, words.ID_STEP, ids)
    refuses(table().fail, ids)
    refuses(table().remove, ids)
    refuses(hub(**ends()).post_steps, words.ID_STEP, ids)
    refuses(hub, **ends(), worker_of=ids)
    refuses(table, starts=ids, states=zeros(N - 1, dtype=np.uint8))
    assert not table().are_idle(ids)


@pytest.mark.parametrize("number", [-1, N, words.WHOLE_GROUP - 1, -1 << 40, 1 << 70])
def test_a_number_out_of_range_is_refused(number, port):
    refuses(core.put_info, formats(zeros(N, dtype=float)), number, {"x": 1.0})
    refuses(core.Stepper, plan(first_row=number))
    refuses(core.Stepper(plan()).step, number, (0,))
    refuses(core.Stepper(plan()).reset, number, {}, True)
    refuses(streams().hand_to, number)
    refuses(table().accept, number, 0)
    refuses(hub(**ends()).post, number, 1)
    refuses(hub(**ends()).connect, number, None)
    refuses(port, **ends(), at=number)


@pytest.mark.parametrize(
    "call",
    [
        lambda: core.put_info([None], 0, {"x": 1.0}),
        lambda: core.put_info([(1, None)], 0, {"x": 1.0}),
        lambda: core.put_info([(1, (("x", float),))], 0, {"x": 1.0}),
        lambda: core.Stepper(plan(streams=table())),
        lambda: core.Stepper(plan(first_id=-1)),
        lambda: core.Stepper(plan(kept=(zeros(N, 3, dtype=float),))),
        lambda: core.Stepper(plan(claims=zeros(N) + N)).step(
            words.QUEUE << words.SLOT_SHIFT | N - 1
        ),
        lambda: core.Stepper(plan(meters=zeros(N, 2, dtype=float))),
        lambda: core.Stepper(plan(observations=([zeros(N, 3)],))),
        lambda: core.Stepper(plan(observations=((),))).step(N - 1),
        lambda: core.Stepper(plan(actions={0: None})).step(N - 1),
        lambda: core.Stepper(plan(action_outline=(None, None))).step(N - 1),
        lambda: core.Stepper(plan()).step(1 << words.SLOT_SHIFT | N - 1),
        lambda: streams(live=zeros(9, dtype=np.uint8)),
        lambda: core.Streams((), (), random.Random(), []),
        lambda: table().accept(0, N),
        lambda: table().enter(-1, None),
        lambda: table().oldest(-1),
        lambda: hub(**ends()).post_steps(-1, None),
        lambda: hub(**ends()).take(table()),
        lambda: hub(**ends()).take(None),
    ],
)
def test_parts_that_do_not_match_are_refused(call):
    refuses(call)


def test_a_plan_is_read_by_name():
    fields = dict(reversed(vars(plan()).items()))
    core.Stepper(types.SimpleNamespace(**fields)).step(words.WHOLE_GROUP)
    assert fields["rewards"].tolist() == [0, 0, 1, 1]
    for name in fields:
        with pytest.raises(AttributeError, match=name):
            core.Stepper(types.SimpleNamespace(**{x: fields[x] for x in fields if x != name}))


def test_a_stepper_in_a_cycle_is_freed():
    writer = Writer()
    writer.stepper, alive = core.Stepper(plan(writer=writer)), weakref.ref(writer)
    del writer
    gc.collect()
    assert alive() is None


def test_the_counts_of_immortal_objects_do_not_drift():
    """They would in a binary that counts by the rules of another Python."""

    def counts_after(turns):
        for _ in range(turns):
            stepper.step(words.WHOLE_GROUP)
            core.scatter(rows, *core.gather((rows,), None), None)
            requests.remove(None)
        return np.array([sys.getrefcount(each) for each in (None, True, False, rows.dtype)])

    stepper, requests, rows = core.Stepper(plan()), table(), zeros(N)
    assert (abs(counts_after(10) - counts_after(1000)) < 50).all()


def test_a_binary_with_other_numbers_is_refused(monkeypatch):
    monkeypatch.setattr(words, "HOLD_RESET", words.HOLD_RESET << 1)
    with pytest.raises(shmvec.ShmvecError, match="Delete it") as caught:
        cores.load.__wrapped__(True)
    assert importlib.import_module("shmvec._engine.core.compiled").__file__ in str(caught.value)
