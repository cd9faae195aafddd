"""The tests' own isolation."""

from pathlib import Path


def test_there_is_no_route_out(cluster):
    routes = cluster.client.run(lambda: Path("/proc/net/route").read_text().splitlines()[1:])
    assert list(routes.values()) == [[], []]
