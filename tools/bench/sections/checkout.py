"""Getting a checkout of Django, searching it and throwing it away."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from tools.bench import peers
from tools.bench.bench import Bench, first_byte, remove, rg
from tools.bench.host import Host
from tools.bench.inputs import Inputs, Repo
from tools.bench.results import Row
from tools.bench.timing import run, same, same_lines

FLOOR = "an overlay on a plain checkout"
FIND = ("find", ".", "-name", "*.py")


def _sizes(inputs: Inputs) -> tuple[int, int]:
    return inputs.size(7_000, 70), inputs.size(100_000, 1_000)


def needs(inputs: Inputs) -> list[Repo]:
    return [inputs.django(), inputs.variants(), *map(inputs.files, _sizes(inputs))]


def measure(bench: Bench) -> Iterator[Row]:
    plain = bench.inputs.checkout()
    with bench.host() as host:
        yield from _cached_reads(bench, host, plain)
        yield from _footprint(bench, host)
        yield from _command(bench, host)
        yield from _checkouts(bench, host, plain)


def _cached_reads(bench: Bench, host: Host, plain: Path) -> Iterator[Row]:
    samples, repo = bench.samples, bench.inputs.django()
    tools = {"rg": rg, "find": lambda folder: run(*FIND, cwd=folder)}
    with host.fs.mount(repo.name, "main") as box:
        for tool in tools.values():
            tool(box.path)
    for name, tool in tools.items():
        expected = tool(plain)

        def ours(name=name, tool=tool, expected=expected) -> None:
            with host.fs.mount(repo.name, "main") as box, samples.read(name):
                found = tool(box.path)
            same_lines(name, found, expected)
            host.settle()

        def disk(name=name, tool=tool) -> None:
            with samples.time(f"plain {name}"):
                tool(plain)

        def floor(name=name, tool=tool) -> None:
            with peers.overlay(plain, bench.path()) as merged, samples.time(f"floor {name}"):
                tool(merged)

        bench.take_turns(ours, disk, *[floor] * (os.geteuid() == 0), times=2)
        measure = f"`{name}` in a new sandbox on a cached view"
        yield Row(
            measure, samples[name], "plain disk", samples[f"plain {name}"], within=1.4,
            requests=samples.requests(name), requests_under=20, chart=f"{name}, view cached",
        )  # fmt: skip
        if os.geteuid() == 0:
            yield Row(measure, samples[name], FLOOR, samples[f"floor {name}"])


def _footprint(bench: Bench, host: Host) -> Iterator[Row]:
    memory = host.memory()
    yield Row("Memory of all our processes, Django cached", memory.pss, unit="B", under=250e6, note=memory.note)
    count, before = bench.inputs.size(100, 5), host.disk_usage()
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(host.fs.mount(bench.inputs.django().name, "main"))
        each = (host.disk_usage() - before) / count
    host.settle()
    yield Row("Disk for each untouched sandbox", each, unit="B", under=64 << 10)


def _command(bench: Bench, host: Host) -> Iterator[Row]:
    samples, expected = bench.samples, first_byte(bench.inputs.checkout())

    def ours() -> None:
        with samples.time("command"):
            printed = host.cli("mount", f"{bench.inputs.django().name}@main")
        with host.fs.sandbox(os.fsdecode(printed).strip()) as box:
            same("the first byte", first_byte(box.path), expected)

    def python() -> None:
        with samples.time("python"):
            run(sys.executable, "-c", "pass")

    bench.take_turns(ours, python, times=3)
    host.settle()
    bare = samples["python"]
    yield Row("`gitfs mount` as a process", samples["command"], "`python -c pass`", bare, under=bare + 0.15)


def _checkouts(bench: Bench, host: Host, plain: Path) -> Iterator[Row]:
    samples, inputs = bench.samples, bench.inputs
    django, variants, (few, many) = inputs.django(), inputs.variants(), _sizes(inputs)
    expected, matches = first_byte(plain), rg(plain)
    peers.clone(django.mirror, mirror := bench.path(), "--bare")
    copiers, numbers = peers.copiers(mirror, plain), itertools.count()
    with host.fs.mount(variants.name, "main") as box:
        rg(box.path)

    def copy(name: str) -> None:
        with samples.time(name):
            copiers[name](target := bench.path())
            first_byte(target)
        if name == peers.SHARED:
            with samples.time("rg in a clone"):
                rg(target)
            samples.add("clone and rg", samples.series[name][-1] + samples.series["rg in a clone"][-1])
            with samples.time("rm"):
                remove(target)
        remove(target)

    def floor() -> None:
        with contextlib.ExitStack() as stack, samples.time(FLOOR):
            first_byte(stack.enter_context(peers.overlay(plain, bench.path())))

    def mount(on: Host, name: str, repo: Repo, rev: str = "main", byte: bytes = expected) -> None:
        with samples.read(name):
            box = on.fs.mount(repo.name, rev)
            found = first_byte(box.path)
        same("the first byte", found, byte)
        box.close()

    def used_view() -> None:
        for _ in range(5):
            mount(host, "used", django)
        box = host.fs.mount(django.name, "main")
        rg(box.path)
        with samples.time("close"):
            box.close()
        same("whether a closed sandbox is mounted", os.path.ismount(box.path), False)
        host.settle()

    def new_commits() -> None:
        number = next(numbers)
        for kind in ("sibling", "distant"):
            mount(host, kind, variants, f"{kind}-{number}")
            host.settle()

    def new_repos() -> None:
        with bench.host() as new:
            mount(new, "unrelated", django)
            for count in (few, many):
                new.settle()
                mount(new, f"files {count}", inputs.files(count), byte=b"A")

    def first_search() -> None:
        with bench.host() as new, samples.read("cold"):
            found = rg(new.fs.mount(django.name, "main").path)
        same_lines("rg", found, matches)

    copies = [functools.partial(copy, name) for name in copiers]
    bench.take_turns(used_view, new_commits, new_repos, first_search, *copies, *[floor] * (os.geteuid() == 0))

    fastest = samples.least(copiers)
    for name, what, faster, chart in (
        ("used", "view used before", 100, "Mount, view used before"),
        ("sibling", "a never-mounted sibling (3 files differ)", 20, "Mount, new sibling commit"),
        ("distant", "a never-mounted commit, too far from the others to share a view", 20, ""),
        ("unrelated", "a tree unrelated to any view", 20, "Mount, unrelated tree"),
    ):
        measure = f"Mount to first byte, {what}"
        yield Row(measure, samples[name], *fastest, faster=faster, requests=samples.requests(name), chart=chart)
    for peer in (*copiers, FLOOR):
        if peer != fastest[0] and peer in samples.series:
            yield Row("Mount to first byte, view used before", samples["used"], peer, samples[peer])
    yield Row(
        f"Mount to first byte, a never-mounted tree of {many:,} files", samples[f"files {many}"],
        f"{few:,} files", samples[f"files {few}"], within=2, requests=samples.requests(f"files {many}"),
    )  # fmt: skip
    yield Row(
        "Mount plus first `rg`, nothing cached by gitfs", samples["cold"], f"{peers.SHARED} plus `rg`",
        samples["clone and rg"], within=1.5, requests=samples.requests("cold"), chart="Mount + rg, nothing cached",
    )  # fmt: skip
    yield Row(
        "`close()`, as the caller sees it", samples["close"], "`rm -rf`", samples["rm"], faster=100, chart="close"
    )
