"""The little of the FUSE protocol that the keeper speaks (see the kernel's include/uapi/linux/fuse.h)."""

import errno
import struct
from typing import NamedTuple

ROOT = 1
LOOKUP, FORGET, GETATTR, READLINK, READ, STATFS, INIT = 1, 2, 3, 5, 15, 17, 26
INTERRUPT, DESTROY, BATCH_FORGET, READDIRPLUS = 36, 38, 42, 44
MAX_READ = 128 << 10  # a reply must fit in a socket's default buffer

_REQUEST = struct.Struct("<IIQQIIII")
_REPLY = struct.Struct("<IiQ")
_READ = struct.Struct("<QQI")
_ENTRY = struct.Struct("<136xQI4x")  # fuse_entry_out, then fuse_dirent
_LARGEST_ENTRY = _ENTRY.size + 256
# The shortest body that each relayed request can have.
_RELAYED = {LOOKUP: 2, GETATTR: 16, READLINK: 0, READ: 40, READDIRPLUS: 40}
_UNANSWERED = (FORGET, BATCH_FORGET, INTERRUPT)

# ASYNC_READ, EXPORT_SUPPORT, DO_READDIRPLUS, PARALLEL_DIROPS and CACHE_SYMLINKS. Without AUTO_INVAL_DATA
# the kernel never asks whether cached data is stale; without the splice flags libfuse can use a socket.
_FLAGS = 1 << 0 | 1 << 4 | 1 << 13 | 1 << 18 | 1 << 23
_MINOR = 31


class Malformed(ValueError):
    pass


class Request(NamedTuple):
    opcode: int
    unique: int
    node: int
    pid: int
    data: bytes  # as a worker is to get it
    offset: int
    size: int

    @property
    def relayed(self) -> bool:
        return self.opcode in _RELAYED


def parse_request(data: bytes) -> Request:
    if len(data) < _REQUEST.size:
        raise Malformed("a request is shorter than its header")
    length, opcode, unique, node, _, _, pid, _ = _REQUEST.unpack_from(data)
    if length != len(data) or length < 40 + _RELAYED.get(opcode, 16 if opcode == INIT else 0):
        raise Malformed(f"request {opcode} has the wrong length")
    offset = size = 0
    if opcode in (READ, READDIRPLUS):
        # With no OPEN the handle is 0, and pyfuse3 passes on only the handle: make it the node id.
        data = data[:40] + data[16:24] + data[48:]
        _, offset, size = _READ.unpack_from(data, 40)
    elif opcode == LOOKUP and data[-1]:
        raise Malformed("a name has no end")
    return Request(opcode, unique, node, pid, data, offset, size)


def parse_reply(data: bytes | memoryview) -> int:
    """The id of the request that this answers."""
    if len(data) < _REPLY.size:
        raise Malformed("a reply is shorter than its header")
    length, error, unique = _REPLY.unpack_from(data)
    if length != len(data) or not -512 < error <= 0:
        raise Malformed("a reply has a wrong length or error")
    return int(unique)


def end_of_listing(request: Request, data: bytes | memoryview) -> int | None:
    """The offset of the last entry, if this READDIRPLUS reply had room for more and so was the last."""
    if len(data) - _REPLY.size + _LARGEST_ENTRY > request.size:
        return None
    position, offset = _REPLY.size, None
    while position + _ENTRY.size <= len(data):
        offset, length = _ENTRY.unpack_from(data, position)
        position += _ENTRY.size + (length + 7 & ~7)
    return offset


def reply(unique: int, body: bytes = b"", error: int = 0) -> bytes:
    return _REPLY.pack(_REPLY.size + len(body), -error, unique) + body


def own_answer(request: Request) -> bytes | None:
    """The reply to a request that needs no worker. ENOSYS tells the kernel never to ask again."""
    if request.opcode in _UNANSWERED:
        return None
    if request.opcode == INIT:
        _, minor, _, offered = struct.unpack_from("<IIII", request.data, 40)
        limits = (256, 192, 4096, 1, MAX_READ // 4096)  # background, congestion, write, time step, pages
        body = struct.pack("<IIIIHHIIH34x", 7, min(minor, _MINOR), MAX_READ, offered & _FLAGS, *limits)
        return reply(request.unique, body)
    if request.opcode == STATFS:  # the overlay refuses a lower without it
        return reply(request.unique, struct.pack("<40xIII28x", 4096, 255, 4096))
    return reply(request.unique, error=0 if request.opcode == DESTROY else errno.ENOSYS)


def _request(opcode: int, body: bytes) -> bytes:
    # The kernel numbers its requests evenly, so a reply to number 1 is one to the keeper.
    return _REQUEST.pack(_REQUEST.size + len(body), opcode, 1, ROOT, 0, 0, 0, 0) + body


def _notice(code: int, body: bytes = b"") -> bytes:
    return _REPLY.pack(_REPLY.size + len(body), code, 0) + body


def drop_entry(parent: int, name: bytes) -> bytes:
    return _notice(3, struct.pack("<QI4x", parent, len(name)) + name + b"\0")


WORKER_INIT = _request(INIT, struct.pack("<IIII", 7, _MINOR, MAX_READ, _FLAGS))
PING = _request(GETATTR, bytes(16))
RESEND = _notice(7)
