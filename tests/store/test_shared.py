"""One host fills a share through its `store` setting; others read it as their `shared_store`."""

import shutil

import pytest

import gitfs
from tests.support import Host, dump, git, run


@pytest.fixture
def filler(own_host, monkeypatch):
    """The host with a network. `own_host` is the one without, and sees the share as another user's, read-only."""
    host, share, mirror = Host(own_host.folder / "filler"), own_host.folder / "share", own_host.folder / "mirror"
    with monkeypatch.context() as patch:
        host.enter(patch)
        patch.setenv("GITFS_STORE", str(share))
        host.fs = host.client()
        try:
            host.fs.status()
            mirror.mkdir()
            run("mount", "--bind", "-o", "ro", share, mirror)
            patch.undo()
            monkeypatch.setenv("GITFS_SHARED_STORE", str(mirror))
            yield host
        finally:
            assert not host.tear_down()


def test_a_host_with_no_remote_mounts_what_the_share_has(own_host, filler):
    origin, share, fs = filler.origin(), own_host.folder / "share", own_host.client()
    first = origin.commit({"a": "1"})
    origin.git("tag", "-a", "-m", "v1", "v1")
    pull = origin.commit({"a": "pull"})
    origin.git("update-ref", "refs/pull/1/head", pull)
    origin.git("reset", "-q", "--hard", first)
    filler.fs.mount(origin.name, pull).close()
    for offline in (True, False):
        with fs.mount(origin.name, pull, offline=offline) as box:
            assert git(box.path, "describe").startswith("v1-1-")
        stranded = origin.commit({"a": f"stranded {offline}"})
        filler.fs.fetch(origin.name)
        origin.git("reset", "-q", "--hard", first)
        filler.fs.fetch(origin.name)
        with fs.mount(origin.name, stranded, offline=offline) as box:
            assert (box.path / "a").read_text() == f"stranded {offline}"

    last = origin.commit({"a": "last"})
    filler.fs.fetch(origin.name)
    run("chown", "-R", "1234:1234", share)
    before = dump(share)
    assert fs.fetch(origin.name) == origin.name
    with pytest.raises(gitfs.NotFound, match="--offline"):
        fs.mount(origin.name, "nope", offline=True)
    with pytest.raises(gitfs.NotFound, match="cannot fetch"):
        fs.mount("not/shared", "main")
    with fs.mount(origin.name, "main", offline=True) as box:
        own_host.cli("gc")
        assert dump(share) == before
        for repo in share.iterdir():
            shutil.rmtree(repo)
        assert (box.commit, (box.path / "a").read_text()) == (last, "last")
        git(box.path, "fsck", "--full")


def test_the_remote_serves_what_the_share_cannot(own_host, filler):
    fs, shared = own_host.client(), []
    for name in ("a/behind", "a/damaged", "a/namesake"):
        shared.append(filler.origin(name).commit({"a": name}))
        filler.fs.fetch(name)
    git(own_host.folder, "clone", "-q", filler.remote / "a/behind", own_host.remote / "a/behind")
    git(own_host.remote / "a/behind", "branch", "newer")
    with fs.mount("a/behind", "newer") as box:
        assert box.commit == shared[0]

    for pack in own_host.folder.glob("share/a%damaged.git/objects/pack/*.pack"):
        pack.write_bytes(b"damage")
    commit = own_host.origin("a/damaged").commit({"a": "sound"})
    with fs.mount("a/damaged", "main") as box:
        assert box.commit == commit
    assert "cannot read the shared store" in own_host.log()

    commit = (mine := own_host.origin()).commit({"a": "mine"})
    fs.fetch(mine.path, "a/namesake")
    with pytest.raises(gitfs.NotFound):
        fs.mount("a/namesake", "nope")
    fs.fetch("a/namesake")
    with fs.mount("a/namesake", "main") as box:
        assert box.commit == commit
