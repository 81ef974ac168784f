"""What an operator can see."""

import http.client
import os
import signal
import socket
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.daemon.helpers import events
from tests.support import eventually


def listening(pid) -> set[str]:
    """The process's listening TCP sockets, as the kernel writes their addresses."""
    own = {os.path.realpath(link).rpartition("/")[2] for link in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def test_metrics_are_off_by_default(host):
    assert not listening(*host.pids("daemon"))


def test_status_metrics_logs_and_stack_dumps(own_host, repo, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("GITFS_METRICS_PORT", str(port))
    for _ in range(3):
        (own_host.client().mount(repo.name, "main").path / "src/big.bin").read_bytes()

    status = own_host.json("daemon", "status")
    assert (status["sandboxes"], status["view_hits"], status["view_misses"]) == (3, 2, 1)
    assert status["disk"]["store"] > 400_000 and status["fuse_requests"] > 0
    assert all(0 < status["latency"][name]["p50"] <= status["latency"][name]["p99"] for name in ("mount", "fuse"))
    assert "3 live" in own_host.out("daemon", "status")

    assert listening(*own_host.pids("daemon")) == {f"0100007F:{port:04X}"}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    connection.close()
    samples = {(sample.name, *sample.labels.values()): sample.value for one in families for sample in one.samples}
    assert samples["gitfs_sandboxes",] == 3 and samples["gitfs_view_hits_total",] == 2
    assert samples["gitfs_disk_bytes", "store"] == status["disk"]["store"]

    assert len(events(own_host)) == len(own_host.log().splitlines()) > 0
    assert all(entry.keys() >= {"time", "level", "role", "pid", "event"} for entry in events(own_host))
    for role, file in (("daemon", "server.py"), ("keeper", "keeper.py"), ("worker", "worker.py")):
        pid = own_host.pids(role)[0]
        os.kill(pid, signal.SIGUSR1)
        eventually(lambda file=file: f'{file}", line' in own_host.log())
        assert pid in own_host.pids(role)
    assert (own_host.client().mount(repo.name, "main").path / "src/1.bin").read_bytes()
