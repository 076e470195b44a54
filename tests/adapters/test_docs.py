import pytest

from tests.adapters import require
from tests.support import leaks, snippets

require("torch")


HERE = snippets.FRAMEWORKS - {"ding"}


@pytest.mark.parametrize("code", snippets.snippets(HERE))
def test_snippet(code):
    snippets.check(code)
    # Ray's processes, and the standard library's helpers, end a moment after the program does.
    assert not leaks.wait_until_gone([each.pid for each in leaks.live_descendants()], 30)
