"""What differs between a directory and a tree. Names come from the upper, bytes from the merged mount.

Git never runs on the sandbox. The changed files are copied to a scratch repository, and git judges them there.
"""

import contextlib
import os
import stat
from abc import ABC, abstractmethod
from pathlib import Path

from gitfs.errors import InvalidInput
from gitfs.files import opened
from gitfs.sandbox.copy import copy_data
from gitfs.sandbox.untrusted import check_depth, lstat, names, open_directory, open_regular
from gitfs.store import git
from gitfs.store.repo import DIRECTORY, GITLINK, Entry, Repo
from gitfs.units import format_size
from gitfs.view import index

_RULES = (b".gitignore", b".gitattributes")
_CONFIG = (
    "[core]\n\tbare = false\n\tfsync = none\n\tprotectNTFS = false\n\tsafecrlf = false\n"
    "\tlooseCompression = 1\n\tcommitGraph = false\n"
)


class Changes(ABC):
    def __init__(self, repo: Repo, folder: Path, limit: int) -> None:
        self._repo = repo
        self._limit = self._room = limit
        self._git_dir, self.work = folder / "git", folder / "work"
        self._before: dict[bytes, Entry] = {}
        self._after: set[bytes] = set()
        self._staged: set[bytes] = set()
        self.work.mkdir()
        git.init(self._git_dir)
        with open(self._git_dir / "config", "a") as config:
            config.write(_CONFIG)
        (self._git_dir / "objects/info").mkdir()
        (self._git_dir / "objects/info/alternates").write_bytes(os.fsencode(repo.path / "objects"))
        self.env = git.environment(self._git_dir, {"GIT_WORK_TREE": str(self.work), "GIT_FLUSH": "1"})

    @abstractmethod
    def untracked(self, parent: int, name: bytes, path: bytes, status: os.stat_result) -> bool:
        """Whether to take a file or directory that the tree does not have."""

    def scan(self, directory: int, upper: int | None, base: dict[bytes, Entry], prefix: bytes = b"") -> None:
        """With no `upper`, every name in `directory` may have changed."""
        check_depth(prefix)
        present = set(names(directory))
        for name in _RULES:
            if name in present and (status := lstat(directory, name)) and stat.S_ISREG(status.st_mode):
                self._stage(directory, name, prefix + name, status)
        for name in base.keys() - present:
            self._removed(prefix + name, base[name])
        for name in sorted(present if upper is None else present.intersection(names(upper))):
            if name.lower() != b".git":
                self._visit(directory, upper, name, prefix + name, base.get(name))

    def _visit(self, directory: int, upper: int | None, name: bytes, path: bytes, old: Entry | None) -> None:
        status = lstat(directory, name)
        kind = stat.S_IFMT(status.st_mode) if status else None
        was_directory = bool(old and old.mode in (DIRECTORY, GITLINK))
        if old and kind not in ((stat.S_IFDIR,) if was_directory else (stat.S_IFREG, stat.S_IFLNK)):
            self._removed(path, old)
            old = None
        if not status or kind not in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK) or (old and old.mode == GITLINK):
            return
        if kind == stat.S_IFDIR:
            os.mkdir(self._at(path))
        if not old and not self.untracked(directory, name, path, status):
            return
        if kind != stat.S_IFDIR:
            if old:
                self._before[path] = old
            if self._stage(directory, name, path, status):
                self._after.add(path)
            return
        with contextlib.ExitStack() as stack:
            try:
                inner = stack.enter_context(open_directory(directory, name))
                written = stack.enter_context(open_directory(upper, name)) if old and upper is not None else None
            except FileNotFoundError:
                if old:
                    self._removed(path, old)
                return
            # A renamed directory shows files that its upper does not hold.
            renamed = written is not None and "trusted.overlay.redirect" in os.listxattr(written)
            self.scan(inner, None if renamed else written, self._repo.subtree(old), path + b"/")

    def _at(self, path: bytes) -> bytes:
        return os.fsencode(self.work) + b"/" + path

    def _removed(self, path: bytes, old: Entry) -> None:
        below = self._repo.walk(old.oid, path + b"/") if old.mode == DIRECTORY else [(path, old)]
        self._before.update((inner, entry) for inner, entry in below if entry.mode != DIRECTORY)

    def _stage(self, directory: int, name: bytes, path: bytes, status: os.stat_result) -> bool:
        if path in self._staged:
            return True
        self._room -= status.st_size
        if self._room < 0:
            raise InvalidInput(
                f"the changed files pass {format_size(self._limit)} at {os.fsdecode(path)!r}; "
                "remove large files, or list them in .gitignore"
            )
        try:
            if stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink(name, dir_fd=directory), self._at(path))
            else:
                with (
                    open_regular(directory, name) as source,
                    opened(self._at(path), os.O_WRONLY | os.O_CREAT) as to,
                ):
                    copy_data(source, to, min(os.fstat(source).st_size, status.st_size + self._room))
                    os.chmod(to, 0o600 | status.st_mode & 0o100)
        except FileNotFoundError:
            return False
        self._staged.add(path)
        return True

    def git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        return git.git(self._git_dir, *arguments, stdin=stdin, env=self.env, cwd=self.work)

    def diff(self, *options: str) -> bytes:
        """`git diff --cached` between the changed paths as they were and as they are."""
        if not self._before and not self._after:
            return b""
        entries = [index.IndexEntry(path, *entry) for path, entry in self._before.items()]
        (self._git_dir / "index").write_bytes(index.encode(entries))
        before = self.git("write-tree", "--missing-ok").decode().strip()
        (self._git_dir / "index").write_bytes(index.encode(entry for entry in entries if entry.path in self._after))
        self.git("update-index", "--add", "-z", "--stdin", stdin=b"\0".join(self._after))
        return self.git("diff", "--cached", *options, before, "--")
