import pytest


@pytest.fixture(autouse=True)
def _own_home(tmp_path_factory, monkeypatch):
    """The examples that run as commands keep their cache in the home directory."""
    monkeypatch.setenv("HOME", str(tmp_path_factory.getbasetemp()))
