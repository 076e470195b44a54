"""`shmvec results`."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import shmvec
from shmvec._bench.cli import main
from tests.support import scripts

NASTY = "[red]a[/b]:smile:\x1b[2J\x1b]0;t\x07\x9b\r\b\u202e\u2066\u2028\x7f\udc80z"


class Scripted(gymnasium.Env):
    """A sample is its reward and its last info, or the text of its error."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.sample = options["sample"]
        return 0, {}

    def step(self, action):
        if isinstance(self.sample, str):
            raise OSError(self.sample)
        return 0, self.sample[0], True, False, self.sample[1]


def write(samples, log="log", **options):
    with shmvec.AsyncVectorEnv([Scripted], num_workers=0) as envs:
        return shmvec.evaluate(
            envs, np.zeros_like, samples, log=log, on_failure="record", **options
        )


SAMPLES = [
    *[(x, {"task": "lift" if x < 4 else "push", "success": x != 3}) for x in (2.0, 3.0, 7.0, 8.0)],
    "no scene",
]


@pytest.fixture
def run(capsys):
    def run(*args, code=0):
        capsys.readouterr()
        assert main(["results", *args]) == code
        out, err = capsys.readouterr()
        assert not (out if code else err) and (out + err).replace("\n", "").isprintable()
        assert not code or err.count("\n") == 1
        return out + err

    return run


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_the_table(run):
    write(SAMPLES, tag="step 30")
    assert run("log", "--score", "success", "--by", "task").splitlines() == [
        "Tag: step 30",
        "task       success    95% interval  episodes  failed",
        "lift         0.500  0.095 to 0.905         2       0",
        "push         1.000  0.342 to 1.000         2       0",
        "(unknown)        -               -         0       1",
        "(all)        0.750  0.301 to 0.954         4       1",
        "",
        "Failed episodes are left out of the score:",
        "     1  OSError: no scene",
    ]


def test_json_has_the_figures_of_summarize(run):
    results = write(SAMPLES, tag={"step": 30})
    found = strict_json(run("log", "--by", "task", "--by", "terminated", "--json"))
    assert found.items() >= vars(shmvec.summarize(results)).items()
    assert (found["tag"], found["expected"], found["complete"]) == ({"step": 30}, 5, True)
    lift, _, unknown = found["groups"]
    assert lift.pop("group") == {"task": "lift", "terminated": True}
    assert lift == vars(shmvec.summarize(results[:2])) and type(lift["count"]) is int
    assert unknown == dict.fromkeys(["group", "mean", "low", "high"]) | {"count": 0, "failed": 1}


def test_a_partial_score_says_so(run):
    for rank in range(2):
        write(SAMPLES, f"log{rank}", rank=rank, world_size=2)
    assert "INCOMPLETE" not in run("log1", "log0")
    assert "INCOMPLETE: only 3 of 5 episodes are here, and no log is given for rank 1" in run(
        "log0"
    )
    Path("log1").write_bytes(Path("log1").read_bytes()[:-20])
    assert "only 4 of 5" in run("log0", "log1")
    assert strict_json(run("log0", "log1", "--json"))["complete"] is False
    Path("empty").touch()
    assert run("empty").split()[-4:] == ["-", "-", "0", "0"]


def test_a_log_of_a_generator_says_that_it_cannot_tell(run):
    write(each for each in SAMPLES)
    assert run("log").startswith("MAY BE INCOMPLETE")
    assert strict_json(run("log", "--json"))["complete"] is None


def test_keys_and_groups_of_every_kind(run):
    values = [10, 9, "9", "(all)", "", None, "None", np.array([1, 2]), float("nan"), "é" * 300]
    info = {"length": 7.5, "a": {"b": np.array([2.0, 3.0]), 3: 4}}
    write([(1.0, {"x": each, **info}) for each in values])
    labels = [line.split("  ")[0] for line in run("log", "--by", "x").splitlines()[1:]]
    assert labels == [
        *["9", "10", "''", "'(all)'", "'9'", "'None'", "nan", "é" * 300, "(1, 2)", "None", "(all)"]
    ]
    for key, mean in {"length": 1, "info.length": 7.5, "a.b": [2, 3], "a.3": 4}.items():
        assert strict_json(run("log", "--score", key, "--by", "x", "--json"))["mean"] == mean
    assert [line[:3] for line in run("log", "--score", "a.b").splitlines()] == ["ele", "[0]", "[1]"]


def test_text_stays_text(run):
    samples = [(1.0, {NASTY: NASTY + "\nforged"}), *[f"{at}{NASTY}" for at in range(7)]]
    write(samples, name := "log" + NASTY.replace("/", ""), tag=NASTY)
    table = run(name, "--by", NASTY)
    assert table.count(r"[red]a[/b]:smile:\x1b[2J\x1b]0;t\x07\x9b") == 8 and "\nforged" not in table
    assert table.endswith("2  with other errors, which --json lists\n")
    found = strict_json(run(name, "--by", NASTY, "--json"))
    assert found["groups"][0]["group"] == samples[0][1] and len(found["errors"]) == 7
    assert r"\u202e" in run(name, "--score", "other", code=2)
    run(name, "--score", NASTY, code=2)
    run(name + "x", code=2)


def test_an_unknown_option_stays_text_too(capsys):
    with pytest.raises(SystemExit):
        main(["results", "log", "--" + NASTY])
    assert capsys.readouterr().err.replace("\n", "").isprintable()


def test_bad_input_gets_one_line(run):
    write([(1.0, {"task": "lift", "a": {"b": 1}})] * 3)
    write(SAMPLES, "other", seed=3)
    lines = Path("log").read_text().splitlines(keepends=True)
    Path("damaged").write_text("".join([*lines[:2], "{]\n", *lines[2:]]))
    for args, told in {
        ("nowhere",): "No such file",
        (".",): "directory",
        ("damaged",): "line 3 of damaged",
        ("log", "other"): "other",
        ("log", "--score", "sucess"): "no 'sucess'. Its info has task, a, a.b.",
        ("log", "--by", "level"): "no 'level'",
        ("log", "--score", "task"): "not 'lift'",
        ("log", "--by", "a"): "give one of its keys",
    }.items():
        assert told in run(*args, code=2)


def test_it_needs_no_env_no_pool_and_no_unicode():
    write([(1.0, {"task": "é" + "x" * 200})])
    code = """
    import sys
    from shmvec._bench.cli import main
    sys.platform, sys.modules["tests"], sys.modules["posix_ipc"] = "win32", None, None
    sys.exit(main(["results", "log", "--by", "task"]))"""
    assert "\\xe9" + "x" * 200 in scripts.output_of(code, PYTHONIOENCODING="ascii", COLUMNS="40")
