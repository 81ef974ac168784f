"""Checking all that a root holds. Each problem comes with its cure."""

import contextlib
import os
from collections.abc import Iterator

from gitfs.daemon.services import Services
from gitfs.errors import GitfsError
from gitfs.store import verify
from gitfs.store.store import folder_name
from gitfs.store.transport import Access

REPAIR = "run `gitfs fsck --repair`"


def _problem(what: str, problem: str, cure: str) -> dict[str, str]:
    return {"what": what, "problem": problem, "cure": cure}


def fsck(services: Services, repair: Access | None) -> Iterator[dict[str, str]]:
    """What is damaged; with `repair`, what still is after mending."""
    yield from _repos(services, repair)
    yield from _derived(services, bool(repair))
    for shelf in (services.snapshots, services.layers):
        for name in sorted(os.listdir(shelf.path)):
            try:
                if (view := shelf.get(name).get("view")) and view not in services.views:
                    raise GitfsError("its view is lost")
            except GitfsError as error:
                yield _problem(f"{shelf.kind} {name}", str(error), f"run `gitfs {shelf.kind} rm {name}`")
    for sandbox in services.sandboxes.lost:
        if (path := services.sandboxes.record_path(sandbox)).exists():
            cure = f"copy its edits from {services.layout.disks}/{sandbox}-*/upper, then delete {path}"
            yield _problem(f"sandbox {sandbox}", "it could not be recovered; the log says why", cure)


def _repos(services: Services, repair: Access | None) -> Iterator[dict[str, str]]:
    for name in services.store.names():
        path, cure = services.store.path / folder_name(name), f"{REPAIR}, which fetches it again"
        if (damage := verify.repo_damage(path)) and repair:
            try:
                verify.repair_repo(services.store, name, repair)
                damage, cure = (
                    verify.repo_damage(path),
                    "its source lacks these objects; fetch a copy that has them",
                )
            except GitfsError as error:
                cure = f"it cannot be fetched again: {error}"
        if damage:
            yield _problem(f"repo {name}", damage, cure)


def _derived(services: Services, repair: bool) -> Iterator[dict[str, str]]:
    sound: dict[int, bool] = {}
    for path, status in services.cache.files():
        with contextlib.suppress(FileNotFoundError):
            sound[status.st_ino] = verify.is_sound_cache_file(path)
            if not sound[status.st_ino]:
                if repair:
                    path.unlink()
                else:
                    yield _problem(f"cache file {path}", "its checksum is wrong", REPAIR)
    for view in services.views.all():
        packs = list((services.layout.views / view.id).glob("history/pack-*"))
        with contextlib.suppress(FileNotFoundError):
            if all(sound.get(pack.stat().st_ino) or verify.is_sound_pack(pack) for pack in packs):
                continue
            if repair:
                services.views.retire(view)
                services.views.evict(only=view.__eq__)
            if view.id in services.views:
                cure = f"release the sandboxes and snapshots of that commit, then {REPAIR}"
                yield _problem(f"history of {view.repo}@{view.git and view.git.commit}", "a pack is damaged", cure)
