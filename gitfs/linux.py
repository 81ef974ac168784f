"""System calls and /proc files that the standard library does not wrap."""

import contextlib
import ctypes
import mmap
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from gitfs.files import opened, read_small

MS_RDONLY, MS_NOSUID, MS_NODEV = 1, 2, 4
MNT_FORCE, MNT_DETACH, UMOUNT_NOFOLLOW = 1, 2, 8
CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
# These calls have one number on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _QUOTACTL_FD = 428, 429, 443
_AT_FDCWD = -100

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p


def check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def mount(source: str, target: str | Path, kind: str, flags: int, options: str) -> None:
    arguments = (source.encode(), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags))
    check(libc.mount(*arguments, os.fsencode(options)))


def umount(target: str | Path, flags: int = 0) -> None:
    check(libc.umount2(os.fsencode(target), flags))


def fusermount(flags: str, path: str | Path) -> str:
    """Unmount without root. Returns the complaint, if there is one."""
    result = subprocess.run(["fusermount3", flags, "--", path], capture_output=True)
    return (os.fsdecode(result.stderr).strip() or "fusermount3 failed") if result.returncode else ""


def clone_mount(fd: int) -> int:
    """A descriptor that keeps the mount's file system alive without making the mount busy."""
    clone, empty_path = 1, 0x1000
    return check(libc.syscall(_OPEN_TREE, fd, b"", clone | empty_path | os.O_CLOEXEC))


def attach_mount(clone: int, target: str) -> None:
    from_empty_path = 4
    check(libc.syscall(_MOVE_MOUNT, clone, b"", _AT_FDCWD, os.fsencode(target), from_empty_path))


def quotactl(fd: int, command: int, identifier: int, block: bytes) -> None:
    buffer = ctypes.create_string_buffer(block)
    check(libc.syscall(_QUOTACTL_FD, fd, ctypes.c_uint(command), ctypes.c_uint(identifier), buffer))


def is_cached(fd: int) -> bool:
    """Whether the file's first page is in the page cache."""
    length = ctypes.c_size_t(1)
    address = ctypes.c_void_p(libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, fd, ctypes.c_long(0)))
    state = ctypes.create_string_buffer(1)
    failed = libc.mincore(address, length, state)
    libc.munmap(address, length)
    return not failed and bool(state.raw[0] & 1)


class Mount(NamedTuple):
    id: int
    minor: int
    path: str
    kind: str
    source: str
    shared: bool  # its copies in other namespaces follow it


def mounts(pid: int | str = "self") -> list[Mount]:
    found = []
    for line in Path(f"/proc/{pid}/mountinfo").read_bytes().split(b"\n")[:-1]:
        before, _, after = line.partition(b" - ")
        fields, (kind, source, _) = before.split(b" "), after.split(b" ", 2)
        path = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), fields[4])
        numbers = int(fields[0]), int(fields[2].partition(b":")[2])
        shared = any(field.startswith(b"shared:") for field in fields[6:])
        found.append(Mount(*numbers, os.fsdecode(path), kind.decode(), os.fsdecode(source), shared))
    return found


def mount_id(fd: int) -> int:
    """Which mount a descriptor is on. Unlike fstat, this asks nothing of a file system that may be dead."""
    return int(read_small(f"/proc/self/fdinfo/{fd}").partition(b"mnt_id:")[2].split()[0])


def is_mount_point(path: str | Path) -> bool:
    with opened(path, os.O_PATH) as inner, opened(os.path.dirname(path), os.O_PATH) as outer:
        return mount_id(inner) != mount_id(outer)


def foreign_holder(source: str) -> int | None:
    """A process in another mount namespace that has the file system `source` bound, or is using it.

    A namespace that has our views too began as a copy of ours, as every container does for a moment, and got
    one mount of each sandbox without asking for it.
    """
    inherited: dict[str, list[str]] = {os.readlink("/proc/self/ns/mnt"): []}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if (namespace := os.readlink(f"/proc/{pid}/ns/mnt")) not in inherited:
                table = mounts(pid)
                paths = [mount.path for mount in table if mount.source == source]
                if len(paths) > any(mount.kind == "fuse.gitfs" for mount in table):
                    return int(pid)
                inherited[namespace] = paths
            if any(_is_using(pid, path) for path in inherited[namespace]):
                return int(pid)
    return None


def _is_using(pid: str, folder: str) -> bool:
    for link in ("cwd", *(f"fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd"))):
        with contextlib.suppress(OSError):
            if f"{os.readlink(f'/proc/{pid}/{link}')}/".startswith(f"{folder}/"):
                return True
    return False


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def start_time(pid: int) -> int | None:
    """When a process started, in ticks since boot; None once it has ended."""
    try:
        fields = read_small(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    # A process whose first thread has exited shows as a zombie while its other threads run.
    return None if fields[0] in b"ZX" and int(fields[17]) <= 1 else int(fields[19])
