"""Writing git's index file, version 2 or 3 (see `git help gitformat-index`)."""

import hashlib
import struct
from collections.abc import Iterable
from typing import NamedTuple

_ENTRY = struct.Struct(">10I20sH")
_EXTENDED, _INTENT_TO_ADD = 0x4000, b"\x20\0"
_EMPTY_BLOB = bytes.fromhex("e69de29bb2d1d6434b8b29ae775ad8c2e48c5391")


class IndexEntry(NamedTuple):
    path: bytes
    mode: int
    oid: bytes
    size: int = 0
    mtime: int = 0
    inode: int = 0
    uid: int = 0
    gid: int = 0
    extended: bytes = b""


def intent_to_add(path: bytes) -> IndexEntry:
    """As `git add -N` leaves it: `git diff` shows the file as new."""
    return IndexEntry(path, 0o100644, _EMPTY_BLOB, extended=_INTENT_TO_ADD)


def cached_tree(name: bytes, oid: bytes, entries: int, subtrees: list[bytes]) -> bytes:
    """One directory of the TREE extension, which lets git compare the index with HEAD at a glance."""
    return b"%b\0%d %d\n%b%b" % (name, entries, len(subtrees), oid, b"".join(subtrees))


def encode(entries: Iterable[IndexEntry], trees: bytes = b"") -> bytes:
    parts, version = [], 2
    for path, mode, oid, size, mtime, inode, uid, gid, extended in sorted(entries):
        stat = (mtime, 0, mtime, 0, 0, inode & 0xFFFFFFFF, mode, uid, gid, size & 0xFFFFFFFF)
        flags = min(len(path), 0xFFF)
        if extended:
            flags, path, version = flags | _EXTENDED, extended + path, 3
        parts.append(_ENTRY.pack(*stat, oid, flags) + path + bytes(8 - (_ENTRY.size + len(path)) % 8))
    data = struct.pack(">4sII", b"DIRC", version, len(parts)) + b"".join(parts)
    if trees:
        data += struct.pack(">4sI", b"TREE", len(trees)) + trees
    return data + hashlib.sha1(data, usedforsecurity=False).digest()
