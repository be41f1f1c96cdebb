import pytest
from databases import Server


@pytest.fixture(scope="session")
def server():
    with Server() as running:
        yield running


@pytest.fixture
def keys(monkeypatch):
    monkeypatch.setenv("ARCAEON_SIGNING_KEY", "a" * 64)
    monkeypatch.setenv("ARCAEON_SUBJECT_KEY", "b" * 64)


@pytest.fixture
def url(server, keys, monkeypatch):
    made = server.new_database()
    monkeypatch.setenv("ARCAEON_STORE", made)
    return made
