"""What the sections measure on. Each input is made once, in the cache folder, and fetched into a cached store."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gitfs
from gitfs.store.store import folder_name
from tools.bench import generate
from tools.bench.host import Host, tear_down
from tools.bench.timing import Failed, git, run

DJANGO = "5.1.4"
SYMPY = "sympy/sympy"
APISPEC = "swesmith/marshmallow-code__apispec.8b421526"
SIBLINGS, DISTANT_CHANGES = 40, 150


class Missing(Exception):
    """An input was not given, or cannot be had."""


class Repo(NamedTuple):
    name: str  # in the store
    mirror: Path  # the bare repository that the peers clone


@dataclass(frozen=True)
class Inputs:
    cache: Path
    remote: str
    rows_file: Path | None
    quick: bool

    @property
    def store(self) -> Path:
        return self.cache / "store"

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def _cached(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (path := self.cache / "inputs" / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                make(Path(scratch) / name)
                (Path(scratch) / name).rename(path)
        return path

    @contextlib.contextmanager
    def _filling(self) -> Iterator[gitfs.Client]:
        folder = Path(tempfile.mkdtemp(prefix="fill-", dir=self.cache))
        try:
            yield Host(folder / "root").fs
        except gitfs.GitfsError as error:
            raise Missing(str(error)) from None
        finally:
            tear_down(folder)

    def _bare(self, name: str, make: Callable[[Path], object]) -> Repo:
        return Repo(f"bench/{name}", self._cached(f"{name}.git", make))

    def _generated(self, name: str, stream: Iterable[bytes]) -> Repo:
        return self._bare(name, lambda path: generate.fast_import(path, stream))

    def fill_store(self, repos: Iterable[Repo]) -> None:
        if absent := [repo for repo in repos if not (self.store / folder_name(repo.name)).exists()]:
            with self._filling() as fs:
                for repo in absent:
                    fs.fetch(repo.mirror, repo.name)

    def tiny(self) -> Repo:
        """Shares no file with any other input. Mounting it gets a new daemon past its first-use costs."""
        return self.files(11)

    def files(self, count: int) -> Repo:
        return self._generated(f"files-{count}", generate.commit("main", generate.tree(count)))

    def flat(self, count: int) -> Repo:
        return self._generated(f"flat-{count}", generate.commit("main", generate.flat(count)))

    def large(self, size: int) -> Repo:
        return self._generated(f"large-{size}", generate.commit("main", generate.large(size)))

    def django(self) -> Repo:
        """The source release, as one commit."""
        return self.files(200) if self.quick else self._bare(f"django-{DJANGO}", _commit_django)

    def checkout(self) -> Path:
        """A clone of `django`, which nothing writes to."""
        mirror = self.django().mirror
        return self._cached(mirror.stem, lambda path: git(path.parent, "clone", "-q", "--no-hardlinks", mirror, path))

    def variants(self) -> Repo:
        """`django`, with branches sibling-N (3 files changed) and distant-N (too many changed to share a view)."""

        def make(path: Path) -> None:
            git(path.parent, "clone", "-q", "--bare", self.django().mirror, path)
            generate.fast_import(path, generate.variants(self.checkout(), "sibling", SIBLINGS, 3))
            distant = generate.variants(self.checkout(), "distant", self.size(100, 10), DISTANT_CHANGES)
            generate.fast_import(path, distant)

        return self._bare(f"{self.django().mirror.stem}-variants", make)

    def _mirrored(self, name: str) -> Repo:
        def make(path: Path) -> None:
            url = self.remote.replace("{repo}", name) if "{repo}" in self.remote else f"{self.remote}/{name}"
            try:
                git(Path.cwd(), "clone", "-q", "--bare", "--no-local", "--", url, path)
            except Failed as error:
                raise Missing(f"cannot get {name} ({error}); give --remote") from None

        return Repo(name, self._cached(folder_name(name), make))

    def sympy(self) -> Repo:
        """With its whole history."""
        return self._generated("history", generate.history(210, 90)) if self.quick else self._mirrored(SYMPY)

    def apispec(self) -> Repo:
        """A SWE-smith repo, with a branch for each task."""
        return self._mirrored(APISPEC)

    def rows(self) -> list[dict[str, Any]]:
        """The SWE-bench rows of `sympy`."""
        repo = self.sympy()
        if self.quick:
            commits = git(repo.mirror, "rev-list", "main").decode().split()[::10]
            return [{"instance_id": f"task-{sha[:8]}", "repo": repo.name, "base_commit": sha} for sha in commits]
        lines = self.rows_file.read_text(encoding="utf-8-sig").splitlines()
        return [row for row in map(json.loads, filter(str.strip, lines)) if row.get("repo") == repo.name]


def _commit_django(repo: Path) -> None:
    folder = repo.parent
    try:
        run(sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=django", f"django=={DJANGO}", cwd=folder)
    except Failed as error:
        raise Missing(f"cannot download Django ({error})") from None
    (tree := folder / "tree").mkdir()
    run("tar", "-xf", *folder.glob("*.tar.gz"), "--strip-components=1", "--no-same-owner", cwd=tree)
    for step in (("init", "-q", "-b", "main"), ("add", "-A", "-f"), ("commit", "-q", "-m", f"Django {DJANGO}")):
        git(tree, "-c", "gc.auto=0", *step)
    git(folder, "clone", "-q", "--bare", "--no-local", tree, repo)
