"""Running a command as if we were not in between: it gets our terminal and signals, and we its status."""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

_PASSED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_JOB_CONTROL = {signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH}
_SI_KERNEL = 0x80  # as the terminal's signals are sent


def run(argv: Sequence[str], runtime: str | None, env: Mapping[str, str], prepare: Callable[[], None]) -> int:
    """The status as a shell gives it. `prepare` runs in the child. Raises OSError if the command cannot start.

    The signals stay blocked afterwards, so that a second Ctrl-C cannot cut the release short.
    """
    # bubblewrap passes no signal on, and dies of any. So it is kept from the terminal's, and we go around it.
    around = runtime == "bubblewrap"
    numbers = {n for n in _PASSED | (_JOB_CONTROL if around else set()) if signal.getsignal(n) != signal.SIG_IGN}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*numbers, signal.SIGCHLD})

    def in_child() -> None:
        prepare()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    process = subprocess.Popen(argv, env=env, preexec_fn=in_child, close_fds=bool(runtime), start_new_session=around)

    def pass_on(number: int, from_terminal: bool = False) -> None:
        if around:
            _pass_into_bubblewrap(process, number, from_terminal)
        elif not from_terminal or (number == signal.SIGHUP and os.getsid(0) == os.getpid()):
            process.send_signal(number)  # else the terminal has sent it to our whole process group

    for number in numbers:  # a library's thread, which has not blocked them, may be given one
        signal.signal(number, lambda number, _: pass_on(number))
    # The other runtimes would leave their container running if they were killed outright.
    with _if_we_die(process.pid, "KILL" if around or not runtime else "TERM"):
        while (status := process.poll()) is None:
            if (got := signal.sigtimedwait({*numbers, signal.SIGCHLD}, 1)) and got.si_signo in numbers:
                pass_on(got.si_signo, got.si_code == _SI_KERNEL)
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)
    return status if status >= 0 else 128 - status


@contextlib.contextmanager
def _if_we_die(pid: int, name: str) -> Iterator[None]:
    """The kernel's own parent-death signal is lost when a command changes its user, or execs from a thread."""
    script = ["/bin/sh", "-c", f"read _ || kill -s {name} {pid}"]
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(script, stdin=pipe, stdout=nowhere, stderr=nowhere, start_new_session=True) as watcher:
        yield
        watcher.communicate(b"\n")


def _pass_into_bubblewrap(bubblewrap: subprocess.Popen[bytes], number: int, from_terminal: bool) -> None:
    with contextlib.suppress(ProcessLookupError):
        if (pid := _command_of(bubblewrap.pid)) is None:
            bubblewrap.send_signal(number)
        elif number == signal.SIGTSTP:  # which the kernel drops in a group that has no terminal
            os.killpg(os.getpgid(pid), signal.SIGSTOP)
        elif from_terminal or number == signal.SIGCONT:
            os.killpg(os.getpgid(pid), number)
        else:
            os.kill(pid, number)
    if number == signal.SIGTSTP:
        os.kill(os.getpid(), signal.SIGSTOP)


def _command_of(bubblewrap: int) -> int | None:
    """Its child is process 1 of the container, and the command is process 2."""
    parents, seconds = {}, []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{pid}/status").read_bytes()
            parents[pid] = int(status.partition(b"\nPPid:")[2].split()[0])
            if re.search(rb"\nNSpid:.*\t2\n", status):
                seconds.append(pid)
    return next((pid for pid in seconds if parents.get(parents[pid]) == bubblewrap), None)
