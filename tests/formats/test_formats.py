"""What a release saved opens in a new pool, and goes on as it did in that release."""

import inspect
import io
import pickletools
import pkgutil
import re
import shutil
import zlib
from pathlib import Path

import pytest

import shmvec
from shmvec._snapshot import earlier, format_1, names
from tests.formats import scenarios, stored
from tests.formats.scenarios import SCENARIOS
from tests.support import scripts

SLOW = ("atari", "mujoco", "mujoco-model-once", "frozen-lake")


def assert_goes_on(file):
    scenario, expected = SCENARIOS[file.stem], stored.results_of(file)
    results = stored.plain(scenarios.resume(scenario, file.read_bytes()))
    stored.assert_alike(results, expected, scenario.is_exact)


@pytest.mark.parametrize(
    "file", stored.samples(x for x in SCENARIOS if not SCENARIOS[x].needs and x not in SLOW)
)
def test_a_sample(file):
    assert_goes_on(file)


@pytest.mark.slow
@pytest.mark.parametrize("file", stored.samples(SLOW))
def test_a_sample_of_a_simulator(file):
    assert_goes_on(file)


@pytest.mark.slow
@pytest.mark.parametrize("file", stored.samples(["mujoco"]))
def test_a_sample_of_mujoco_is_saved_again(file):
    scenario, expected = SCENARIOS[file.stem], stored.results_of(file)
    with scenario.make() as envs:
        envs.restore(file.read_bytes())
        for _ in range(3):
            restored = envs.restore(envs.snapshot())
        stored.assert_alike(stored.plain([restored, scenario.future(envs)]), expected, False)


@pytest.mark.parametrize("file", stored.samples([stored.SCRIPT]))
def test_a_sample_of_a_scripts_classes(file):
    expected = stored.results_of(file)
    stored.assert_alike(stored.run_script("resume", file, scripts.environment()), expected, True)


def test_each_scenario_has_a_sample():
    names = {file.stem for file in stored.FOLDER.glob("v*/*.snapshot")}
    assert names == {*SCENARIOS, stored.SCRIPT}


PACKAGE = Path(shmvec.__file__).parent
# Gymnasium's classes have private attributes of these names too.
OF_OTHERS = {"_np_random", "_np_random_seed", "_observations", "_rewards", "_saved_kwargs"}


def texts_in(data):
    """Yield the strings of some pickles, and of the compressed pickles within."""
    file = io.BytesIO(data)
    while file.tell() < len(data):
        for _, argument, _ in pickletools.genops(file):
            if isinstance(argument, str):
                yield argument
            elif isinstance(argument, bytes) and argument[:2] == b"x\1":
                yield from texts_within(zlib.decompress(argument))
            elif isinstance(argument, bytes):
                yield from texts_within(argument)


def texts_within(data):
    return texts_in(data) if data[:2] == b"\x80\4" and data[-1:] == b"." else ()


def private_names_in(state):
    classes = [pkgutil.resolve_name(own.where) for own in names.CLASSES.values()]
    files = {Path(inspect.getfile(cls)) for cls in (*classes, shmvec.Collector)}
    source = "".join(file.read_text() for file in files)
    ours = set(re.findall(r"(?:self\.|def |class )(_[A-Za-z]\w*)", source)) - OF_OTHERS
    ours |= {"Shard", "Game", "Tree", "Moments"}
    return {x for x in texts_in(state[52:]) if x in ours or re.search(r"shmvec[\w.]*\._", x)}


def test_no_later_sample_has_a_private_name():
    found = {x: private_names_in(x.read_bytes()) for x in stored.FOLDER.glob("v*/*.snapshot")}
    assert all(each for file, each in found.items() if file.parent.name == "v1")
    assert not {file: each for file, each in found.items() if file.parent.name != "v1" and each}


def test_every_stored_name_leads_somewhere():
    for name in (*names.HELPERS, *earlier.NAMES.values()):
        assert callable(names.named(name))
    for own in names.CLASSES.values():
        assert isinstance(pkgutil.resolve_name(own.where), type)
    assert format_1.ATTRIBUTES.keys() <= names.CLASSES.keys()
    for name in ("shard", "game"):  # a wrapper's state is its stage's to read
        assert format_1.ATTRIBUTES[name][0].keys() <= names.CLASSES[name].state.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["shards-of-a-model", "shards-with-wrappers", "games", "replayable"]
)
def test_a_new_snapshot_has_no_private_name(name):
    assert not private_names_in(scenarios.take(SCENARIOS[name])[0])


RENAMED = {
    r"\b_snapshot\b": "_saving",
    r"\bfaithful\b": "exact",
    r"\b_statistics\b": "_running",
    r"\bShard\b": "Block",
    r"\bGame\b": "Match",
    r"\b_(array|returns|over|shown|moments|tracker|steps|moves|counts)\b": r"_other_\1",
}


@pytest.mark.slow
def test_samples_open_after_our_private_code_is_renamed():
    def renamed(text):
        for old, new in RENAMED.items():
            text = re.sub(old, new, text)
        return text

    for file in PACKAGE.rglob("*.*"):
        copy = Path("shmvec", renamed(str(file.relative_to(PACKAGE))))
        copy.parent.mkdir(parents=True, exist_ok=True)
        if file.name in ("format_1.py", "earlier.py"):  # only its imports follow
            copy.write_text(re.sub(r"(?m)^from .*", lambda x: renamed(x[0]), file.read_text()))
        elif file.suffix == ".py":
            copy.write_text(renamed(file.read_text()))
        else:
            shutil.copy(file, copy)
    code = """
    import shmvec._saving
    from tests.formats import scenarios, stored
    for name in ("shards-with-wrappers", "games", "replayable", "stacked", "collector-first-k"):
        for file in stored.FOLDER.glob(f"v*/{name}.snapshot"):
            results = stored.plain(scenarios.resume(scenarios.SCENARIOS[name], file.read_bytes()))
            stored.assert_alike(results, stored.results_of(file), False)"""
    scripts.output_of(code)
