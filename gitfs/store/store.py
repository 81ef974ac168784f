"""The set of repositories, and bringing what is missing into it."""

import contextlib
import functools
import hashlib
import os
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pygit2

from gitfs.errors import Denied, FetchError, GitfsError, NotFound
from gitfs.files import locked, read_record, remove_tree, scratch, write_record
from gitfs.names import check_repo, is_sha, redact, split_rev
from gitfs.store import git, transport
from gitfs.store.repo import Damaged, Repo
from gitfs.store.transport import Access

# The pattern makes HEAD optional: bundles often have none.
_REFS = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*", "+HEAD*:refs/gitfs/HEAD*"]
_KEPT = "+refs/gitfs/keep/*:refs/gitfs/keep/*"


def folder_name(repo: str) -> str:
    return check_repo(repo).replace("/", "%") + ".git"


class Store:
    def __init__(self, path: Path, staging: Path, shared: Path | None = None) -> None:
        self.path = path
        self._staging = staging
        self._shared = shared
        self._open = functools.lru_cache(32)(lambda name: Repo(name, path / folder_name(name)))
        self._updates: dict[str, tuple[float, Access, GitfsError | None]] = {}
        self._stamps: dict[str, str] = {}
        self._resolved: dict[tuple[str, str], str] = {}  # replaced after each change to the store

    def names(self) -> list[str]:
        return sorted(path.parent.name[:-4].replace("%", "/") for path in self.path.glob("*.git/gitfs.json"))

    def has(self, name: str) -> bool:
        return (self.path / folder_name(name)).is_dir()

    def open(self, name: str) -> Repo:
        try:
            return self._open(name)
        except pygit2.GitError as error:
            raise Damaged(f"cannot open {name}: {error}; run `gitfs fsck`") from None

    def record(self, name: str) -> dict[str, Any]:
        return read_record(self.path / folder_name(name) / "gitfs.json")

    def source(self, name: str, access: Access) -> str:
        if not self.has(name) or not (source := self.record(name)["source"]):
            return access.remote.replace("{repo}", name)
        return redact(source) if self._is_guest(name, access) else str(source)  # a token is never lent

    def _is_guest(self, name: str, access: Access) -> bool:
        """Whether another user added the repo. A guest may add commits to it, but not move its refs."""
        return bool(access.user and self.has(name) and self.record(name)["uid"] != access.user.uid)

    def stamp(self, name: str) -> str:
        """Changes when the repo's tags or shallow boundary do."""
        if name not in self._stamps:
            self._stamps[name] = self.record(name)["stamp"]
        return self._stamps[name]

    def lock(self, name: str) -> contextlib.AbstractContextManager[int]:
        return locked(self.path / f".{folder_name(name)}.lock")

    def pin(self, name: str, pinned: bool = True) -> None:
        """A pinned repo has prefetched tasks, and is never collected."""
        marker = self.path / folder_name(name) / "pinned"
        marker.touch() if pinned else marker.unlink(missing_ok=True)

    def is_pinned(self, name: str) -> bool:
        return (self.path / folder_name(name) / "pinned").exists()

    def remove(self, name: str, wanted: Callable[[], bool] = lambda: False) -> bool:
        with self.lock(name), scratch(self.path) as trash:
            if wanted():
                return False
            os.rename(self.path / folder_name(name), trash / "repo")
            self._open.cache_clear()
            self._stamps.pop(name, None)
            self._resolved = {}
            return True

    def export(self, name: str, file: IO[bytes]) -> None:
        """Write the repo as a bundle, with the commits that were fetched by SHA."""
        with self.lock(name):
            refs = ("--branches", "--tags", "--glob=refs/gitfs/keep/*", "HEAD")
            git.git(self.open(name).path, "bundle", "create", "-q", "-", "--ignore-missing", *refs, stdout=file)

    def refetch(self, name: str, into: Path, access: Access) -> "Store":
        """A second store with a new copy of the repo, from where this one got it."""
        record, other = self.record(name), Store(into, self._staging, self._shared)
        other.fetch(name, record["source"] or record.get("bundle"), access)
        return other

    def fetch(self, name: str, source: str | None, access: Access) -> None:
        """Add or update a repo. A `source` other than a bundle is remembered for later fetches."""
        asked = time.monotonic()
        with self.lock(name) as lock:
            if self._is_guest(name, access):
                raise Denied(f"{name} was added by another user; ask them to fetch it, or use another --name")
            if source is None:
                if not (self._from_shared(name, access, lock) and not self.record(name)["source"]):
                    self._update(name, access, lock, asked)
                return
            bundle = os.path.isfile(source)
            with self._writing(name, access, **{"bundle" if bundle else "source": source}) as path:
                self._pull(path, source, [*_REFS, _KEPT if bundle else "--prune"], access, lock)

    def resolve(self, name: str, rev: str, access: Access) -> str:
        resolved = self._resolved
        if commit := resolved.get((name, rev)):
            return commit
        result = self.resolve_all(name, [rev], access)[rev]
        if isinstance(result, GitfsError):
            raise result
        if len(resolved) > 4096:
            resolved.clear()
        resolved[name, rev] = result
        return result

    def resolve_all(self, name: str, revs: Sequence[str], access: Access) -> dict[str, str | GitfsError]:
        """Each revision's commit, or why it has none. What is missing is fetched, in as few trips as can be."""
        asked = time.monotonic()
        found: dict[str, str | GitfsError] = {}

        def missing() -> list[str]:
            repo = self.open(name) if self.has(name) else None
            for rev in revs:
                try:
                    if split_rev(rev) and rev not in found and repo and (commit := repo.resolve(rev)):
                        found[rev] = commit
                except GitfsError as error:
                    found[rev] = error
            return [rev for rev in revs if rev not in found]

        if not missing():
            return found
        with self.lock(name) as lock:
            if missing():
                self._from_shared(name, access, lock)
            if missing() and not access.offline:
                try:
                    if not self._is_guest(name, access):
                        self._update(name, access, lock, asked)
                    shas = sorted({sha.lower() for rev in missing() if is_sha(sha := split_rev(rev)[0])})
                    self._fetch_commits(name, shas, access, lock)
                except (NotFound, FetchError) as error:
                    for rev in missing():
                        cause = f"{name} has no revision {rev} in the store, and gitfs " * self.has(name)
                        found[rev] = type(error)(f"{cause}{error}")
        for rev in missing():
            cure = "run `gitfs fetch` or drop --offline" if access.offline else "check it, or give the full SHA"
            what = f"{name} has no revision {rev}" if self.has(name) else f"{name} is not in the store"
            found[rev] = NotFound(f"{what}; {cure}")
        return found

    def _update(self, name: str, access: Access, lock: int, asked: float) -> None:
        """Fetch branches and tags, unless a like caller's fetch ended while this one waited for the lock."""
        ended, other, error = self._updates.get(name, (0.0, access, None))
        if ended < asked or (other.remote, other.user) != (access.remote, access.user):
            error = None
            try:
                with self._writing(name, access) as path:
                    self._pull(path, self.source(name, access), [*_REFS, "--prune"], access, lock)
            except (NotFound, FetchError) as failure:
                error = failure
            self._updates[name] = (time.monotonic(), Access(access.remote, user=access.user), error)
        if error:
            raise error

    def _fetch_commits(self, name: str, shas: list[str], access: Access, lock: int) -> None:
        """Fetch commits that no branch holds. One unknown SHA fails a whole trip, so a failed one is halved."""
        if not shas:
            return
        source = self.source(name, access)
        try:
            with self._writing(name, access) as path:
                self._pull(path, source, [f"+{sha}:refs/gitfs/keep/{sha}" for sha in shas], access, lock)
        except NotFound:
            if half := len(shas) // 2:
                self._fetch_commits(name, shas[:half], access, lock)
                self._fetch_commits(name, shas[half:], access, lock)

    def _from_shared(self, name: str, access: Access, lock: int) -> bool:
        """Copy a repo from the shared store, so that no running sandbox depends on the network share."""
        if not self._shared or not (source := self._shared / folder_name(name)).is_dir():
            return False
        serve = shlex.join([git.program(), "-c", "safe.directory=*", "upload-pack"])
        with self._writing(name, Access(access.remote)) as path:
            ours = Access(access.remote, git.environment(path), progress=access.progress)
            self._pull(path, str(source), [f"--upload-pack={serve}", *_REFS, _KEPT], ours, lock)
        return True

    def _pull(self, path: Path, source: str, arguments: list[str], access: Access, lock: int) -> None:
        deepen = ["--unshallow"] if (path / "shallow").exists() and not os.path.isfile(source) else []
        transport.fetch_as_caller(path, source, deepen + arguments, access, lock, self._staging)

    @contextlib.contextmanager
    def _writing(self, name: str, access: Access, **origin: str) -> Iterator[Path]:
        """A repository to fetch into. A new one appears in the store whole or not at all."""
        final = self.path / folder_name(name)
        with contextlib.ExitStack() as stack:
            if final.is_dir():
                path, record = final, self.record(name)
                _remove_debris(path)
                stack.callback(_remove_debris, path)
            else:
                path = stack.enter_context(scratch(self.path))
                path.chmod(0o755)
                git.init(path)
                record = {"source": None, "uid": access.user.uid if access.user else os.geteuid()}
            yield path
            stamp = _finish(path, name)
            write_record(path / "gitfs.json", record | origin | {"stamp": stamp})
            if path != final:
                os.rename(path, final)
            self._stamps[name] = stamp
            self._resolved = {}


