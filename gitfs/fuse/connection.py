"""Mounting and unmounting the FUSE file system itself."""

import contextlib
import os
import select
import socket
import subprocess
from pathlib import Path

from gitfs import linux
from gitfs.errors import HostError
from gitfs.fuse import board
from gitfs.fuse.wire import MAX_READ


def _mount_with_helper(path: Path) -> int:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            options = f"ro,nosuid,nodev,fsname=gitfs,subtype=gitfs,max_read={MAX_READ}"
            result = subprocess.run(
                ["env", f"_FUSE_COMMFD={theirs.fileno()}", "fusermount3", "-o", options, "--", path],
                pass_fds=[theirs.fileno()],
                capture_output=True,
            )
        if fds := socket.recv_fds(ours, 1, 1)[1]:
            os.set_inheritable(fds[0], False)
            return fds[0]
    why = " ".join(os.fsdecode(result.stderr).split())
    raise HostError(f"cannot mount FUSE ({why}); install fuse3, or give this container CAP_SYS_ADMIN")


def mount(path: Path) -> list[int]:
    """A new connection: /dev/fuse, the node table and the board. The mount lives while anyone holds them."""
    path.mkdir(exist_ok=True)
    fuse = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={fuse},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()},max_read={MAX_READ}"
    try:
        linux.mount("gitfs", path, "fuse.gitfs", linux.MS_RDONLY | linux.MS_NOSUID | linux.MS_NODEV, options)
    except PermissionError:
        os.close(fuse)
        fuse = _mount_with_helper(path)
    os.set_blocking(fuse, False)
    return [fuse, os.memfd_create("gitfs-table"), board.create()]


def is_mounted(path: Path) -> bool:
    try:
        return linux.is_mount_point(path)
    except FileNotFoundError:
        return False


def is_alive(fuse: int) -> bool:
    poller = select.poll()
    poller.register(fuse, select.POLLERR)
    return not poller.poll(0)


def unmount(path: Path) -> None:
    """End the connection, which frees whoever still waits on it, and take the mount away."""
    while is_mounted(path):
        try:
            linux.umount(path, linux.MNT_FORCE | linux.MNT_DETACH)
        except PermissionError:
            for found in linux.mounts():
                if found.path == str(path):
                    with contextlib.suppress(OSError):
                        Path(f"/sys/fs/fuse/connections/{found.minor}/abort").write_text("1")
            if complaint := linux.fusermount("-uz", path):
                raise HostError(f"{complaint}; unmount it as root") from None
