"""The slow end of a release, off the caller's path: the unmount's sync, then deleting the writes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gitfs.daemon.views import Views
from gitfs.files import remove_tree
from gitfs.logs import log
from gitfs.sandbox import quota
from gitfs.sandbox.backends import Backend
from gitfs.sandbox.disk import Disk


@dataclass
class _Item:
    disk: Disk
    backend: Backend
    view: str | None
    fd: int | None


def close_all(fds: list[int]) -> None:
    """Each last close syncs the disk; made together, they share the work."""
    with ThreadPoolExecutor(16, "closing") as pool:
        list(pool.map(os.close, fds))


class Reaper:
    def __init__(self, views: Views) -> None:
        self._views = views
        self._items: list[_Item] = []
        self._turn = threading.Lock()

    def __len__(self) -> int:
        return len(self._items)

    def add(self, disk: Disk, backend: Backend, view: str | None, fd: int | None = None) -> None:
        """Takes over `fd`. The view stays pinned until the overlay has gone."""
        if view:
            self._views.pin(view)
        self._items.append(_Item(disk, backend, view, fd))

    def reap(self) -> int:
        """Returns how many must wait, because something still uses them."""
        with self._turn:
            items = self._items[:]
            fds = [item.fd for item in items if item.fd is not None]
            for item in items:
                item.fd = None
            close_all(fds)
            kept = [item for item in items if not self._delete(item)]
            self._items[: len(items)] = kept
            return len(kept)

    def _delete(self, item: _Item) -> bool:
        if item.disk.used and item.disk.path.exists() and item.backend.is_live(item.disk):
            return False
        try:
            try:
                remove_tree(item.disk.path)
            except OSError:  # a quota froze it, or the sandbox did
                quota.thaw(item.disk.path)
                remove_tree(item.disk.path)
        except (OSError, RecursionError) as error:
            log("error", "cannot delete a released sandbox", disk=item.disk.path, why=error)
        if item.view:
            self._views.unpin(item.view)
        return True
