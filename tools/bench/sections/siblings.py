"""Commits of Django that a rollout meets for the first time."""

import itertools
from collections.abc import Iterator

from tools.bench import peers
from tools.bench.bench import Bench, rg
from tools.bench.inputs import Inputs, Repo, row_of
from tools.bench.results import Row
from tools.bench.timing import git, same_lines


def needs(inputs: Inputs) -> list[Repo]:
    return [inputs.variants()]


def measure(bench: Bench) -> Iterator[Row]:
    samples, repo, numbers = bench.samples, bench.inputs.variants(), itertools.count()
    peers.clone(repo.mirror, plain := bench.path(), "--shared")

    def compare(name: str, found: bytes, commit: str) -> None:
        git(plain, "checkout", "-q", "--detach", commit)
        same_lines("rg", found, rg(plain))
        with samples.time(f"plain {name}"):
            rg(plain)

    def sibling() -> None:
        with samples.read("sibling"):
            box = host.fs.mount(repo.name, f"sibling-{next(numbers)}")
            found = rg(box.path)
        box.close()
        host.settle()
        compare("sibling", found, box.commit)

    def warmed() -> None:
        with bench.host() as new:
            for row in new.fs.lookahead([row_of(repo, "main")]):
                with samples.read("warmed"):
                    box = new.fs.mount_task(row)
                    found = rg(box.path)
            new.settle()
            compare("warmed", found, box.commit)

    with bench.host() as host:
        with host.fs.mount(repo.name, "main") as box:
            rg(box.path)
        host.settle()
        bench.take_turns(sibling, times=2)
    bench.take_turns(warmed, times=0.6)
    for name, what, within, chart in (
        ("sibling", "a never-seen sibling of a cached commit", 2, "Mount + rg, new sibling commit"),
        ("warmed", "a tree that only look-ahead has seen", 1.5, "Mount + rg, after look-ahead"),
    ):
        yield Row(
            f"Mount plus first `rg` on {what}", samples[name], "`rg` on plain disk", samples[f"plain {name}"],
            within=within, requests=samples.requests(name), chart=chart,
        )  # fmt: skip
