"""Eight rollouts try to fix one bug, each in its own sandbox, and a fresh sandbox grades each patch."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gitfs

GUESSES = ["a - b", "a * b", "a + b", "a // b", "b - a", "b + a", "a | b", "max(a, b)"]
TEST = "from calc import add\n\nassert add(2, 3) == 5\n"


def git(folder: Path, *arguments: str, stdin: bytes | None = None) -> str:
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-c", "user.name=demo", "-c", "user.email=demo@localhost", *arguments]
    return subprocess.run(command, cwd=folder, env=env, input=stdin, check=True, capture_output=True).stdout.decode()


def make_project(folder: Path) -> None:
    folder.mkdir()
    git(folder, "init")
    (folder / "test_calc.py").write_text(TEST)
    for body, message in (("0", "Add calc"), ("a + b", "Fix add")):
        (folder / "calc.py").write_text(f"def add(a, b):\n    return {body}\n")
        git(folder, "add", "-A")
        git(folder, "commit", "-m", message)


def roll_out(fs: gitfs.Client, repo: str) -> None:
    start = time.perf_counter()
    boxes = [fs.mount(repo, "HEAD~1") for _ in GUESSES]
    print(f"Mounted {len(boxes)} sandboxes of {repo}@HEAD~1 in {(time.perf_counter() - start) * 1000:.0f} ms.")
    print(f"The fix is not in their history: {git(boxes[0].path, 'log', '--all', '--format=%s').splitlines()}\n")
    for box, guess in zip(boxes, GUESSES, strict=True):
        (box.path / "calc.py").write_text(f"def add(a, b):\n    return {guess}\n")
    for box, guess in zip(boxes, GUESSES, strict=True):
        with box, fs.mount(repo, "HEAD~1") as grader:
            git(grader.path, "apply", stdin=box.diff())
            failed = subprocess.run([sys.executable, "test_calc.py"], cwd=grader.path, capture_output=True).returncode
            print(f"  sandbox {box.id}  return {guess:<10} reward {0 if failed else 1}")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="gitfs-demo-", dir=os.environ.get("TMPDIR", "/var/tmp")) as folder:
        fs = gitfs.Client(Path(folder, "root"))
        make_project(Path(folder, "calc"))
        try:
            roll_out(fs, fs.fetch(Path(folder, "calc")))
        except gitfs.GitfsError as error:
            sys.exit(f"gitfs: {error}")
        finally:
            subprocess.run([sys.executable, "-m", "gitfs", "--root", fs.root, "daemon", "stop"], check=True)


if __name__ == "__main__":
    main()
