"""Opening what a sandbox made, while it may still be changing it: no symlink followed, no FIFO waited on."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from gitfs.errors import InvalidInput
from gitfs.files import fd_path, opened
from gitfs.store.repo import MAX_DEPTH


@contextlib.contextmanager
def _open_kind(parent: int, name: str | bytes, kind: int) -> Iterator[int]:
    """What is no longer of the kind that was listed counts as gone."""
    with opened(name, os.O_PATH | os.O_NOFOLLOW, parent) as handle:
        if stat.S_IFMT(os.fstat(handle).st_mode) != kind:
            raise FileNotFoundError(errno.ENOENT, "it changed while it was being read", name)
        try:
            fd = os.open(fd_path(handle), os.O_RDONLY | os.O_NONBLOCK)
        except PermissionError:
            raise InvalidInput(f"{os.fsdecode(name)!r} in the sandbox is unreadable; chmod u+r it") from None
    try:
        yield fd
    finally:
        os.close(fd)


def open_regular(parent: int, name: str | bytes) -> contextlib.AbstractContextManager[int]:
    return _open_kind(parent, name, stat.S_IFREG)


def open_directory(parent: int, name: str | bytes) -> contextlib.AbstractContextManager[int]:
    return _open_kind(parent, name, stat.S_IFDIR)


def names(directory: int) -> list[bytes]:
    return [os.fsencode(name) for name in os.listdir(directory)]


def lstat(parent: int, name: bytes) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=parent, follow_symlinks=False)
    except FileNotFoundError:
        return None


def check_depth(path: bytes) -> None:
    if path.count(b"/") > MAX_DEPTH:
        top = os.fsdecode(path.partition(b"/")[0])
        raise InvalidInput(f"{top!r} nests over {MAX_DEPTH} directories deep; remove it")
