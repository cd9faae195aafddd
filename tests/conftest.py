import gc
import shutil
import tempfile
from pathlib import Path

import pytest

from memferry.query import notes

ROOT = Path(__file__).parent.parent


def pytest_collection_finish():
    gc.freeze()  # Each eviction collects garbage, and would walk all that was imported.


@pytest.fixture(scope="session")
def disk():
    """A folder in the build tree, since /tmp may be tmpfs, where nothing is ever cold."""
    (ROOT / "build").mkdir(exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix="scratch-", dir=ROOT / "build"))
    yield path
    shutil.rmtree(path)


@pytest.fixture
def folder(disk):
    path = Path(tempfile.mkdtemp(prefix="test-", dir=disk))
    yield path
    shutil.rmtree(path)


@pytest.fixture(autouse=True)
def own_profile(disk, monkeypatch):
    monkeypatch.setenv("MEMFERRY_PROFILE", str(disk / "profile.json"))


@pytest.fixture(autouse=True)
def notes_on_new_files(monkeypatch):
    """The tests' files would be too new for a scan to keep notes on them."""
    monkeypatch.setattr(notes, "_SETTLED_NS", 0)
    notes.forget_all()
