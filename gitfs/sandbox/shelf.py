"""Named folders that appear whole or not at all: what snapshots and layers have in common."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gitfs.errors import Busy, GitfsError, NotFound
from gitfs.files import fsync, read_record, scratch, write_record
from gitfs.names import check_name

RECORD = "record.json"


class Shelf:
    def __init__(self, kind: str, path: Path, tmp: Path) -> None:
        self.kind = kind
        self.path = path
        self._tmp = tmp

    def folder(self, name: str) -> Path:
        return self.path / check_name(self.kind, name)

    def get(self, name: str) -> dict[str, Any]:
        try:
            return read_record(self.folder(name) / RECORD) | {"name": name}
        except FileNotFoundError:
            raise NotFound(f"there is no {self.kind} {name}; see `gitfs {self.kind} list`") from None

    def all(self) -> list[dict[str, Any]]:
        """The sound ones; `gitfs fsck` names the rest."""
        found = []
        for name in sorted(os.listdir(self.path)):
            with contextlib.suppress(GitfsError):
                found.append(self.get(name))
        return found

    def made_by(self, name: str, request: str) -> bool:
        """Whether this very request, sent again, has made it. Raises Busy if another has."""
        if self.folder(name).exists() and self.get(name)["id"] != request:
            raise self._taken(name)
        return self.folder(name).exists()

    def _taken(self, name: str) -> Busy:
        return Busy(f"{self.kind} {name} exists; choose another name, or run `gitfs {self.kind} rm {name}`")

    @contextlib.contextmanager
    def adding(self, name: str, record: dict[str, Any]) -> Iterator[Path]:
        """A folder to fill. `record` is written at the end, so the caller may add to it."""
        with scratch(self._tmp) as folder:
            yield folder
            write_record(folder / RECORD, record)
            fsync(folder)
            try:
                os.rename(folder, self.folder(name))
            except OSError as error:
                raise self._taken(name) if error.errno == errno.ENOTEMPTY else error from None
            fsync(self.path)

    def remove(self, name: str) -> None:
        with scratch(self._tmp) as trash:
            os.rename(self.folder(name), trash / name)
