"""Writing git's index file, version 2 (see `git help gitformat-index`)."""

import hashlib
import struct
from collections.abc import Iterable
from typing import NamedTuple

_ENTRY = struct.Struct(">10I20sH")


class IndexEntry(NamedTuple):
    path: bytes
    mode: int
    oid: bytes
    size: int = 0
    mtime: int = 0
    inode: int = 0
    uid: int = 0
    gid: int = 0


def cached_tree(name: bytes, oid: bytes, entries: int, subtrees: list[bytes]) -> bytes:
    """One directory of the TREE extension, which lets git compare the index with HEAD at a glance."""
    return b"%b\0%d %d\n%b%b" % (name, entries, len(subtrees), oid, b"".join(subtrees))


def encode(entries: Iterable[IndexEntry], trees: bytes = b"") -> bytes:
    parts = []
    for path, mode, oid, size, mtime, inode, uid, gid in sorted(entries):
        stat = (mtime, 0, mtime, 0, 0, inode & 0xFFFFFFFF, mode, uid, gid, size & 0xFFFFFFFF)
        padding = bytes(8 - (_ENTRY.size + len(path)) % 8)
        parts.append(_ENTRY.pack(*stat, oid, min(len(path), 0xFFF)) + path + padding)
    data = struct.pack(">4sII", b"DIRC", 2, len(parts)) + b"".join(parts)
    if trees:
        data += struct.pack(">4sI", b"TREE", len(trees)) + trees
    return data + hashlib.sha1(data, usedforsecurity=False).digest()
