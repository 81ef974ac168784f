"""Finding and fetching the submodules that a commit pins."""

import hashlib
import os
import posixpath
import re

from gitfs.config import is_url
from gitfs.errors import InvalidInput, NotFound
from gitfs.names import redact
from gitfs.store.git import GitFailed, git
from gitfs.store.repo import GITLINK, Repo
from gitfs.store.store import Store
from gitfs.store.transport import Access

MAX_NESTING = 8
_GITHUB = re.compile(r"(?:(?:https?|git|ssh)://(?:git@)?github\.com/|git@github\.com:)([\w.-]+/[\w.-]+?)(?:\.git)?/?")


def _urls(repo: Repo, tree: bytes) -> dict[bytes, str]:
    """Each submodule's URL by its path."""
    if not (entry := repo.entry(tree, b".gitmodules")):
        return {}
    try:
        listing = git(repo.path, "config", "--no-includes", "-z", "--list", "--blob", entry.oid.hex())
    except GitFailed as error:
        raise InvalidInput(f".gitmodules of {repo.name} is malformed: {error}; drop --submodules") from None
    values = dict(item.partition(b"\n")[::2] for item in listing.split(b"\0"))
    return {
        path: os.fsdecode(values[key[:-4] + b"url"])
        for key, path in values.items()
        if key.endswith(b".path") and key[:-4] + b"url" in values
    }


def _absolute(url: str, parent: str) -> str:
    if url.startswith(("./", "../")):
        match = re.match(r"[^/]*://[^/]*|[^/]*:|", parent)
        assert match
        return match[0] + posixpath.normpath(posixpath.join(parent[match.end() :], url))
    local = not is_url(url) or url.startswith("file:")
    if url.startswith("-") or (local and is_url(parent) and not parent.startswith("file:")):
        raise InvalidInput(f"submodule URL {redact(url)!r} is a path on this host; drop --submodules")
    return url


def resolve(store: Store, name: str, tree: bytes, access: Access, depth: int = 0) -> dict[str, list[str]]:
    """The repo and tree of each submodule, nested ones too, by path."""
    repo, found = store.open(name), {}
    urls = _urls(repo, tree)
    if urls and depth >= MAX_NESTING:
        raise InvalidInput(f"submodules nest over {MAX_NESTING} deep at {name}; drop --submodules")
    for raw_path, url in urls.items():
        if not (entry := repo.entry(tree, raw_path)) or entry.mode != GITLINK:
            continue
        url = _absolute(url, store.source(name, access))
        github = _GITHUB.fullmatch(url)
        child = github[1] if github else f"submodule/{hashlib.sha256(os.fsencode(url)).hexdigest()[:16]}"
        path = posixpath.normpath(os.fsdecode(raw_path))
        try:
            if not github and not store.has(child) and not access.offline:
                store.fetch(child, url, access)
            commit = store.resolve(child, entry.oid.hex(), access)
        except NotFound as error:
            raise NotFound(f"submodule {path!r}: {error}") from None
        subtree = store.open(child).tree_of(commit)
        found[path] = [child, subtree.hex()]
        found |= {f"{path}/{key}": at for key, at in resolve(store, child, subtree, access, depth + 1).items()}
    return found
