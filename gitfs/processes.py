"""Starting our own processes."""

import contextlib
import os
import resource
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gitfs.files import try_lock
from gitfs.layout import Layout

MAX_LOG = 64 << 20


def command(module: str, *arguments: object) -> list[str]:
    # -P keeps the current directory, which may be a sandbox, off the import path.
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def spawn(module: str, *arguments: object, fds: Sequence[int] = (), **options: Any) -> subprocess.Popen[bytes]:
    """Start a module in its own session, so that a terminal's signals do not reach it."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "cwd": "/", **options}
    return subprocess.Popen(command(module, *arguments), pass_fds=fds, start_new_session=True, **options)


def spawn_daemon(
    layout: Layout, connection: Sequence[int] = (), lock: int | None = None, **options: Any
) -> subprocess.Popen[bytes] | None:
    """Start a daemon in the background, unless one runs. It is born holding the lock, so there is only one."""
    if lock is None and (lock := try_lock(layout.daemon_lock)) is None:
        return None
    try:
        return spawn("gitfs.daemon", layout.root, lock, *connection, fds=[lock, *connection], **options)
    finally:
        os.close(lock)


def raise_file_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20), hard))


def rotate_log(path: Path) -> None:
    """Copy and truncate, since every process of ours holds the log open."""
    with contextlib.suppress(OSError):
        if path.stat().st_size > MAX_LOG:
            subprocess.run(["cp", "--", str(path), f"{path}.1"], check=False)
            os.truncate(path, 0)
