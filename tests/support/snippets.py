"""The Python snippets in the README and the docs. Each is a whole program."""

import re

import pytest

from tests.support import scripts

# Its programs are files that use one another, so it has a test of its own.
TUTORIAL = scripts.ROOT / "docs/tutorial.md"
FRAMEWORKS = {
    "stable_baselines3",
    "tianshou",
    "torch",
    "ray",
    "ding",
    "pettingzoo",
    "make_atari",
    "jax",
}


def snippets(frameworks):
    """Return the snippets that need one of these frameworks, or with none given, no framework."""
    return [pytest.param(code, id=name) for code, name in _chosen(_in_the_docs(), frameworks)]


def _in_the_docs():
    return {
        code: f"{page.stem}-{number}"
        for page in [scripts.ROOT / "README.md", *sorted(scripts.ROOT.glob("docs/*.md"))]
        if page != TUTORIAL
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
