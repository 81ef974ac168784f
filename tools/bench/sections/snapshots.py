"""Forks, resets and layers on Django with 20 files changed, and Django's own tests."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from tools.bench import generate, peers
from tools.bench.bench import Bench, edit, first_byte, python_files, remove
from tools.bench.host import Host
from tools.bench.inputs import Inputs, Repo
from tools.bench.results import Row
from tools.bench.timing import Failed, git, run, same, same_lines

DJANGO_TESTS = ("basic", "lookup", "aggregation", "forms_tests.field_tests", "template_tests.filter_tests")


def needs(inputs: Inputs) -> list[Repo]:
    inputs.checkout()
    if not inputs.quick:
        inputs.django_requirements()
    return [inputs.django()]


def measure(bench: Bench) -> Iterator[Row]:
    repo = bench.inputs.django()
    clone = peers.warm_clone(repo.mirror, bench.path(), "main")
    with bench.host() as host:
        for part in (_reset, _fork, _layer, _tests):
            yield part(bench, host, repo, clone)
            host.settle()


def _reset(bench: Bench, host: Host, repo: Repo, clone: Path) -> Row:
    samples, names, box = bench.samples, python_files(clone, 20), host.fs.mount(repo.name, "main")

    def ours() -> None:
        edit(box.path, names)
        git(box.path, "status")  # as an agent would have: a reset has more to drop after it
        with samples.time("reset"):
            box.reset()
        same("git status after a reset", git(box.path, "status", "--porcelain"), b"")
        host.settle()

    def theirs() -> None:
        edit(clone, names)
        git(clone, "status")
        with samples.time("git reset"):
            git(clone, "reset", "-q", "--hard")
            git(clone, "clean", "-qfdx")

    with box:
        bench.take_turns(ours, theirs)
    peer = "`git reset --hard && git clean -fdx`"
    return Row("`reset`", samples["reset"], peer, samples["git reset"], faster=10, chart="reset")


def _fork(bench: Bench, host: Host, repo: Repo, clone: Path) -> Row:
    samples, names, box = bench.samples, python_files(clone, 20), host.fs.mount(repo.name, "main")
    for folder in (box.path, clone):
        edit(folder, names)
    expected = git(clone, "diff", "--full-index")

    def ours() -> None:
        with samples.time("fork"):
            child = box.fork()
        with child:
            same_lines("a fork's edits", git(child.path, "diff", "--full-index"), expected)
        host.settle()

    def theirs() -> None:
        with samples.time("cp"):
            run("cp", "-a", clone, target := bench.path())
        remove(target)

    with box:
        bench.take_turns(ours, theirs)
    return Row("`fork`", samples["fork"], "`cp -a`", samples["cp"], faster=50, chart="fork")


def _layer(bench: Bench, host: Host, repo: Repo, clone: Path) -> Row:
    samples, count, expected = bench.samples, bench.inputs.size(20_000, 50), first_byte(clone)
    with host.fs.mount(repo.name, "main") as box:
        for name, content in generate.tree(count):
            (path := box.path / ".venv" / name.decode()).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        last = path.relative_to(box.path)
        host.fs.create_layer("built", sandbox=box)

    def mount(name: str, layer: str | None) -> None:
        with samples.time(name):
            box = host.fs.mount(repo.name, "main", layer=layer)
            found = first_byte(box.path)
        with box:
            same("the first byte", found, expected)
            if layer:
                same("a file of the layer", (box.path / last).read_bytes(), content)

    mount("first", "built")
    host.settle()
    bench.take_turns(lambda: mount("layer", "built"), lambda: mount("bare", None), times=6)
    return Row(
        f"Mount to first byte with a layer of {count:,} files", samples["layer"], "without", samples["bare"], within=2,
        note=f"the first took {samples['first'] * 1e3:.0f} ms",
    )  # fmt: skip


def _run_tests(inputs: Inputs, folder: Path) -> int:
    """How many tests passed. A generated tree has none, and is compiled instead."""
    if inputs.quick:
        return run(sys.executable, "-m", "compileall", ".", cwd=folder).count(b"Compiling")
    command = [sys.executable, "tests/runtests.py", "--parallel=1", *DJANGO_TESTS]
    env = os.environ | {"PYTHONPATH": f"{folder}:{inputs.django_requirements()}"}
    result = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode or not (ran := re.search(r"^Ran (\d+) tests", result.stderr, re.MULTILINE)):
        raise Failed(f"Django's tests failed in {folder}: {result.stderr[-300:]!r}")
    return int(ran[1])


def _tests(bench: Bench, host: Host, repo: Repo, clone: Path) -> Row:
    """Each run starts without bytecode, as a rollout does."""
    samples, counts = bench.samples, {}

    def ours(name: str = "tests") -> None:
        with host.fs.mount(repo.name, "main") as box:
            edit(box.path, python_files(clone, 20))
            with samples.read(name):
                counts["ours"] = _run_tests(bench.inputs, box.path)
        host.settle()

    def theirs() -> None:
        git(clone, "clean", "-qfdx")
        with samples.time("clone tests"):
            counts["clone"] = _run_tests(bench.inputs, clone)

    ours("uncached")
    bench.take_turns(ours, theirs, times=0.6)
    same("the number of tests", counts["ours"], counts["clone"])
    return Row(
        f"{counts['ours']:,} of Django's own tests, in a new sandbox on a cached view", samples["tests"], "a clone",
        samples["clone tests"], within=1.1, requests=samples.requests("tests"), chart="Django's tests",
        note=f"{samples['uncached']:.2f} s with no file cached",
    )  # fmt: skip
