"""The control socket: a thread for each request, and limits that keep one caller from hurting another."""

import contextlib
import inspect
import select
import socket
import threading
import time
import traceback
import types
import typing
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from gitfs import protocol
from gitfs.daemon.caller import Caller
from gitfs.daemon.metrics import Timings
from gitfs.errors import Busy, GitfsError, InvalidInput, from_os_error
from gitfs.logs import log
from gitfs.names import redact

REQUEST_WITHIN = 5.0
SEND_WITHIN = 60.0
CONNECTIONS_PER_USER = 4096


def _matches(value: Any, kind: Any) -> bool:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return any(_matches(value, option) for option in inner)
    if origin is list:
        return isinstance(value, list) and all(_matches(item, inner[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(
            _matches(key, str) and _matches(item, inner[1]) for key, item in value.items()
        )
    if kind is str and isinstance(value, str):
        try:
            return b"\0" not in value.encode(errors="surrogateescape")
        except UnicodeError:
            return False
    if kind is float:
        return type(value) in (int, float) and abs(value) < 2**63
    return type(value) is kind and (kind is not int or abs(value) < 2**63)


class Operation:
    """A handler whose annotations are the schema of its request. One named `payload` gets the raw bytes."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler
        _, *parameters = inspect.signature(handler).parameters.values()
        self._types = {parameter.name: parameter.annotation for parameter in parameters}
        self._takes_payload = bool(self._types.pop("payload", None))
        self._required = {p.name for p in parameters if p.default is p.empty} - {"payload"}

    def __call__(self, caller: Caller, arguments: Any, payload: bytes) -> Any:
        if not isinstance(arguments, dict) or not self._required <= arguments.keys():
            raise InvalidInput("the request lacks an argument; use gitfs.Client")
        for name, value in arguments.items():
            if name not in self._types:
                raise InvalidInput(f"the daemon does not know {name[:80]!r}; run `gitfs daemon restart`")
            if not _matches(value, self._types[name]):
                raise InvalidInput(f"{name} has the wrong type, or holds a NUL; see help(gitfs.Client)")
        return self._handler(caller, **arguments, **({"payload": payload} if self._takes_payload else {}))


class Server:
    def __init__(self, listener: socket.socket, handlers: Mapping[str, Callable[..., Any]], timings: Timings) -> None:
        self._listener = listener
        self._operations = {name: Operation(handler) for name, handler in handlers.items()}
        self._timings = timings
        self._open: Counter[int] = Counter()
        self._changed = threading.Condition()

    def serve(self, until: int, every: float, tick: Callable[[], None]) -> None:
        """Serve until the descriptor `until` is readable."""
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        poller.register(until, select.POLLIN)
        while until not in (ready := dict(poller.poll(every * 1000))):
            tick()
            if ready:
                try:
                    self._accept()
                except (OSError, RuntimeError) as error:  # out of descriptors or threads, for now
                    log("warning", "cannot take a connection", why=error)
                    time.sleep(0.05)

    def wait_until_quiet(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._open.total(), seconds)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()

        def send(message: dict[str, Any], payload: bytes) -> None:
            connection.settimeout(None if "chunk" in message else SEND_WITHIN)  # a pager reads slowly
            connection.sendall(protocol.encode(message, payload))

        caller = Caller.of(connection, send)
        with self._changed:
            if self._open[caller.uid] >= CONNECTIONS_PER_USER:
                with connection:
                    send(protocol.describe_error(Busy("you have too many requests open; wait for some")), b"")
                return
            threading.Thread(target=self._handle, args=[caller], daemon=True).start()
            self._open[caller.uid] += 1

    def _handle(self, caller: Caller) -> None:
        try:
            with caller.connection, contextlib.suppress(OSError):  # the caller has gone
                try:
                    request, payload = protocol.receive(caller.connection, time.monotonic() + REQUEST_WITHIN)
                    result = self._run(caller, request, payload)
                except TimeoutError:
                    caller.send(protocol.describe_error(InvalidInput("the request stalled; send it whole")), b"")
                except GitfsError as error:
                    caller.send(protocol.describe_error(error), b"")
                else:
                    raw = isinstance(result, bytes)
                    caller.send({"result": None if raw else result, "raw": raw}, result if raw else b"")
        finally:
            with self._changed:
                self._open[caller.uid] -= 1
                self._changed.notify_all()

    def _run(self, caller: Caller, request: dict[str, Any], payload: bytes) -> Any:
        name, start = request.get("op"), time.monotonic()
        if not isinstance(name, str) or name not in self._operations:
            raise InvalidInput("the daemon does not know this request; run `gitfs daemon restart`")
        try:
            return self._operations[name](caller, request.get("args", {}), payload)
        except GitfsError:
            raise
        except ConnectionError:
            raise
        except OSError as error:
            log("warning", "request failed", op=name, why=redact(str(error)))
            raise from_os_error(error) from None
        except Exception as error:
            log("error", "request crashed", op=name, trace=redact(traceback.format_exc()))
            raise GitfsError(f"internal error ({type(error).__name__}); report it with the daemon's log") from None
        finally:
            self._timings.add(name, time.monotonic() - start)
