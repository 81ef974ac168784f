"""The daemon's life: start, serve, then stop or hand over."""

import contextlib
import grp
import os
import signal
import socket
from collections.abc import MutableMapping, Sequence

from gitfs import linux, logs, protocol
from gitfs.config import Settings
from gitfs.daemon.supervisor import Supervisor
from gitfs.daemon.systemd import Systemd
from gitfs.errors import HostError, InvalidInput
from gitfs.files import read_record, write_atomically, write_record
from gitfs.layout import Layout
from gitfs.processes import command, raise_file_limit, spawn_daemon

RENEW, FOREGROUND = "GITFS_INTERNAL_RENEW", "GITFS_INTERNAL_FOREGROUND"


def _group(name: str | None) -> int | None:
    try:
        return None if name is None else int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except KeyError:
        raise InvalidInput(f"there is no group {name!r}; run `groupadd`, or change the group setting") from None


def _prepare(layout: Layout, settings: Settings) -> None:
    if layout.format.exists():
        read_record(layout.format)
    else:
        write_atomically(layout.salt, os.urandom(16))
        write_record(layout.format, {})
    (settings.store or layout.store).mkdir(parents=True, exist_ok=True)
    if settings.group and os.geteuid():
        raise HostError("only a root daemon can serve a group; drop the group setting")


def run(settings: Settings, lock: int, inherited: Sequence[int], env: MutableMapping[str, str]) -> None:
    """Serve until told to end. The caller holds the daemon's lock, and `env` is the process's own."""
    logs.start("daemon")
    layout, systemd = Layout(settings.root), Systemd(env)
    renew, foreground = bool(env.pop(RENEW, "")), bool(env.pop(FOREGROUND, ""))
    os.set_inheritable(lock, False)
    os.umask(0o022)
    os.chdir("/")
    raise_file_limit()
    with contextlib.suppress(OSError):
        os.pwrite(lock, f"{os.getpid():<10}".encode(), 0)
    _prepare(layout, settings)
    group = _group(settings.group)
    store = settings.store or layout.store
    supervisor = Supervisor(layout, store, settings.workers, inherited or systemd.stored, revive=not systemd.present)
    try:
        systemd.store(supervisor.fds)
        ending = _serve(settings, supervisor, systemd, group, renew)
    except BaseException:
        if supervisor.is_new and not any(layout.records.iterdir()):
            supervisor.stop()
        raise
    if ending == "restart":
        env = {**env, RENEW: "1"}
        if not foreground:
            spawn_daemon(layout, supervisor.fds, lock, env=env)
        else:  # whoever started us knows us by this pid
            for fd in (lock, *supervisor.fds):
                os.set_inheritable(fd, True)
            arguments = command("gitfs.daemon", layout.root, lock, *supervisor.fds)
            os.execve(arguments[0], arguments, {**env, **systemd.variables, FOREGROUND: "1"})
    os._exit(0)  # requests that are still running are retried by their clients


def _serve(settings: Settings, supervisor: Supervisor, systemd: Systemd, group: int | None, renew: bool) -> str:
    layout, endings = Layout(settings.root), []
    woken, wake = socket.socketpair()

    def end(how: str) -> None:
        endings.append(how)
        layout.socket.unlink(missing_ok=True)  # from now on, clients wait for the next daemon
        wake.send(b".")

    supervisor.start(renew, lost=lambda: end("stop"))
    # Imported only now, so that the keeper and the workers start meanwhile.
    from gitfs.daemon import api
    from gitfs.daemon.server import Server
    from gitfs.daemon.services import Services

    def check_root() -> None:
        if not endings and not (layout.format.exists() and supervisor.is_alive):
            logs.log("error", "the root or its FUSE mount was removed")
            end("stop")

    services = Services(settings, supervisor)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: end("signal"))
    services.start(check_root)
    with protocol.listen(layout.socket, group) as listener:
        server = Server(listener, api.handlers(services, end), services.timings)
        logs.log("info", "ready", root=layout.root, backend=services.sandboxes.backend.name)
        with contextlib.suppress(OSError):  # a full disk
            layout.running.write_text(f"{'systemd' if systemd.present else 'keeper'} {linux.boot_id()}")
        systemd.notify("READY=1")
        server.serve(woken.fileno(), 1, systemd.feed_watchdog)
    layout.socket.unlink(missing_ok=True)
    ending = endings[0]
    if ending == "signal":
        ending = "leave" if systemd.present and not systemd.is_stopping_for_good() else "stop"
    logs.log("info", "ending", how=ending)
    server.wait_until_quiet(2)
    services.pause()
    if ending == "stop":
        systemd.notify("STOPPING=1")
        layout.running.unlink(missing_ok=True)
        services.sandboxes.unmount_all()
        supervisor.stop()
        systemd.store([])
    return ending
