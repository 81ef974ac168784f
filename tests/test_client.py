import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import gitfs
from tests.support import dump, git, run


def test_a_sandbox_is_a_clean_checkout_whose_edits_become_a_patch(fs, origin, tmp_path):
    commit = origin.commit({"a.py": "one\n", "pkg/run": ("exec", "#!/bin/sh\n"), "link": ("link", "a.py")})
    with fs.mount(origin.name, "main") as box:
        assert isinstance(box, gitfs.Sandbox)
        assert box.commit == git(box.path, "rev-parse", "HEAD") == commit
        assert dump(box.path) == dump(origin.checkout(commit, tmp_path / "clone"))
        (box.path / "a.py").write_text("two\n")
        assert box.diff().endswith(b"-one\n+two\n")
    assert not box.path.exists()


def test_importing_gitfs_loads_nothing_heavy():
    code = "import sys, gitfs, gitfs.cli; gitfs.Client; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", code).stdout.decode().split())
    assert "gitfs.client" in loaded and not loaded & {"pygit2", "pyfuse3", "datasets", "trio", "anyio", "lmdb"}


def test_one_client_serves_threads_and_forks(fs, origin):
    commit = origin.commit({"f": "0"})

    def roll_out(number):
        with fs.mount(origin.name, commit) as box:
            (box.path / "f").write_text(f"{number}\n")
            return box.diff().endswith(b"+%d\n" % number)

    with ThreadPoolExecutor(8) as pool:
        results = pool.map(roll_out, range(1, 25))
        if not (pid := os.fork()):
            try:
                os._exit(0 if roll_out(99) else 1)
            finally:
                os._exit(2)
        assert all(results) and os.waitpid(pid, 0)[1] == 0


def test_a_sandbox_can_be_pickled_found_and_closed_twice(fs, origin):
    box = fs.mount(f"{origin.name}@{origin.commit({'f': 'x'})}")
    assert fs.sandbox(box.id).path == box.path and fs.sandbox(box.path).id == box.id
    pickle.loads(pickle.dumps(box)).close()
    box.close()
    with pytest.raises(gitfs.NotFound):
        box.diff()


def test_two_mounts_on_one_path_make_one_sandbox(fs, origin, tmp_path):
    commit = origin.commit({"f": "x"})
    with ThreadPoolExecutor(8) as pool:
        tries = [pool.submit(fs.mount, origin.name, commit, tmp_path) for _ in range(8)]
    assert sorted(type(attempt.exception()).__name__ for attempt in tries) == ["Busy"] * 7 + ["NoneType"]


def test_a_sandbox_is_released_after_its_parent_folder_moved(host, fs, origin, tmp_path):
    box = fs.mount(origin.name, origin.commit({"f": "x"}), tmp_path / "a/box")
    (tmp_path / "a").rename(tmp_path / "b")
    assert box.diff() == b""
    box.close()
    assert os.listdir(tmp_path / "b/box") == []


@pytest.mark.parametrize(
    "options",
    [
        {"ttl": 0},
        {"ttl": "soon"},
        {"quota": "big"},
        {"quota": 5},
        {"owner": "root"},
        {"history": "all"},
        {"branch": "a b"},
    ],
    ids=str,
)
def test_bad_options_are_refused(fs, origin, options):
    with pytest.raises(gitfs.InvalidInput, match="; "):
        fs.mount(origin.name, origin.commit({"f": "x"}), **options)
    assert fs.sandboxes() == []


def test_a_misspelt_option_is_not_ignored(fs):
    with pytest.raises(TypeError, match="readonly"):
        fs.mount("a/b", "main", readonly=True)
