"""`evaluate` for agents: batches, repeats, failures and the log."""

import asyncio
import contextlib
import json
import os
import signal
import types
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shmvec
from shmvec.wrappers import FiniteEpisodes, RecordEpisodeStatistics, Statistics
from tests.features.test_finite import MODES, Task, pool, zeros
from tests.support import scripts
from tests.support.compare import assert_same
from tests.support.envs import HANG, KILL, RAISE, Counter, Scripted, misbehave

SAMPLES = Path(__file__).parents[1] / "formats/samples"


class Risky(Task):
    """A sample is a number, a fault, and whether that comes in the reset."""

    def reset(self, *, seed=None, options=None):
        number, self.fault, early = options["sample"]
        misbehave(self.fault if early else None)
        return super().reset(seed=seed, options={"sample": number})

    def step(self, action):
        misbehave(self.fault if self.left == 1 else None)
        return super().step(action)


def test_an_env_that_claims_to_be_restarted_is_not_believed():
    class Claims(Task):
        def step(self, action):
            return *super().step(action)[:3], True, {"restarted": True}

    with shmvec.AsyncVectorEnv([Claims], num_workers=0) as envs:
        (result,) = shmvec.evaluate(envs, zeros, [0], on_failure="record")
    assert (result.error, result.attempts, result.length) == (None, 1, 1)
    assert result.truncated and result.info["restarted"] is True


def test_a_log_without_steps_does_not_answer_for_kept_steps():
    with pool() as envs:
        shmvec.evaluate(envs, zeros, range(3), log="log")
        results = shmvec.evaluate(envs, zeros, range(3), log="log", keep_steps=True)
        assert [len(each.steps) for each in results] == [1, 2, 3]
        os.mkfifo("pipe")
        with pytest.raises(ValueError, match="plain file"):
            shmvec.evaluate(envs, zeros, range(3), log="pipe")


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines() if line.strip()]


@pytest.mark.filterwarnings("ignore:When the pool closed")
@settings(max_examples=15)
@given(
    faults=st.dictionaries(
        st.integers(0, 8), st.tuples(st.sampled_from([RAISE, KILL]), st.booleans()), max_size=2
    ),
    repeats=st.integers(1, 2),
    restarts=st.booleans(),
    threaded=st.booleans(),
    stops=st.lists(st.tuples(st.integers(1, 12), st.integers(0, 40)), max_size=2),
)
def test_exactly_once(faults, repeats, restarts, threaded, stops, tmp_path_factory):
    faults = {at: (what if restarts else RAISE, early) for at, (what, early) in faults.items()}
    dataset = [(at, *faults.get(at, (None, False))) for at in range(9)]
    log = tmp_path_factory.mktemp("log") / "results.jsonl"
    options = {"repeats": repeats, "on_failure": "record", "log": log, "seed": 5}

    def policy(obs):
        nonlocal turns
        turns -= 1
        if turns == 0:
            raise KeyboardInterrupt
        if turns == 3 and restarts:
            with contextlib.suppress(ProcessLookupError):  # a sample may just have killed it
                os.kill(envs.stats().pids[0], signal.SIGKILL)
        return zeros(obs)

    on_error = "restart" if restarts else "raise"
    with shmvec.AsyncVectorEnv(
        [Risky] * 4, num_workers=2, on_error=on_error, threaded=threaded
    ) as envs:
        for turns, cut in stops:  # noqa: B007
            try:
                shmvec.evaluate(envs, policy, dataset, **options)
            except KeyboardInterrupt:
                os.truncate(log, log.stat().st_size - cut)  # as a kill in mid-write leaves it
            envs.get_attr("left")
        turns = -1
        results = shmvec.evaluate(envs, policy, dataset, **options)
    keys = [(at, repeat) for at in range(9) for repeat in range(repeats)]
    assert [(each.index, each.repeat) for each in results] == keys
    for each in results:
        assert (each.error is not None) == (each.index in faults)
        assert each.error or each.episode_return == each.index * (1 + each.index % 4)
    good = sorted((line["index"], line["repeat"]) for line in lines(log)[1:] if not line["error"])
    assert good == [key for key in keys if key[0] not in faults]
    seeds = {(each.index, each.repeat): each.info["seed"] for each in results if not each.error}
    assert len(set(seeds.values())) == len(seeds)
    assert all(seed == 5 + at for (at, repeat), seed in seeds.items() if repeat == 0)


