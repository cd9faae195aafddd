"""`memferry run`, on programs that know nothing of memferry."""

import os
import random
import signal
import subprocess
import sys

import pytest


def run(*words, **options):
    command = [sys.executable, "-m", "memferry", "run", *words]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def test_a_pipeline_keeps_its_input_output_and_status():
    numbers = random.Random(0).sample(range(10**6), 200_000)
    script = "sort -n --parallel=2 | gzip | gunzip; yes | head -0; exit 7"
    done = run("--place", "fast", "sh", "-c", script, input="".join(f"{n}\n" for n in numbers))
    assert (done.returncode, done.stderr) == (7, "")
    assert done.stdout.split() == [str(n) for n in sorted(numbers)]
    assert run("--place", "local", "--", "sh", "-c", "kill $$").returncode == -signal.SIGTERM


def test_the_program_gets_no_variable_that_python_set():
    # In the C locale Python sets LC_CTYPE, which would change what wc counts.
    given = {name: value for name, value in os.environ.items() if not name.startswith(("LC_", "LANG"))}
    seen = run("--place", "local", "env", "-0", env=given).stdout.split("\0")[:-1]
    assert {entry.partition("=")[0] for entry in seen} == {*given, "LD_PRELOAD", "MEMFERRY_PLACE"}


def test_the_capacity_holds_unless_it_may_spill():
    program = ["--place", "local", "--capacity", "32MiB", "--", sys.executable, "-c", "bytearray(64 << 20)"]
    assert "MemoryError" in run(*program).stderr
    assert run("--spill-to", "big", *program).returncode == 0


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["--place", "hbm:99", "true"], 1, "dram:"),
        (["--place", "local", "no-such-program"], 1, "cannot run no-such-program: No such file"),
        (["--place", "local"], 2, "PROGRAM"),
    ],
)
def test_bad_input_gets_one_line(words, status, cause):
    done = run(*words)
    assert done.returncode == status and cause in done.stderr and done.stderr.count("\n") == 1
