"""What the tests of jobs share."""

import time


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def held_keys(cluster):
    """Return the keys of the parts' results that the workers hold."""
    return [key for keys in cluster.client.has_what().values() for key in keys if key.startswith("memferry_")]