@pytest.mark.parametrize("mode", MODES)
def test_a_hang_is_recorded_and_its_neighbours_are_not_blamed(mode, caplog):
    dataset = [(3, None, False), (0, HANG, False), (2, RAISE, True), (7, None, False)]
    options = {"num_workers": 1, "step_timeout": 0.3, "autoreset_mode": mode}
    inner = shmvec.AsyncVectorEnv([Risky] * 3, **options)
    with FiniteEpisodes(inner, dataset, on_failure="record") as envs:
        envs.reset()
        while not envs.exhausted:
            envs.step([0] * 3)
        errors = [(each.error or "").partition(":")[0] for each in envs.results]
        assert errors == ["", "StepTimeoutError", "ZeroDivisionError", ""]
        assert "raise ZeroDivisionError" in envs.results[2].error
        assert [envs.results[at].episode_return for at in (0, 3)] == [12, 28]
        shmvec.evaluate(inner, zeros, dataset[2:], on_failure="record")
        assert "1 of 2 episodes failed" in caplog.text


@pytest.mark.parametrize("mode", MODES)
def test_a_policy_with_state_for_each_env(mode):
    def policy(batch):
        for env_id, first, repeat in zip(
            batch.env_ids, batch.first, batch.infos["sample_repeat"], strict=True
        ):
            memory[env_id] = 100 * repeat if first else memory[env_id] + 1
        return np.array([memory[each] for each in batch.env_ids]) + batch.infos["sample_index"]

    memory, options = {}, {"repeats": 2, "max_steps": 3, "keep_steps": True, "log": "log"}
    with shmvec.AsyncVectorEnv([Counter] * 3, autoreset_mode=mode) as envs:
        for _ in range(2):  # the second time, from the log
            for each in (
                results := shmvec.evaluate(envs, policy, 5, policy_input="batch", **options)
            ):
                start = 100 * each.repeat + each.index
                assert each.steps.actions.tolist() == [start, start + 1, start + 2]
                assert each.steps.next_obs[:, 2].tolist() == [1, 2, 3] and each.steps.truncated[-1]
                assert (each.length, each.truncated, each.episode_return) == (
                    3,
                    True,
                    3 * start + 3,
                )
            assert len(results) == 10


def test_an_envs_own_active_info_survives_or_is_refused():
    with shmvec.AsyncVectorEnv([lambda: Scripted(info={"active": 7}, done=True)]) as envs:
        assert shmvec.evaluate(envs, zeros, 1)[0].info == {"active": 7}
        finite = FiniteEpisodes(envs, [0])
        finite.reset()
        with pytest.raises(ValueError, match="'active'"):
            finite.step([0])


def test_what_json_cannot_hold():
    info = {"array": np.eye(1), "nan": np.nan, "set": {1}, 3: np.float32(0.5), "big": 2**70}
    with shmvec.AsyncVectorEnv([lambda: Scripted(reward=np.inf, info=info, done=True)]) as envs:
        for _ in range(2):
            assert shmvec.evaluate(envs, zeros, 1, log="log")[0].episode_return == np.inf
    expected = {"array": [[1.0]], "nan": "nan", "set": [1], "3": 0.5, "big": str(2**70)}
    assert [line["info"] for line in lines("log")[1:]] == [expected]