def _remove_debris(path: Path) -> None:
    """Remove what a killed git left. The caller holds the repo's lock."""
    for pattern in ("*.lock", "*.new", "refs/**/*.lock", "objects/info/**/*.lock", "objects/pack/*tmp[_-]*"):
        for debris in path.glob(pattern):
            remove_tree(debris)
    for keep in path.glob("objects/pack/*.keep"):
        keep.unlink()


def _finish(path: Path, name: str) -> str:
    """Index a fetched repository, and return its stamp."""
    refs = git.git(path, "for-each-ref", "--format=%(refname) %(objectname)").splitlines()
    commits = dict(line.split() for line in refs)
    if not commits:
        raise NotFound(f"{name} has no commits; push one, then fetch again")
    if b"refs/gitfs/HEAD" not in commits:
        heads = [ref for ref in commits if ref.startswith(b"refs/heads/")]
        if default := [ref for ref in heads if len(heads) == 1 or ref[11:] in (b"main", b"master")]:
            git.git(path, "update-ref", "refs/gitfs/HEAD", commits[default[0]].decode())
    git.git(path, "pack-refs", "--all")
    git.git(path, "commit-graph", "write", "--reachable", "--split")
    tags = [line for line in refs if line.startswith(b"refs/tags/")]
    return hashlib.sha256(b"\n".join([*tags, shallow_boundary(path)])).hexdigest()[:16]


def shallow_boundary(path: Path) -> bytes:
    """The commits whose parents the store lacks, one a line; empty unless the source was shallow."""
    return (path / "shallow").read_bytes() if (path / "shallow").exists() else b""
