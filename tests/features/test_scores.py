"""An evaluation's results and its log say what happened."""

import dataclasses
import errno
import fcntl
import json
import os
import resource
from pathlib import Path

import numpy as np
import pytest
from gymnasium import error

import shmvec
from shmvec.wrappers import BatchWrapper, FiniteEpisodes
from tests.features.test_finite import MODES, Task, pool, zeros
from tests.support import scripts
from tests.support.compare import assert_same
from tests.support.envs import KILL, RAISE, Counter, Scripted, counters, misbehave

SAMPLES = Path(__file__).parents[1] / "formats/samples"


class Flaky(Task):
    """Sample 3 fails in its second step, for as long as there is a file to remove."""

    def step(self, action):
        if (self.sample, self.left) == (3, 3) and (due := sorted(Path().glob("fault-*"))):
            due[0].unlink()
            misbehave(int(due[0].suffix[1:]))
        return super().step(action)


def faults(*kinds):
    for number, kind in enumerate(kinds):
        Path(f"fault-{number}.{kind}").touch()


def attempts(results):
    return [each.attempts for each in results]


def test_attempts_count_every_try_across_resumes(caplog):
    with shmvec.AsyncVectorEnv([Flaky], on_error="restart") as envs:
        faults(RAISE, KILL)
        assert attempts(shmvec.evaluate(envs, zeros, [2, 3])) == [1, 3]
        assert "1 of 2 episodes were retried" in caplog.text
    with shmvec.AsyncVectorEnv([Flaky]) as envs:
        faults(RAISE, RAISE)
        with pytest.raises(ZeroDivisionError):
            shmvec.evaluate(envs, zeros, [2, 3], log="log")
        results = shmvec.evaluate(envs, zeros, [2, 3], log="log", on_failure="record")
        assert results[1].error and attempts(results) == [1, 2]
        for _ in range(2):
            assert attempts(shmvec.evaluate(envs, zeros, [2, 3], log="log")) == [1, 3]
    assert attempts(shmvec.read_log("log")) == [1, 3] and os.listdir() == ["log"]


def test_a_failed_episode_keeps_what_broke_it():
    def policy(obs):
        actions = np.where(obs.sum(1) == 6, RAISE, 7)  # sample 3 with 3 left, and 4 at once
        return np.where(obs[:, 0] == 4, RAISE, actions)

    with pool(1) as envs:
        options = {"on_failure": "record", "keep_steps": True, "log": "log"}
        results = shmvec.evaluate(envs, policy, [3, "no number", 4, 1], **options)
    for found in (results, shmvec.read_log("log")):
        steps = [x.failed_step and (list(x.failed_step[0]), x.failed_step[1]) for x in found]
        assert steps == [([3, 3], RAISE), None, ([4, 1], RAISE), None]
        assert found[0].steps.obs.tolist() == [[3, 4]] and found[3].steps.actions.tolist() == [7, 7]


def test_reward_arrays_give_a_return_for_each_objective():
    factory = lambda: Scripted(reward=np.array([1, -np.inf]))  # noqa: E731
    with shmvec.AsyncVectorEnv([factory] * 2) as envs:
        runs = [shmvec.evaluate(envs, zeros, 3, max_steps=2, log="log") for _ in range(2)]
        finite = FiniteEpisodes(envs, range(3), max_steps=2)
        finite.reset()
        while not finite.exhausted:
            finite.step([0, 0])
        finite.load_state_dict(json.loads(json.dumps(finite.state_dict())))
    for results in (*runs, shmvec.read_log("log"), finite.results):
        assert_same([each.episode_return for each in results], [np.array([2, -np.inf])] * 3)


def test_a_wrapper_may_add_reset_options_and_cannot_drop_the_samples():
    class Adds(BatchWrapper):
        def send_reset(self, env_ids=None, seed=None, options=None):
            super().send_reset(env_ids, seed, dict(options, level=2, sample="not this"))

    class Drops(BatchWrapper):
        def send_reset(self, env_ids=None, seed=None, options=None):
            super().send_reset(env_ids, seed, {"level": 2})

    with shmvec.AsyncVectorEnv([Counter]) as envs:
        shmvec.evaluate(Adds(envs), zeros, ["task"])
        assert envs.get_attr("options") == ({"level": 2, "sample": "task"},)
        shmvec.evaluate(Drops(envs), zeros, ["other"])
        assert envs.get_attr("options") == ({"level": 2, "sample": "other"},)


@pytest.mark.parametrize("max_steps", [None, 2])
@pytest.mark.parametrize("mode", MODES)
def test_a_later_step_never_goes_past_an_end(mode, max_steps):
    with shmvec.AsyncVectorEnv(counters(2), autoreset_mode=mode) as envs:
        shmvec.evaluate(envs, zeros, 3, max_steps=max_steps)
        if (mode, max_steps) != ("NextStep", None):
            with pytest.raises(error.ResetNeeded, match="evaluation"):
                envs.step([0, 0])
        else:
            assert envs.step([0, 0])[0][:, 2].tolist() == [0, 0]


