import pytest

from tests.stress.driver import Driver

SHAPES = {
    "workers": {"num_workers": 2},
    "restarts": {"num_workers": 3, "on_error": "restart"},
    "in-process": {"num_workers": 0, "on_error": "restart"},
    "unshared": {"num_workers": 3, "shared_memory": False, "max_concurrency": 2},
    "threads": {"num_workers": 2, "threaded": True, "on_error": "restart"},
    "threads in-process": {"num_workers": 0, "threaded": True},
}
MODES = ["NextStep", "SameStep", "Disabled"]
QUICK = {("workers", "NextStep"), ("restarts", "SameStep"), ("threads", "NextStep")}


@pytest.mark.filterwarnings("ignore:These envs spend", "ignore:When the pool closed")
@pytest.mark.parametrize(
    ("shape", "mode"),
    [
        pytest.param(shape, mode, marks=() if (shape, mode) in QUICK else pytest.mark.slow)
        for shape in SHAPES
        for mode in MODES
    ],
)
def test_any_mix_of_calls_faults_and_interrupts(shape, mode):
    counts = Driver(MODES.index(mode), autoreset_mode=mode, **SHAPES[shape]).run(1500)
    assert counts["rows"] > 500 and counts["transitions"] > 100
    assert counts["errors"] and counts["interrupts"] and (counts["episodes"] or mode == "Disabled")
