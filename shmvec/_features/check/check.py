"""`check`: run the trials, and say no more than they have shown."""

from __future__ import annotations

from collections.abc import Sequence

from shmvec._base.checks import check_count
from shmvec._base.errors import is_number
from shmvec._features.check import rows
from shmvec._features.check.player import Factory
from shmvec._features.check.report import CheckReport, Finding, advice
from shmvec._features.check.trials import Run, Trials


def check(env_fn: Factory, steps: int = 300, *, timeout: float = 30.0) -> CheckReport:
    """Find out, by real steps with random actions, whether an env is self-contained.

    It builds envs of its own, in processes of its own.

    Args:
        env_fn: A function that builds an env, a PettingZoo game or a vector env.
        steps: The length of each run. What only happens later is not seen.
        timeout: Seconds after which one call to the env counts as hung.
    """
    if not callable(env_fn):
        raise TypeError(f"env_fn must be a function that returns an env, not {env_fn!r}")
    check_count("steps", "None" if steps is None else steps, minimum=0)
    if not (is_number(timeout) and 0 < timeout < 1e6):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    trials = Trials(env_fn, int(steps), float(timeout))
    first = trials.alone()
    ignored: list[str] = []
    if obstacle := _obstacle(first):
        findings = [Finding(None, obstacle)] * 3
    else:
        findings, ignored = _try(trials, first)
    repeats, shares, restores = (finding.verdict for finding in findings)
    notes = _limits(first, ignored) if repeats else []
    notes += advice(findings, trials.doubts, trials.claims, trials.gain() if shares else None)
    reasons = dict(
        zip(("repeats", "shares", "restores"), (x.reason for x in findings), strict=True)
    )
    return CheckReport(repeats, shares, restores, reasons, notes)


def _obstacle(alone: Run) -> str | None:
    """Return why nothing can be learnt from comparing other runs with this one."""
    if alone.failure:
        return f"alone, {alone.failure}"
    errors = [row.error for row in alone.rows if row.error]
    if not any(row.is_step for row in alone.rows):
        return "it never stepped" + "".join(f": it raised {error}" for error in errors[:1])
    if len(errors) > 0.9 * len(alone.rows):
        return f"it hardly stepped: {len(errors)} calls raised, the first {errors[0]}"
    for name in _unreadable(alone):
        if not rows.is_info(name):
            return f"{name} is {rows.UNREADABLE}"
    return None


def _try(trials: Trials, first: Run) -> tuple[list[Finding], list[str]]:
    """Return the three findings, and the infos that they leave out."""
    shared = trials.beside_neighbours()
    saved, *loaded = trials.saved_and_loaded(first.rows)
    second = trials.alone()  # last, so that a clock that moved in any run has moved in this one
    pairs = zip(first.rows, second.rows, strict=False)
    unsteady = [name for pair in pairs for name in rows.differing_fields(*pair)]
    ignored = set(filter(rows.is_info, unsteady + _unreadable(first)))
    if problem := _problem(first, second, ignored):
        unknown = Finding(None, "it does not repeat, so there is nothing to compare with")
        return [Finding(False, f"in a second run alone, {problem}"), unknown, unknown], []
    findings = [
        Finding(True, "two runs alone agree"),
        _shares(first, shared, ignored, trials.set_globals),
        _restores(first, saved, loaded, ignored),
    ]
    if not rows.ever_vary(first.rows, ignored):
        unknown = Finding(None, "what it gives never varied")
        findings = [each if each.verdict is False else unknown for each in findings]
    return findings, sorted(ignored)


def _shares(alone: Run, shared: Run, ignored: set[str], set_globals: list[str]) -> Finding:
    if problem := _problem(alone, shared, ignored):
        return Finding(False, f"beside two neighbours, {problem}")
    if set_globals:
        names = ", ".join(set_globals[:5])
        return Finding(None, f"building it sets {names}, as would a neighbour with other arguments")
    if not _had_contrast([shared], ignored):
        return Finding(None, "its neighbours never differed from it")
    return Finding(True, "beside two neighbours it gives what it gives alone")


def _restores(alone: Run, saved: Run, loaded: list[Run], ignored: set[str]) -> Finding:
    if problem := _problem(alone, saved, ignored):
        return Finding(False, f"in a run with snapshots, {problem}", saved.was_refused)
    for run in loaded:
        if problem := _problem(alone, run, ignored):
            return Finding(False, f"saved at step {run.start - 1} and loaded anew, {problem}")
    telling = [run for run in loaded if _has_a_future(run)]
    if not telling:
        return Finding(None, "it never stepped and was reset after a load")
    if not _had_contrast(telling, ignored):
        return Finding(None, "the new copy never differed from the saved one before the load")
    steps = ", ".join(str(run.start - 1) for run in loaded)
    return Finding(True, f"saved at steps {steps} and loaded anew, it has the same future")


def _problem(alone: Run, run: Run, ignored: set[str]) -> str:
    return rows.first_difference(alone.rows, run.rows, ignored, run.start) or run.failure


def _had_contrast(runs: Sequence[Run], ignored: set[str]) -> bool:
    return any(rows.are_unlike(*pair, ignored) for run in runs for pair in run.contrasts)


def _has_a_future(run: Run) -> bool:
    return {row.is_reset for row in run.rows if not row.error} == {True, False}


def _unreadable(run: Run) -> list[str]:
    fields = (field for row in run.rows for field in row.fields.items())
    return [name for name, text in fields if text == rows.UNREADABLE]


def _limits(alone: Run, ignored: list[str]) -> list[str]:
    """Say how far the trials looked."""
    episodes = sum(row.is_reset and not row.error for row in alone.rows)
    notes = [
        f"This holds for {len(alone.rows) - 1} steps with random actions, over {episodes} resets. "
        "What changes only later, such as a slow curriculum, was not seen: "
        "for that, raise `steps` (`--steps`)."
    ]
    if errors := [row.error for row in alone.rows if row.error]:
        notes.append(f"{len(errors)} of those steps raised an error, the first {errors[0]}.")
    if ignored:
        names = ", ".join(ignored[:8]) + " and more" * (len(ignored) > 8)
        notes.append(f"Left out, as they differ between runs alone or cannot be read: {names}.")
    return notes
