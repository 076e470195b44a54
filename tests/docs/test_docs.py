import json
import re

import pytest

from tests.support import scripts, snippets
from tools import reference


@pytest.mark.slow
@pytest.mark.parametrize("code", snippets.snippets(()))
def test_snippet(code):
    snippets.check(code)


def test_every_link_leads_somewhere():
    for page in [*scripts.ROOT.glob("*.md"), *scripts.ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


def test_the_readme_lists_every_page():
    table = (scripts.ROOT / "README.md").read_text().partition("\n## Docs\n")[2]
    pages = {page.name for page in scripts.ROOT.glob("docs/*.md")}
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", table)) == pages


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("module", ["shmvec", "shmvec.wrappers", "shmvec.adapters.envpool"])
def test_the_reference_matches_the_code(module):
    """The sections that need a framework are checked in tests/adapters."""
    reference.check(module)


def test_no_entry_of_the_reference_is_blank():
    page = reference.PAGE.read_text()
    assert not re.findall(r"^\| (`.*`) \| *\|$", page, re.M)
    assert not re.findall(r"^### (\w+)\n\n`.*`\n(?=\n[#|]|\Z)", page, re.M)


def test_the_readmes_figures_are_the_measured_ones():
    measured = json.loads((scripts.ROOT / "docs/benchmark.json").read_text())["workloads"]
    readme = (scripts.ROOT / "README.md").read_text()
    rows = re.findall(
        r"^\| [^|]*\((\w+-\d+)\) \| ([^|]+) \| ([\d.]+) \| ([\d.]+) \|$", readme, re.M
    )
    assert len(rows) >= 3
    for workload, mode, *claimed in rows:
        shares = {name: each["share"] for name, each in measured[workload].items()}
        ours = shares["shmvec" if mode == "Lock-step" else "shmvec, first-k"]
        peers = [shares[f"Gymnasium {kind}VectorEnv"] for kind in ("Sync", "Async")]
        assert claimed == [f"{ours / each:.1f}" for each in peers]

    gains = {workload: float(claimed[-1]) for workload, *claimed in rows}
    assert f"robot {gains['unknown-16']} times as fast" in readme
    assert f"[about {round(gains['cheetah-16'])} times]" in readme