@pytest.mark.parametrize(
    "dataset", ["tasks.jsonl", "data/tasks", Path("tasks"), {"a": [1, 2], "b": np.ones(2)}], ids=str
)
def test_a_path_or_a_dict_of_columns_is_refused(dataset):
    with pool(1, num_workers=0) as envs, pytest.raises(TypeError, match=r"path|columns"):
        shmvec.evaluate(envs, zeros, dataset)


@dataclasses.dataclass
class Sample:
    text: str
    tool: object


def samples(changed=None):
    values = [{"b": {"x", "y", "z"}, "a": (1.5, None)}, np.arange(3), Sample("ask", object())]
    changes = [{"b": {"x"}, "a": (1.5, None)}, np.arange(1, 4), Sample("other", object())]
    return [*(changes[at] if at == changed else each for at, each in enumerate(values)), object()]


@pytest.mark.parametrize("kind", [list, iter])
def test_a_log_is_refused_for_changed_samples_alone(kind):
    code = f"""
        import shmvec
        from tests.features.test_scores import Counter, samples, zeros
        with shmvec.AsyncVectorEnv([Counter], num_workers=0) as envs:
            shmvec.evaluate(envs, zeros, {kind.__name__}(samples()), log="new/folder/log")
    """
    scripts.output_of(code, PYTHONHASHSEED="1")
    log = Path("new/folder/log")
    before = log.read_text()
    with shmvec.AsyncVectorEnv([Counter], num_workers=0) as envs:
        assert len(shmvec.evaluate(envs, None.__eq__, kind(samples()), log=log)) == 4
        for at in range(3):
            with pytest.raises(ValueError, match=f"sample {at} has changed"):
                shmvec.evaluate(envs, zeros, kind(samples(at)), log=log)
        with pytest.raises(ValueError, match=r"size=4|sample 2 has changed"):
            shmvec.evaluate(envs, zeros, kind(samples()[:2]), log=log)
    assert log.read_text() == before


@pytest.mark.parametrize("way", ["rename", "in place", "remove"])
@pytest.mark.parametrize("at", [5, 7])
def test_no_result_is_lost_to_an_editor(way, at):
    log, loaded = Path("log"), []

    def on_result(result):
        assert result in shmvec.read_log(log)
        if result.index == 2:
            loaded.append(log.read_text().replace('"index": 1,', '"index": 1, "note": "mine",'))
        if result.index == at and way != "in place":
            log.unlink()
        if result.index == at and way != "remove":
            log.write_text(loaded[0])

    with pool(1) as envs:
        results = shmvec.evaluate(envs, zeros, range(8), log=log, on_result=on_result)
        assert shmvec.evaluate(envs, None.__eq__, range(8), log=log) == results
    assert len(log.read_text().splitlines()) == 9 and ("mine" in log.read_text()) == (
        way != "remove"
    )


def test_no_result_is_lost_to_a_full_disk_or_a_lack_of_locks(monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with shmvec.AsyncVectorEnv(counters(8), num_workers=0) as envs:
        with pytest.raises(OSError, match="log") as caught:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
            try:
                shmvec.evaluate(envs, zeros, 8, log="log")
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        finished = caught.value.results
        assert 0 < len(shmvec.read_log("log")) < len(finished)
        assert shmvec.evaluate(envs, zeros, 8, log="log")[: len(finished)] == finished


def test_each_rank_has_its_own_log():
    with pool(2) as envs:
        whole = shmvec.evaluate(envs, zeros, range(7), seed=0)
        for rank in (0, 1, 0):
            own = {"rank": rank, "world_size": 2, "seed": 0}
            assert shmvec.evaluate(envs, zeros, range(7), log=f"{rank}", **own) == whole[rank::2]
        with pytest.raises(ValueError, match="rank=1"):
            shmvec.evaluate(envs, zeros, range(7), log="1", **own)
    assert shmvec.read_log("1") == whole[1::2]


def test_the_stored_logs_open_whole():
    old = shmvec.read_log(SAMPLES / "log-v1.jsonl")
    lines = [json.loads(x) for x in (SAMPLES / "log-v1.jsonl").read_text().splitlines()[1:]]
    assert old == sorted((shmvec.EpisodeResult(**x) for x in lines), key=lambda x: x.index)
    assert set(attempts(old)) == {1}
    Path("log").write_bytes((SAMPLES / "log-v2.jsonl").read_bytes())
    assert shmvec.read_log("log")[1].failed_step == ([3, 3], 0)
    with pool(1) as envs:
        results = shmvec.evaluate(envs, zeros, [2, 3], seed=0, log="log", keep_steps=True)
        assert envs.get_attr("started") == ([3],)
    assert [(x.episode_return, x.attempts, len(x.steps.obs)) for x in results] == [
        (6, 1, 3),
        (12, 2, 4),
    ]


def test_a_whole_last_line_with_a_typo_does_not_pass_for_a_cut_one():
    Path("log").write_text((SAMPLES / "log-v2.jsonl").read_text()[:-2] + ",}\n")
    with pytest.raises(ValueError, match=r"line 3 .* damaged"):
        shmvec.read_log("log")
