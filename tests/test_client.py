import gitfs
from tests.support import dump, git


def test_a_sandbox_is_a_clean_checkout_whose_edits_become_a_patch(fs, origin, tmp_path):
    commit = origin.commit({"a.py": "one\n", "pkg/run": ("exec", "#!/bin/sh\n"), "link": ("link", "a.py")})
    with fs.mount(origin.name, "main") as box:
        assert isinstance(box, gitfs.Sandbox)
        assert box.commit == git(box.path, "rev-parse", "HEAD") == commit
        assert dump(box.path) == dump(origin.checkout(commit, tmp_path / "clone"))
        (box.path / "a.py").write_text("two\n")
        assert box.diff().endswith(b"-one\n+two\n")
    assert not box.path.exists()
