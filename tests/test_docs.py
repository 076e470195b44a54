import re

import pytest

from tests import scripts, snippets


@pytest.mark.slow
@pytest.mark.parametrize("code", snippets.snippets(()))
def test_snippet(code):
    snippets.check(code)


def test_every_link_leads_somewhere():
    for page in [scripts.ROOT / "README.md", *scripts.ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
