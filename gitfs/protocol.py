"""The control protocol: on one connection, one request, then any progress and chunks, then one answer.

A frame is a header (magic, two lengths), a JSON object, and a payload of raw bytes.
"""

import contextlib
import json
import os
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gitfs import errors
from gitfs.files import fd_path, opened

MAGIC = b"gfs1"
MAX_MESSAGE = 4 << 20
MAX_PAYLOAD = 64 << 20
_HEADER = struct.Struct(">4sIQ")


def encode(message: dict[str, Any], payload: bytes = b"") -> bytes:
    text = json.dumps(message).encode()
    return _HEADER.pack(MAGIC, len(text), len(payload)) + text + payload


def _receive(connection: socket.socket, size: int, deadline: float | None) -> bytes:
    parts = []
    while size:
        if deadline:
            connection.settimeout(max(0.001, deadline - time.monotonic()))
        if not (part := connection.recv(min(size, 1 << 20))):
            raise ConnectionResetError("the connection ended early")
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def check_size(message: int, payload: int) -> None:
    if message > MAX_MESSAGE or payload > MAX_PAYLOAD:
        raise errors.InvalidInput("the request is over the limit of 4 MiB, or its patch over 64 MiB; send less")


def receive(connection: socket.socket, deadline: float | None = None) -> tuple[dict[str, Any], bytes]:
    """One frame. With a `deadline` the peer is not trusted, and its sizes are checked before it is read."""
    magic, length, payload = _HEADER.unpack(_receive(connection, _HEADER.size, deadline))
    if magic != MAGIC:
        raise errors.InvalidInput("the peer speaks another protocol; use one version of gitfs at both ends")
    if deadline:
        check_size(length, payload)
    try:
        message = json.loads(_receive(connection, length, deadline))
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise errors.InvalidInput("the request is not a JSON object; use gitfs.Client")
    return message, _receive(connection, payload, deadline)


def describe_error(error: errors.GitfsError) -> dict[str, Any]:
    public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return {"error": public.__name__, "message": str(error).replace("\n", " ")}


def rebuild_error(message: dict[str, Any]) -> errors.GitfsError:
    kind: type[errors.GitfsError] = getattr(errors, message["error"], errors.GitfsError)
    return kind(message["message"])


@contextlib.contextmanager
def address(path: Path) -> Iterator[str]:
    """A socket's path in a form that fits in the 108 bytes allowed, however deep the root is."""
    with opened(path.parent, os.O_PATH) as folder:
        yield f"{fd_path(folder)}/{path.name}"


def connect(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with address(path) as short:
            connection.connect(short)
    except BaseException:
        connection.close()
        raise
    return connection


def listen(path: Path, group: int | None = None) -> socket.socket:
    """Replace any socket at `path` with one that only we, and `group`, can reach."""
    listener, fresh = socket.socket(socket.AF_UNIX), path.with_name(f".{path.name}")
    fresh.unlink(missing_ok=True)
    with address(fresh) as short:
        listener.bind(short)
    if group is not None:
        os.chown(fresh, -1, group)
    fresh.chmod(0o600 if group is None else 0o660)
    listener.listen(socket.SOMAXCONN)
    os.rename(fresh, path)
    return listener
