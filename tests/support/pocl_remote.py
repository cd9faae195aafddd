"""A pytest plugin that gets PoCL-Remote from conda-forge into build/, for the tests that ask for `pocl`.

Debian's PoCL has no remote driver. Where micromamba is missing or fails, those tests are skipped.
"""

import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

PREFIX = Path(__file__).parents[2] / "build/pocl-remote"
LOG = PREFIX.with_suffix(".log")


def pytest_collection_finish(session):
    """The tests themselves run where there is no network."""
    wanted = any("pocl" in getattr(item, "fixturenames", ()) for item in session.items)
    online = any(state.isup for name, state in psutil.net_if_stats().items() if name != "lo")
    if wanted and online and not session.config.option.collectonly and not is_installed():
        install()


def install():
    if shutil.which("micromamba"):
        shutil.rmtree(PREFIX, ignore_errors=True)  # What an interrupted try has left.
        PREFIX.parent.mkdir(exist_ok=True)
        create = ["micromamba", "create", "-y", "-p", PREFIX, "--override-channels", "-c", "conda-forge"]
        with LOG.open("w") as log:
            subprocess.run(
                ["timeout", "120", *create, "pocl-remote=7.1"], stdout=log, stderr=log, check=False
            )


def is_installed():
    return any(PREFIX.glob("conda-meta/pocl-remote-*.json"))


@pytest.fixture
def pocl():
    if not is_installed():
        pytest.skip(
            f"micromamba did not install PoCL-Remote; see {LOG}"
            if LOG.exists()
            else "needs PoCL-Remote, and so micromamba on the PATH and a network"
        )
    return PREFIX
