"""The Python snippets in the README and the docs. Each is a whole program."""

import json
import re

import pytest

from tests.support import scripts

FRAMEWORKS = {"stable_baselines3", "tianshou", "torch", "ray", "ding"}


def snippets(frameworks):
    """Return the snippets that need one of these frameworks, or with none given, no framework."""
    return [pytest.param(code, id=name) for code, name in _chosen(_of_today(), frameworks)]


def of_releases(frameworks):
    """Return those of earlier releases that today's docs no longer have."""
    stored = json.loads((scripts.ROOT / "tests/released-snippets.json").read_text())
    today = _of_today()
    gone = {code: name for name, code in stored.items() if code not in today}
    return [pytest.param(code, id=name) for code, name in _chosen(gone, frameworks)]


def _of_today():
    return {
        code: f"{page.stem}-{number}"
        for page in [scripts.ROOT / "README.md", *sorted(scripts.ROOT.glob("docs/*.md"))]
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    }


def _chosen(names, frameworks):
    assert names
    for code, name in names.items():
        needed = FRAMEWORKS.intersection(re.findall(r"\w+", code))
        if needed & set(frameworks) if frameworks else not needed:
            yield code, name


def check(code):
    result = scripts.python("-c", code)
    assert result.returncode == 0, result.stderr
