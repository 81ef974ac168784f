"""Each dataset's rows, mounted: the agent can reach no fix and no clean code, and the grader has what it needs."""

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import dump, git, run
from tests.task_rows import write_rows

GOOD, BAD, TEST = "the correct code\n", "the faulty code\n", "the hidden test\n"
SMITH = "acme__widget.0badf00d"
BRANCH = f"{SMITH}.func_basic__k3j2h1g0"


class Case(NamedTuple):
    row: dict
    id: str
    commits: int  # how many the agent sees
    hidden: str  # a commit that the agent must not have
    tests_from: str | None = None  # where the grader's script checks the tests out of


@pytest.fixture(scope="module")
def cases(shared_host):
    """Prefetched, from remotes that are gone since."""
    pillow, smith = shared_host.origin("python-pillow/Pillow"), shared_host.origin(f"swesmith/{SMITH}")
    pillow.commit({"README": "past\n"})
    base, fix = pillow.commit({"code.py": BAD}), pillow.commit({"code.py": GOOD, "test.py": TEST})
    pillow.git("tag", "-a", "-m", "release", "v2")
    clean = smith.commit({"code.py": GOOD, "test.py": TEST})
    smith.git("checkout", "-q", "-b", BRANCH)
    smith.commit({"code.py": BAD}, "Bug Patch")
    tip = smith.commit({"test.py": None}, "Remove F2P Tests")
    smith.git("checkout", "-q", "main")
    bug = smith.git("diff", clean, tip) + "\n"
    bench = {"instance_id": "a__b-1", "repo": pillow.name, "base_commit": base, "patch": pillow.git("diff", base, fix)}
    pro = {"instance_id": f"instance_a__b-{fix}-vnan", "before_repo_set_cmd": f"git checkout {fix} -- test.py"}
    image, planted = f"someone/pillow_final:{fix}", {"instance_id": BRANCH, "repo": smith.name, "patch": bug}
    skyrl = {"data_source": "r2e-gym", "instance": {"repo": "pillow", "base_commit": fix, "instance_id": image}}
    found = {
        "swe-bench": Case(bench, "a__b-1", 2, fix),
        "swe-bench-pro": Case(bench | pro, pro["instance_id"], 2, fix, fix),
        "swe-smith": Case(planted, BRANCH, 1, clean, "HEAD~1"),
        "swe-smith-older": Case(planted | {"base_commit": tip}, BRANCH, 1, clean, f"{BRANCH}~1"),
        "codescout": Case(planted | {"base_commit": None, "use_patch": True}, BRANCH, 1, clean),
        "codescout-unpatched": Case(bench | {"use_patch": False}, "a__b-1", 2, fix),
        "r2e-gym": Case({"repo_name": "pillow", "commit_hash": fix, "docker_image": image}, image, 2, fix, fix),
        "skyrl-r2e": Case(skyrl, image, 2, fix, fix),
        "skyrl-bench": Case({"data_source": "swe-gym", "instance": json.dumps(bench)}, "a__b-1", 2, fix),
    }
    with pytest.MonkeyPatch.context() as patch:
        shared_host.enter(patch)
        assert shared_host.client().prefetch(case.row for case in found.values()).failures == []
    for origin in (pillow, smith):
        shutil.rmtree(origin.path)
    return found


FAMILIES = (
    "swe-bench swe-bench-pro swe-smith swe-smith-older codescout codescout-unpatched r2e-gym skyrl-r2e skyrl-bench"
)


@pytest.mark.parametrize("way", ["python", "command"])
@pytest.mark.parametrize("family", FAMILIES.split())
def test_agent_and_grader(host, fs, cases, family, way, tmp_path):
    case = cases[family]

    def mount(grader):
        if way == "python":
            return fs.mount_task(case.row, grader=grader).path
        dataset = write_rows(tmp_path, [{"instance_id": "another"}, case.row])
        return Path(host.out("mount", "--dataset", dataset, "--instance", case.id, *["--grader"] * grader))

    grader, agent = mount(True), mount(False)
    assert dump(agent) == dump(grader) and (agent / "code.py").read_text() == BAD
    assert git(agent, "status", "--short", "--branch") == "## main"
    assert git(agent, "rev-list", "--count", "--all", "--reflog") == str(case.commits)
    reachable = run("git", "cat-file", "--batch-all-objects", "--batch", cwd=agent).stdout
    reachable += b"".join(os.fsencode(path) + (data or b"") for path, (_, data) in dump(agent, skip=()).items())
    assert BAD.encode() in reachable
    assert [secret for secret in (GOOD, TEST, case.hidden, case.id) if secret.encode() in reachable] == []
    if case.tests_from:
        git(grader, "checkout", case.tests_from, "--", "test.py")
        assert (grader / "test.py").read_text() == TEST
    if family.startswith("swe-smith"):
        git(grader, "fetch")
        git(grader, "checkout", BRANCH)


def test_run_takes_a_task_with_other_column_names(host, cases, tmp_path):
    row = cases["swe-bench"].row
    dataset = write_rows(tmp_path, [{"name": "one", "project": row["repo"], "start": row["base_commit"]}])
    task = ["--dataset", dataset, "--column", "id=name", "--column", "repo=project", "--column", "rev=start"]
    assert host.out("run", *task, "--instance", "one", "--", "cat", "code.py") == BAD.strip()
    assert "two" in host.refused("mount", *task, "--instance", "two")
    assert "--instance" in host.refused("mount", *task)
    assert not host.client().sandboxes()
