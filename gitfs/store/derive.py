"""Commits that gitfs makes: a patched starting state, and a layer's edits on top of a task."""

from collections.abc import Callable, Mapping
from pathlib import Path

from gitfs.errors import InvalidInput
from gitfs.files import scratch
from gitfs.store.git import GitFailed, git
from gitfs.store.repo import Entry, Repo

# Fixed, so that the same input gives the same SHA on every host.
_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "gitfs"), ("EMAIL", "gitfs@localhost"), ("DATE", "946684800 +0000"))
}


def _commit(repo: Repo, base: str, tmp: Path, edit: Callable[[dict[str, str]], object], *options: str) -> str:
    with scratch(tmp) as folder:
        env = {"GIT_INDEX_FILE": str(folder / "index"), **_IDENTITY}
        git(repo.path, "read-tree", base, env=env)
        edit(env)
        tree = git(repo.path, "write-tree", env=env).decode().strip()
        return git(repo.path, "commit-tree", tree, *options, env=env).decode().strip()


def patched(repo: Repo, commit: str, patch: bytes, tmp: Path) -> str:
    """`commit` with `patch` applied, as a commit with no parent."""

    def run(env: dict[str, str], text: bytes) -> None:
        git(repo.path, "apply", "--cached", "--whitespace=nowarn", stdin=text, env=env)

    def apply(env: dict[str, str]) -> None:
        text = patch.removeprefix(b"\xef\xbb\xbf")
        if text.startswith((b"\xff\xfe", b"\xfe\xff")):  # as PowerShell redirects
            text = text.decode("utf-16", errors="replace").encode()
        if not text.endswith(b"\n"):
            text += b"\n"
        if text.count(b"\n") == text.count(b"\r\n"):  # git's own lines end in CRLF: the file was converted
            text = text.replace(b"\r\n", b"\n")
        try:
            if text.strip():
                run(env, text)
        except GitFailed as error:
            raise InvalidInput(
                f"the patch does not apply to {repo.name}@{commit[:12]}: {error}; make it against that commit"
            ) from None

    return _commit(repo, commit, tmp, apply, "-m", "Initial commit")


def edited(repo: Repo, commit: str, edits: Mapping[bytes, Entry | None], tmp: Path) -> str:
    """A child of `commit` in which each path has the given entry, or is gone."""
    lines = b"".join(
        b"%o %b\t%b\0" % (mode, oid.hex().encode(), path)
        for path, entry in edits.items()
        for mode, oid in [entry or (0, bytes(20))]
    )

    def update(env: dict[str, str]) -> None:
        git(repo.path, "update-index", "-z", "--index-info", stdin=lines, env=env)

    return _commit(repo, commit, tmp, update, "-p", commit, "-m", "Set up the environment")
