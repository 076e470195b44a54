import pytest

from tools.soak import soak


@pytest.mark.filterwarnings("ignore:These envs spend")
@pytest.mark.parametrize(
    ("num_envs", "num_workers", "width", "options"),
    [(23, 5, 16, {}), (8, 2, 2048, {}), (9, 4, 16, {"max_concurrency": 2, "shared_memory": False})],
    ids=["many workers", "lent batches", "throttled and unshared"],
)
def test_a_short_soak(num_envs, num_workers, width, options, platform):
    totals = soak(
        num_envs, num_workers, 6000, 8, width=width, seconds=60, context="fork", **options
    )
    assert totals.lost_episodes > 0
