"""A few rounds of the soak, so that it goes on working between its long runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.whole_process


def test_a_few_rounds_inject_faults_and_find_nothing():
    if subprocess.run(["unshare", "-rnmpf", "--mount-proc", "true"], check=False).returncode:
        pytest.skip("needs namespaces: `unshare -r` must work")
    command = [sys.executable, Path(__file__).with_name("soak.py"), "--rounds", "6"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    print(ended.stdout, ended.stderr)
    assert ended.returncode == 3, "0 failures, but too short a run to prove that nothing leaks"
    for fault in ("short read", "io_uring forbidden"):
        assert re.search(f"^{fault} +[1-9]", ended.stdout, re.MULTILINE)
