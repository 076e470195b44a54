import pytest


@pytest.fixture(params=["linux", "portable"])
def platform(request, monkeypatch):
    """Run a test once more without the calls that macOS lacks."""
    if request.param == "portable":
        monkeypatch.setenv("SHMVEC_PORTABLE", "1")
