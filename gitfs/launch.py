"""Getting a connection to a root's daemon, starting one if need be."""

import contextlib
import json
import os
import socket
import threading
import time
from pathlib import Path
from subprocess import Popen

from gitfs import host, linux, protocol
from gitfs.errors import Denied, HostError
from gitfs.files import try_lock
from gitfs.fuse import connection
from gitfs.layout import Layout
from gitfs.processes import spawn_daemon

START_WITHIN = 120
SERVICE_RETURNS_WITHIN = 30


def _restarter(layout: Layout) -> str | None:
    with contextlib.suppress(OSError):
        who, _, boot = layout.running.read_text().partition(" ")
        return who if boot == linux.boot_id() else None
    return None


def _is_ours(layout: Layout) -> bool:
    return not os.path.exists(layout.private) or layout.private.stat().st_uid == os.geteuid()


def is_running(layout: Layout) -> bool:
    """Whether a daemon runs, or is about to again."""
    if not _is_ours(layout) or _restarter(layout) == "systemd":
        return _restarter(layout) is not None
    for path in (layout.daemon_lock, layout.keeper_lock):
        if path.exists():
            if (lock := try_lock(path)) is None:
                return True
            os.close(lock)
    return False


def prepare(layout: Layout) -> None:
    host.require(layout.root)
    layout.create()
    _free_dying_daemon(layout)


def _free_dying_daemon(layout: Layout) -> None:
    """If all our processes are killed at once, the daemon can be left waiting on FUSE, holding its lock."""
    with contextlib.suppress(OSError, ValueError):
        pid = int(layout.daemon_lock.read_text())
        command, threads = Path(f"/proc/{pid}/cmdline").read_bytes(), os.listdir(f"/proc/{pid}/task")
        if not command and len(threads) > 1 and (lock := try_lock(layout.keeper_lock)) is not None:
            try:
                connection.unmount(layout.fuse)
            finally:
                os.close(lock)


def _spawn(layout: Layout) -> Popen[bytes] | None:
    with open(layout.log, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as log:
        # Nothing of the caller's service manager is meant for the daemon.
        env = {key: value for key, value in os.environ.items() if not key.startswith(("NOTIFY_", "WATCHDOG_"))}
        if config := env.get("GITFS_CONFIG"):
            env["GITFS_CONFIG"] = os.path.abspath(config)
        for key in ("GITFS_STORE", "GITFS_SHARED_STORE"):
            if env.get(key):
                env[key] = os.path.abspath(os.path.expanduser(env[key]))
        if process := spawn_daemon(layout, stderr=log, env=env):
            threading.Thread(target=process.wait, daemon=True).start()
        return process


def _why_it_failed(layout: Layout) -> str:
    with open(layout.log, "rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 8192))
        lines = log.read().decode(errors="replace").splitlines()
    for line in reversed(lines):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if (entry := json.loads(line))["event"] == "cannot start":
                return str(entry["why"])
    return f"the daemon did not start ({lines[-1] if lines else 'it said nothing'}); see {layout.log}"


def connect(layout: Layout) -> socket.socket:
    start, prepared, process = time.monotonic(), -1.0, None
    while True:
        try:
            return protocol.connect(layout.socket)
        except PermissionError:
            raise Denied(f"you may not use {layout.socket}; join its group, or set GITFS_ROOT") from None
        except (FileNotFoundError, NotADirectoryError, ConnectionError):
            waited, restarter = time.monotonic() - start, _restarter(layout)
        if restarter == "systemd" or not _is_ours(layout):
            if not restarter or waited > SERVICE_RETURNS_WITHIN:
                raise HostError(f"the service of {layout.root} is not running; start it, or set GITFS_ROOT")
        elif process and (process.returncode or 0) > 0:
            raise HostError(_why_it_failed(layout))
        elif waited > START_WITHIN:
            raise HostError(f"the daemon did not start in {START_WITHIN} s; see {layout.log}")
        # A keeper starts the next daemon better than we can: with the connection already in its hands.
        elif not restarter or waited > 0.3:
            if waited - prepared >= 1:
                prepared = waited
                prepare(layout)
            process = _spawn(layout) or process
        time.sleep(0.01)
