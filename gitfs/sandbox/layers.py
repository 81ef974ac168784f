"""Layers: what a prepared directory holds beyond its commit, kept once and laid under many sandboxes."""

import functools
import hashlib
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gitfs import linux
from gitfs.files import disk_usage, fd_path, locked, opened, scratch
from gitfs.sandbox.changes import Changes
from gitfs.sandbox.copy import Copier
from gitfs.sandbox.untrusted import lstat
from gitfs.store.git import git
from gitfs.store.repo import EXECUTABLE, FILE, Entry, Repo
from gitfs.view.nodes import LAYER_ERA

MAX_TRACKED_BYTES = 64 << 30


class _Products(Copier):
    """Copies files, links and directories for one owner, without repositories or bytecode."""

    def __init__(self, target: Path, owner: tuple[int, int]) -> None:
        super().__init__(target)
        self._owner = owner

    def wants(self, parent: int, name: bytes, status: os.stat_result) -> bool:
        if name in (b".git", b"__pycache__") or (name.endswith(b".pyc") and lstat(parent, name[:-1])):
            return False
        return stat.S_IFMT(status.st_mode) in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK)

    def owner(self, status: os.stat_result) -> tuple[int, int]:
        return self._owner

    def attributes(self, fd: int) -> dict[str, bytes]:
        return {}  # an overlay would obey some of them


class _Prepared(Changes):
    def __init__(self, repo: Repo, folder: Path, files: Path, owner: tuple[int, int]) -> None:
        super().__init__(repo, folder, MAX_TRACKED_BYTES)
        self._files = files
        self._owner = owner
        self._copier = _Products(files, owner)
        self.paths: list[str] = []

    def untracked(self, parent: int, name: bytes, path: bytes, status: os.stat_result) -> bool:
        if self._copier.wants(parent, name, status):
            folder = self._files
            for part in path.split(b"/")[:-1]:
                if not (folder := folder / os.fsdecode(part)).exists():
                    folder.mkdir()
                    if os.geteuid() == 0:
                        os.chown(folder, *self._owner)
            with opened(folder, os.O_RDONLY) as target:
                self._copier.copy_entry(parent, target, name, path)
            self.paths.append(os.fsdecode(path))
        return False


def _files(folder: Path, owner: tuple[int, int]) -> Path:
    return folder / f"files-{owner[0]}-{owner[1]}"


def _sync(folder: Path) -> None:
    with opened(folder, os.O_RDONLY) as fd:
        linux.check(linux.libc.syncfs(fd))


def capture(repo: Repo, commit: str, source: int, owner: tuple[int, int], folder: Path, tmp: Path) -> dict[str, Any]:
    """Fill `folder` with what the directory `source` has beyond `commit`, and describe it."""
    tree, files = repo.tree_of(commit), _files(folder, owner)
    files.mkdir()
    (folder / "blobs").mkdir()
    edits = {}
    with scratch(tmp) as work, opened(fd_path(source), os.O_RDONLY) as directory:
        prepared = _Prepared(repo, work, files, owner)
        prepared.scan(directory, None, repo.tree(tree))
        words = prepared.diff("--raw", "-z", "--no-renames", "--no-abbrev").split(b"\0")
        for line, path in zip(words[:-1:2], words[1::2], strict=True):
            old_mode, mode, old, new, status = line[1:].decode().split()
            if old_mode != "160000":  # an image need not have the empty folder of a submodule
                edits[os.fsdecode(path)] = [old, int(mode, 8), None if status == "D" else new]
            if status != "D":
                (folder / "blobs" / new).write_bytes(prepared.git("cat-file", "blob", new))
    statuses = {
        path: os.lstat(path)
        for parent, directories, others in os.walk(files)
        for path in (os.path.join(parent, name) for name in directories + others)
    }
    copies = _copies_of_sources(repo, tree, statuses)
    # `make` compares times: keep their order, but put them all between the two eras of tracked files.
    ranks = {time: rank for rank, time in enumerate(sorted({status.st_mtime_ns for status in statuses.values()}))}
    for path_of_file, status_of_file in statuses.items():
        time = LAYER_ERA[ranks[status_of_file.st_mtime_ns] * len(LAYER_ERA) // len(ranks)]
        os.utime(path_of_file, (time, time), follow_symlinks=False)
    _sync(folder)
    return {
        "repo": repo.name,
        "commit": commit,
        "tree": tree.hex(),
        "owner": owner,
        "paths": prepared.paths,
        "edits": edits,
        "files": sum(not stat.S_ISDIR(status.st_mode) for status in statuses.values()),
        "size": disk_usage(folder),
        "copies": {os.path.relpath(path, files): original for path, original in copies.items()},
    }


def _copies_of_sources(repo: Repo, tree: bytes, statuses: dict[str, os.stat_result]) -> dict[str, str]:
    """The tracked path that each copy is of. A copy of clean code shows where a bug was planted."""
    sources = {entry.oid: path for path, entry in repo.walk(tree) if entry.mode in (FILE, EXECUTABLE)}
    sizes = {repo.size(oid) for oid in sources} - {0}
    found = {}
    for path, status in sorted(statuses.items()):
        if stat.S_ISREG(status.st_mode) and status.st_size in sizes:
            header = hashlib.sha1(b"blob %d\0" % status.st_size, usedforsecurity=False)
            with open(path, "rb") as file:
                if original := sources.get(hashlib.file_digest(file, header.copy).digest()):
                    found[path] = os.fsdecode(original)
    return found


@dataclass(frozen=True)
class Layer:
    folder: Path
    record: dict[str, Any]

    def files(self, owner: tuple[int, int], tmp: Path) -> Path:
        """The folder to mount. An overlay shows a lower's own owners, so each owner needs one copy."""
        if not (path := _files(self.folder, owner)).exists():
            with locked(self.folder / "lock"), scratch(tmp) as copy:
                if not path.exists():
                    _Products(copy, owner).copy_tree(_files(self.folder, self.record["owner"]))
                    _sync(copy)
                    os.rename(copy, path)
        return path

    def has(self, path: bytes) -> bool:
        return os.path.lexists(_files(self.folder, self.record["owner"]) / os.fsdecode(path))

    @functools.cached_property
    def exclude(self) -> str:
        """The layer's paths as lines for `.git/info/exclude`."""
        escaped = (re.sub(r"([\\*?\[ ])", r"\\\1", path) for path in self.record["paths"])
        return "".join("/" + re.sub("[\r\n]", "?", path) + "\n" for path in escaped)

    def edits(self, repo: Repo, tree: bytes) -> dict[bytes, Entry | None]:
        """The tracked edits that were made from the very blobs that `tree` has. Their blobs are stored."""
        found: dict[bytes, Entry | None] = {}
        for name, (old, mode, new) in self.record["edits"].items():
            if (entry := repo.entry(tree, path := os.fsencode(name))) and entry.oid.hex() == old:
                found[path] = Entry(mode, bytes.fromhex(new)) if new else None
        if blobs := "".join(f"{entry.oid.hex()}\n" for entry in found.values() if entry):
            store = ("hash-object", "-w", "--no-filters", "--stdin-paths")
            git(repo.path, *store, stdin=blobs.encode(), cwd=self.folder / "blobs")
        return found
