"""The shared store, by the commands in docs/clusters.md."""

import json
import os
import sys
from pathlib import Path

from tests.integrations.support import BUGGY, buggy_task, examples
from tests.support import Host, dump, run, write


def test_a_host_with_no_origin_mounts_what_another_put_on_the_share(own_host, tmp_path):
    origin, compute, share = own_host.origin(), Host(own_host.folder / "compute"), tmp_path / "share"
    first = buggy_task(origin)
    origin.git("update-ref", "refs/pull/1/head", pull := origin.commit({"README": "only a pull request has this"}))
    origin.git("reset", "--hard", "HEAD~")
    later = first | {"instance_id": "test__later-2", "base_commit": pull}
    fill, use = examples("clusters.md", "A shared store")
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}", "share": str(share)}
    apart = {"GITFS_ROOT": str(compute.root), "GITFS_REMOTE": "/nonexistent/{repo}"}

    def fill_then_mount(row):
        write(tmp_path, {"train.jsonl": json.dumps(row)})
        run("sh", "-ec", fill, cwd=tmp_path, env=env)
        before = dump(share)
        result = run("sh", "-ec", use, cwd=tmp_path, env=env | apart | {"id": row["instance_id"]})
        assert dump(share) == before
        return Path(os.fsdecode(result.stdout).strip())

    try:
        paths = [fill_then_mount(first), fill_then_mount(later)]
        own_host.cli("daemon", "stop")
        run("rm", "-rf", share)
        assert (paths[0] / "add.sh").read_text() == BUGGY
        assert dump(paths[1]) == dump(origin.checkout(pull, tmp_path / "clone"))
    finally:
        assert not compute.tear_down()
