"""A real systemd, booted in a container that has this machine's programs and none of its services or settings."""

import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support import eventually, run, write

USER = 48200
_FILES = {
    "etc/os-release": "ID=gitfs-test\n",
    "etc/machine-id": "0123456789abcdef0123456789abcdef\n",
    "etc/mtab": ("link", "../proc/self/mounts"),
    "etc/passwd": f"root:x:0:0::/:/bin/sh\nrollout:x:{USER}:{USER}::/home/rollout:/bin/sh\n",
    "etc/group": f"root:x:0:\nrollout:x:{USER}:\ntrainers:x:{USER + 1}:rollout\n",
    "etc/systemd/system/bare.target": "[Unit]\nWants=systemd-journald.socket systemd-journald.service\n",
    # What a service waits for by default would start every unit that the machine's packages ship.
    "etc/systemd/system/sysinit.target": "[Unit]\nDefaultDependencies=no\n",
    "etc/systemd/system/user@.service": (
        "[Service]\nType=notify\nUser=%i\nDelegate=yes\nRuntimeDirectory=user/%i\n"
        "Environment=XDG_RUNTIME_DIR=/run/user/%i\nExecStart=/usr/lib/systemd/systemd --user\n"
    ),
}


class Booted:
    def __init__(self, init: int, *become: str):
        self.init = init
        self.prefix = ["nsenter", f"--target={init}", "--all", "env", "-i", "PATH=/usr/bin:/usr/sbin", *become]

    def run(self, *command, **options) -> str:
        return os.fsdecode(run(*self.prefix, *command, **options).stdout).strip()

    def as_user(self) -> "Booted":
        env = ["HOME=/home/rollout", f"XDG_RUNTIME_DIR=/run/user/{USER}"]
        return Booted(self.init, *env, "setpriv", f"--reuid={USER}", f"--regid={USER}", "--init-groups")


@contextlib.contextmanager
def _cgroup(name: str):
    """A command prefix that gives the container a control group of its own to fill."""
    groups = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        unified = "unified" if os.path.isdir("/sys/fs/cgroup/unified") else ""
        if (hierarchy := {"": unified, "name=systemd": "systemd"}.get(controllers)) is not None:
            groups.append(Path("/sys/fs/cgroup", hierarchy, path.lstrip("/"), name))
    run("mkdir", *groups)
    try:
        joins = (f"echo $$ >{shlex.quote(str(group))}/cgroup.procs" for group in groups)
        yield ["sh", "-ec", "; ".join([*joins, 'exec "$@"']), "-"]
    finally:
        run("find", *groups, "-depth", "-type", "d", "-delete", check=False)


@contextlib.contextmanager
def booted(folder: Path, shared: Path):
    """`shared` is visible inside, at the same path."""
    write(folder, _FILES | {name: ("link", f"usr/{name}") for name in ("bin", "sbin", "lib", "lib64")})
    folder.chmod(0o755)
    (folder / "usr").mkdir()
    (folder / "root").mkdir(0o755)  # Python may be in it
    (folder / "home/rollout").mkdir(parents=True)
    os.chown(folder / "home/rollout", USER, USER)
    (empty := folder / "empty").mkdir()
    programs = {"/usr", "/etc/ssl/certs", sys.prefix, os.path.realpath(sys.base_prefix), str(Path(__file__).parents[2])}
    wants = [path for path in Path("/usr/lib/systemd/system").glob("*.wants") if path.is_dir()]
    name = f"gitfs-{os.urandom(4).hex()}"
    command = [
        *("systemd-nspawn", "--quiet", f"--directory={folder}", "--register=no", "--keep-unit", "--console=passive"),
        *("--private-network", "--link-journal=no", "--resolv-conf=off", "--timezone=off", "--settings=no"),
        *("--kill-signal=SIGKILL", f"--machine={name}"),
        *(f"--bind-ro={path}" for path in sorted(programs)),
        *(f"--bind-ro={empty}:{path}" for path in wants),
        f"--bind={shared}",
        *("--", "/usr/lib/systemd/systemd", "--unit=bare.target"),
    ]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with _cgroup(name) as prefix, subprocess.Popen([*prefix, *command], **streams) as container:

        def init():
            assert container.poll() is None, container.stderr.read()
            with contextlib.suppress(OSError):
                for pid in Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text().split():
                    if os.path.exists(f"/proc/{pid}/root/run/systemd/journal/stdout"):
                        return Booted(int(pid))
            return None

        machine = None
        try:
            machine = eventually(init, 60)
            machine.run("mknod", "-m", "666", "/dev/fuse", "c", "10", "229")
            yield machine
        except Exception:
            if machine:
                print(machine.run("journalctl", "--lines=60", "--output=cat", check=False))
            raise
        finally:
            container.terminate()
