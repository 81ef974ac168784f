"""One JSON object a line on stderr, and a dump of every thread's stack on SIGUSR1."""

import contextlib
import faulthandler
import json
import os
import signal
import time

_role = "client"


def start(role: str) -> None:
    global _role
    _role = role
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=True)


def log(level: str, event: str, **fields: object) -> None:
    line = {"time": round(time.time(), 3), "level": level, "role": _role, "pid": os.getpid(), "event": event}
    with contextlib.suppress(OSError):  # a full disk must not stop the work that is being logged
        os.write(2, json.dumps(line | fields, default=str).encode() + b"\n")