EDITS = {
    "as saved": lambda data: data,
    "CRLF, blank lines and a BOM": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
    "no last newline": lambda data: data[:-1],
    "a cut last line": lambda data: data + b'{"index": 0, "episo',
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_log_of_format_version_1_resumes(edit):
    Path("log").write_bytes(EDITS[edit]((SAMPLES / "log-v1.jsonl").read_bytes()))
    with pool(1, num_workers=0) as envs:
        results = shmvec.evaluate(envs, zeros, [5, 6, 7], seed=100, log="log")
        assert envs.get_attr("started") == ([5, 7],)
    assert [each.episode_return for each in results] == [10, 18, 28]
    assert len([line for line in Path("log").read_text().splitlines() if line.strip()]) == 5


@pytest.mark.parametrize(
    ("options", "edit", "complaint"),
    [
        ({"seed": 1}, (b"", b""), "seed=100"),
        ({"repeats": 2}, (b"", b""), "repeats=1"),
        ({}, (b'"size": 3', b'"size": 4'), "size=4"),
        ({}, (b'"version": 1', b'"version": 4'), "newer"),
        ({}, (b'"index": 1, ', b'"index": 1 '), "line 2 .* damaged"),
        ({}, (b'"index": 1', b'"index": 9'), "line 2 .*index=9"),
        ({}, (b'{"format"', b"my notes"), "line 1"),
    ],
)
def test_a_log_that_does_not_fit_is_refused_and_left_alone(options, edit, complaint):
    data = (SAMPLES / "log-v1.jsonl").read_bytes().replace(*edit) + b'{"ind'
    Path("log").write_bytes(data)
    with pool(1, num_workers=0) as envs, pytest.raises(ValueError, match=complaint):
        shmvec.evaluate(envs, zeros, [5, 6, 7], log="log", **{"seed": 100} | options)
    assert Path("log").read_bytes() == data


def test_a_second_writer_is_refused():
    with pool(1) as envs, pool(1, num_workers=0) as other:
        with pytest.raises(shmvec.ShmvecError, match="another evaluation"):
            shmvec.evaluate(
                envs, lambda _: shmvec.evaluate(other, zeros, [1], log="a"), [1], log="a"
            )
        assert len(lines("a")) == 1


@pytest.mark.slow
def test_the_agent_example_is_killed_and_resumes():
    result = scripts.python(scripts.ROOT / "examples" / "evaluate_agent.py")
    first, second = result.stdout.splitlines()
    assert (
        0 < int(first.split()[2]) < 1000
        and second.startswith("998 of 1000")
        and "[499, 500]" in second
    )


@pytest.mark.parametrize(
    "edit", [{"index": 9}, {"index": -1}, {"index": "0"}, {"index": 1}, {"length": None}], ids=str
)
def test_an_impossible_state_is_refused(edit):
    with FiniteEpisodes(pool(2, num_workers=0), [0, 4, 8]) as envs:
        envs.reset()
        envs.step([0, 0])
        state = envs.state_dict()
        state["results"][0] |= edit
        with pytest.raises(ValueError, match="state has"):
            envs.load_state_dict(state)


def test_episode_statistics_beneath_finite_episodes_in_same_step_mode():
    with FiniteEpisodes(RecordEpisodeStatistics(pool(autoreset_mode="SameStep")), [4] * 5) as envs:
        envs.reset()
        assert envs.step([0] * 3)[4]["episode"]["r"].tolist() == [4] * 3


def test_no_flipped_bit_changes_loaded_statistics():
    good, data = (
        Statistics.load(SAMPLES / "reward-v1.npz"),
        (SAMPLES / "reward-v1.npz").read_bytes(),
    )
    for at in range(0, len(data), 3):
        Path("flipped").write_bytes(data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :])
        try:
            loaded = Statistics.load("flipped")
        except ValueError:
            continue
        assert (loaded.count, loaded.mean, loaded.var) == (good.count, good.mean, good.var)


def test_a_log_with_bare_carriage_returns_is_refused_and_left_alone(tmp_path):
    log = tmp_path / "log"
    with shmvec.AsyncVectorEnv([Counter], num_workers=0) as envs:
        shmvec.evaluate(envs, zeros, 2, log=log)
        log.write_bytes(saved := log.read_bytes().replace(b"\n", b"\r"))
        with pytest.raises(ValueError, match="bare CR"):
            shmvec.evaluate(envs, zeros, 2, log=log)
    assert log.read_bytes() == saved


@pytest.mark.parametrize("group_by", [None, lambda sample: sample["n"] % 2])
def test_what_the_dataset_or_to_reset_refills_is_taken_as_it_was(group_by):
    class Reads(Task):
        def reset(self, *, seed=None, options=None):
            given = options["sample"]
            number = given["n"] if isinstance(given, dict) else given.n
            return super().reset(seed=seed, options={"sample": number})

    def refilled():
        sample = {}
        for sample["n"] in range(7):
            yield sample

    def to_reset(sample):
        config.n = sample["n"]
        return {"options": {"sample": config}}

    config, expected = types.SimpleNamespace(), [n * (1 + n % 4) for n in range(7)]
    with shmvec.AsyncVectorEnv([Reads] * 4, num_workers=0) as envs:
        for dataset, convert in ((refilled(), None), ([{"n": n} for n in range(7)], to_reset)):
            results = shmvec.evaluate(envs, zeros, dataset, to_reset=convert, group_by=group_by)
            assert [each.episode_return for each in results] == expected
        list(spent := refilled())
        with pytest.raises(shmvec.ShmvecError, match="spent"):
            shmvec.evaluate(envs, zeros, spent)


def test_an_async_policy_may_refill_its_actions():
    async def policy(obs):
        await asyncio.sleep(0)
        actions[:] = obs[:, 0]
        return actions

    actions = np.zeros(1, int)
    with pool(4, num_workers=0) as envs:
        results = shmvec.evaluate(envs, policy, [4, 8, 12, 16], keep_steps=True)
    assert [each.steps.actions.tolist() for each in results] == [[4], [8], [12], [16]]


def test_a_time_in_an_info_stays_one():
    info = {"at": np.datetime64("2020-01-02T03:04", "ns")}
    with shmvec.AsyncVectorEnv([lambda: Scripted(info=info, done=True)], num_workers=0) as envs:
        assert_same(shmvec.evaluate(envs, zeros, 1)[0].info, info)
