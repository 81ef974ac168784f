"""Running `git fetch` as the caller would: their environment, their credentials, their rights."""

import os
import re
import shlex
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from gitfs.errors import FetchError, NotFound
from gitfs.files import scratch
from gitfs.names import redact
from gitfs.store import git

# Variables that would point git at the caller's repository instead of ours.
_LOCAL = re.compile(
    "GIT_(DIR|WORK_TREE|INDEX_FILE|OBJECT_DIRECTORY|ALTERNATE_OBJECT_DIRECTORIES|COMMON_DIR|NAMESPACE"
    "|SHALLOW_FILE|GRAFT_FILE|PREFIX|QUARANTINE_PATH|CONFIG|DEFAULT_HASH|TRACE.*|CURL_VERBOSE)"
)
_CONFIG = {
    "core.hooksPath": os.devnull,
    "http.lowSpeedLimit": "1",
    "http.lowSpeedTime": "120",
    "protocol.ext.allow": "never",
    "protocol.version": "2",
}
_PROGRESS = re.compile(rb"(?:remote: )?([A-Z][a-z]+ [a-z]+): +(?:\d+% \((\d+)/(\d+)\))?")
_FINAL = re.compile("not our ref|not found|couldn't find remote ref|unadvertised|not appear to be a git", re.I)

Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class User:
    """A caller other than the daemon's own user."""

    uid: int
    gid: int
    groups: tuple[int, ...]

    def command(self) -> list[str]:
        """A prefix that runs a program with this user's rights and no more."""
        groups = f"--groups={','.join(map(str, self.groups))}" if self.groups else "--clear-groups"
        return ["/usr/bin/setpriv", f"--reuid={self.uid}", f"--regid={self.gid}", groups, "--"]


@dataclass(frozen=True)
class Access:
    """How one caller reaches remotes."""

    remote: str
    env: Mapping[str, str] = field(default_factory=dict)
    user: User | None = None
    offline: bool = False
    progress: Progress = lambda phase, done, total: None


def fetch(
    git_dir: Path, source: str, arguments: Sequence[str], access: Access, lock: int, user: User | None = None
) -> None:
    """Fetch into `git_dir`. Git inherits `lock`, so that it stays held should git outlive us."""
    env = {key: value for key, value in access.env.items() if not _LOCAL.fullmatch(key)}
    count = env.get("GIT_CONFIG_COUNT", "")
    first = int(count) if count.isdecimal() else 0
    # The URL goes by the environment, since a command line is public and it may hold a token.
    for index, (key, value) in enumerate({**_CONFIG, "remote.gitfs.url": source}.items(), first):
        env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
        env["GIT_CONFIG_COUNT"] = str(index + 1)
    env |= {
        "GIT_DIR": str(git_dir),
        "GIT_TERMINAL_PROMPT": "0",
        "SSH_ASKPASS_REQUIRE": "never",
        "LC_ALL": "C",
    }
    env.pop("SSH_ASKPASS", None)
    env.setdefault("PATH", os.defpath)
    flags = [
        "--progress",
        "--no-tags",
        "--no-write-fetch-head",
        "--no-recurse-submodules",
        "--update-shallow",
    ]
    complaints = b""
    # Another user's environment must never reach a program that still has our rights, setpriv included.
    with subprocess.Popen(
        [git.program(), "fetch", *flags, "gitfs", *arguments],
        env=env,
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
        pass_fds=[] if user else [lock],
        user=user.uid if user else None,
        group=user.gid if user else None,
        extra_groups=user.groups if user else None,
        encoding="latin-1",
    ) as process:
        assert process.stderr
        for text in process.stderr:
            line = text.encode("latin-1")
            if match := _PROGRESS.match(line):
                if match[2]:
                    access.progress(match[1].decode(), int(match[2]), int(match[3]))
            elif not re.match(rb"From |remote: Total| [ *+t=-] ", line) and len(complaints) < 4096:
                complaints += line
    if process.returncode:
        why = _without_secrets(git.reason(complaints), source)
        kind = NotFound if _FINAL.search(why) else FetchError
        raise kind(f"cannot fetch {redact(source)}: {why}; check the name, your access and GITFS_REMOTE")


def _without_secrets(text: str, source: str) -> str:
    try:
        url = urlsplit(source)
    except ValueError:
        return redact(text)
    for secret in (url.password or url.username, url.query):
        if secret and len(secret) > 3:
            text = text.replace(secret, "***").replace(unquote(secret), "***")
    return redact(text)


def fetch_as_caller(
    git_dir: Path, source: str, arguments: Sequence[str], access: Access, lock: int, staging: Path
) -> None:
    """Fetch with the caller's rights. Another user fetches into a repository of their own, and we from it."""
    if not (user := access.user):
        return fetch(git_dir, source, arguments, access, lock)
    with scratch(staging) as folder:
        git.init(folder)
        subprocess.run(["chown", "-hR", f"{user.uid}:{user.gid}", str(folder)], check=True)
        fetch(folder, source, [word for word in arguments if word != "--unshallow"], access, lock, user)
        serve = shlex.join([*user.command(), git.program(), "upload-pack"])
        ours = Access(access.remote, git.environment(git_dir), progress=access.progress)
        return fetch(git_dir, str(folder), [f"--upload-pack={serve}", *arguments], ours, lock)
