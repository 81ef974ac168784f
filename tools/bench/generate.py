"""Seeded repositories, made with `git fast-import`."""

import random
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from tools.bench.timing import Failed, git

Files = Iterable[tuple[bytes, bytes]]
FILES_PER_DIRECTORY = 10


def fast_import(repo: Path, stream: Iterable[bytes]) -> None:
    if not (repo / "HEAD").exists():
        git(repo.parent, "init", "-q", "--bare", "-b", "main", repo)
    command = ["git", "-c", "fastimport.unpackLimit=0", "fast-import", "--quiet"]
    with subprocess.Popen(command, cwd=repo, stdin=subprocess.PIPE) as process:
        process.stdin.writelines(stream)
    if process.returncode:
        raise Failed(f"git fast-import failed in {repo}")


def commit(branch: str, files: Files, parent: str = "", number: int = 0) -> Iterator[bytes]:
    yield f"commit refs/heads/{branch}\ncommitter B <b@example.com> {1_700_000_000 + number} +0000\n".encode()
    yield b"data 7\nchange\n" + (f"from {parent}\n".encode() if parent else b"")
    for path, content in files:
        yield from (b"M 100644 inline %b\ndata %d\n" % (path, len(content)), content, b"\n")


def source(seed: str, functions: int = 8) -> bytes:
    numbers = random.Random(seed)
    return "".join(
        f"def get_{numbers.getrandbits(16):04x}(self):\n    return {numbers.getrandbits(64)}\n\n"
        for _ in range(functions)
    ).encode()


def tree(count: int) -> Files:
    """Python files, ten to a directory and ten directories to the next. No two sizes of tree share a file."""
    yield b"README.rst", b"A generated tree of %d files\n" % count
    for number in range(count - 1):
        folders = "/".join(f"d{digit}" for digit in str(number // FILES_PER_DIRECTORY))
        yield f"{folders}/m{number}.py".encode(), source(f"{count} {number}")


def flat(count: int) -> Files:
    return ((b"flat/f%d" % number, b"%d of %d\n" % (number, count)) for number in range(count))


def large(size: int) -> Files:
    """One file that compresses by about half."""
    numbers, step = random.Random(size), 1 << 20
    chunks = (numbers.randbytes(min(step, size - start) // 2).hex().encode() for start in range(0, size, step))
    yield b"large", b"".join(chunks)


def history(files: int, commits: int) -> Iterator[bytes]:
    first = dict(tree(files))
    yield from commit("main", first.items())
    for number in range(1, commits):
        paths = random.Random(number).sample(list(first), 3)
        yield from commit("main", ((path, first[path] + b"# %d\n" % number) for path in paths), number=number)


def variants(checkout: Path, prefix: str, branches: int, changes: int) -> Iterator[bytes]:
    """Branches off main, in each of which `changes` Python files gain a function."""
    paths = git(checkout, "ls-files", "-z", "*.py").split(b"\0")[:-1]
    for number in range(branches):
        branch = f"{prefix}-{number}"
        added = f"\ndef get_{prefix}_{number}(self):\n    pass\n".encode()
        chosen = random.Random(branch).sample(paths, changes)
        edited = ((path, (checkout / path.decode()).read_bytes() + added) for path in chosen)
        yield from commit(branch, edited, parent="refs/heads/main^0")


def tasks(name: str, count: int) -> Iterator[bytes]:
    """Branches named as SWE-smith names them."""
    yield from commit("main", tree(20))
    for number in range(count):
        yield from commit(f"{name}.bug__{number}", [(b"d0/m0.py", b"%d\n" % number)], parent="refs/heads/main")
