"""Each public name of a release is still there, and takes the same calls."""

import json
import pkgutil

import pytest

from tests.formats.calls import CALLS, parameters


def takes_the_calls_of(now, then):
    in_place = [x for x in then if not x.startswith((":", "**"))]
    by_name = {x.removeprefix(":") for x in now}
    are_optional = all("=" in x or x.startswith("*") for x in set(now) - set(then))
    has_all = all(x.removeprefix(":") in by_name for x in then)
    return now[: len(in_place)] == in_place and has_all and are_optional


@pytest.mark.parametrize("file", sorted(CALLS.iterdir()), ids=lambda file: file.stem)
def test_a_releases_calls_are_still_taken(file):
    then = json.loads(file.read_text())
    now = {name: parameters(pkgutil.resolve_name(name)) for name in then}
    assert not {x: (then[x], now[x]) for x in then if not takes_the_calls_of(now[x], then[x])}
