"""Installed outside the checkout, gitfs mounts."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import Origin, git, run

PROJECT = Path(__file__).parent.parent


@pytest.mark.timeout(300)
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_mounts(own_host, tmp_path, kind):
    source = Origin(tmp_path / "source", "source")
    shutil.copytree(PROJECT / "gitfs", source.path / "gitfs", ignore=shutil.ignore_patterns("__pycache__"))
    source.commit({name: (PROJECT / name).read_bytes() for name in ("pyproject.toml", "README.md")})
    pip, requirement = [sys.executable, "-m", "pip", "-q"], f"git+file://{source.path}"
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
    if kind == "wheel":
        run(*pip, "wheel", *offline, "-w", tmp_path, source.path, timeout=200)
        [requirement] = tmp_path.glob("gitfs_sandbox-*.whl")
    run(*pip, "install", *offline, "--target", tmp_path / "site", requirement, timeout=200)
    shutil.rmtree(source.path)
    origin = own_host.origin()
    commit = origin.commit({"f": "served"})
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    path = run(tmp_path / "site/bin/gitfs", "mount", f"{origin.name}@main", env=env, cwd="/").stdout.decode().strip()
    assert Path(path, "f").read_text() == "served" and git(path, "rev-parse", "HEAD") == commit
    where = run(sys.executable, "-c", "import gitfs; print(gitfs.__file__)", env=env, cwd="/").stdout.decode()
    assert where.startswith(str(tmp_path / "site"))


def test_the_demo_rewards_the_right_guesses(tmp_path):
    output = run(sys.executable, PROJECT / "tools/demo.py", env=os.environ | {"TMPDIR": str(tmp_path)}).stdout.decode()
    rewarded = [line.split("return ")[1][:5] for line in output.splitlines() if line.endswith("reward 1")]
    assert rewarded == ["a + b", "b + a"] and "['Add calc']" in output and not os.listdir(tmp_path)
