"""The Python snippets in the README and the docs. Each is a whole program."""

import re

import pytest

from tests import scripts

FRAMEWORKS = {"stable_baselines3", "tianshou", "torch", "ray", "ding"}


def snippets(frameworks):
    """Return the snippets that need one of these frameworks, or with none given, no framework."""
    found = []
    for page in [scripts.ROOT / "README.md", *sorted(scripts.ROOT.glob("docs/*.md"))]:
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)):
            needed = FRAMEWORKS.intersection(re.findall(r"\w+", code))
            if needed & set(frameworks) if frameworks else not needed:
                found.append(pytest.param(code, id=f"{page.stem}-{number}"))
    assert found
    return found


def check(code):
    result = scripts.python("-c", code)
    assert result.returncode == 0, result.stderr
