"""The bars that shmvec must clear. Every ratio is measured side by side, and printed at the end."""

from pathlib import Path

import pytest

from shmvec._bench.measure import TURN_SECONDS, measure

ROUNDS = 21
_lines = []


@pytest.fixture
def record(benchmark, request, tmp_path, monkeypatch):
    """Keep a figure for pytest-benchmark's JSON and for the summary, and return it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))

    def keep(name, value):
        benchmark.extra_info[name] = value
        _lines.append(f"{request.node.name}: {name} = {value:,.3f}")
        return value

    return keep


@pytest.fixture
def race(benchmark, record):
    """Measure subjects, and return a function that gives and records the ratio of two."""

    def run(subjects, rounds=ROUNDS, turn=TURN_SECONDS):
        result = benchmark.pedantic(measure, (subjects, rounds, turn), rounds=1)
        assert not result.errors

        def ratio(one, other):
            return record(f"{one} / {other}", result.ratio(one, other))

        ratio.result = result
        return ratio

    return run


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("figures")
    for line in _lines:
        terminalreporter.line(line)
