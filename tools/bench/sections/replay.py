"""A CodeScout run on sympy's rows: steps of 4 tasks by 8 rollouts at once, each making 5 searches."""

import contextlib
import functools
import hashlib
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tools.bench import peers
from tools.bench.bench import PATTERN, Bench, remove, rg
from tools.bench.host import Host
from tools.bench.inputs import Inputs, Repo
from tools.bench.results import Row
from tools.bench.timing import Failed, run, same

Task = dict[str, Any]
Workspace = Callable[[Task], contextlib.AbstractContextManager[Path]]
COPY, CLONE = "`cp -a`", "`git clone`"
TASKS, STEPS = 4, 3
SEARCHES = (PATTERN, r"class \w+Error", "def _eval_simplify", "import warnings", r"return \d{19}$|is_commutative = ")


def needs(inputs: Inputs) -> list[Repo]:
    inputs.rows()
    return [inputs.sympy()]


class Run:
    """One side's replay."""

    def __init__(self, bench: Bench) -> None:
        self._rollouts = bench.inputs.size(8, 2)
        self._searches = SEARCHES[: bench.inputs.size(5, 1)]
        self.overheads: list[float] = []
        self.answers: dict[str, set[bytes]] = {}
        self.stepping = 0.0

    def _rollout(self, workspace: Workspace, task: Task) -> None:
        start = time.perf_counter()
        with workspace(task) as folder:
            ready = time.perf_counter()
            outputs = [rg(folder, pattern) for pattern in self._searches]
            done = time.perf_counter()
        self.overheads.append(ready - start + time.perf_counter() - done)
        digest = hashlib.sha1(b"\n".join(sorted(b"".join(outputs).splitlines()))).digest()
        self.answers.setdefault(task["instance_id"], set()).add(digest)

    def step(self, batch: list[Task], workspace: Workspace) -> None:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(batch) * self._rollouts) as pool:
            list(pool.map(functools.partial(self._rollout, workspace), batch * self._rollouts))
        self.stepping += time.perf_counter() - start


def _with_gitfs(bench: Bench, name: str, host: Host, batches: Iterable[list[Task]]) -> Run:
    @contextlib.contextmanager
    def workspace(task: Task) -> Iterator[Path]:
        with host.fs.mount_task(task) as box:
            yield box.path

    replay = Run(bench)
    with bench.samples.read(name):
        for batch in host.fs.lookahead(batches):
            replay.step(batch, workspace)
        host.settle()
    return replay


def _with_copies(bench: Bench, name: str, batches: list[list[Task]]) -> Run:
    """`cp -a` copies one shared clone for each task. The other peer clones for each rollout."""
    mirror, replay, sources = bench.inputs.sympy().mirror, Run(bench), {}

    def clone(task: Task, *options: str) -> Path:
        peers.clone(mirror, target := bench.path(), *options, commit=task["base_commit"])
        return target

    @contextlib.contextmanager
    def workspace(task: Task) -> Iterator[Path]:
        if name == COPY:
            run("cp", "-a", sources[task["instance_id"]], target := bench.path())
        else:
            target = clone(task)
        yield target
        remove(target)

    with bench.samples.time(name), ThreadPoolExecutor(TASKS) as pool:
        for batch in batches:
            if name == COPY:
                clones = pool.map(lambda task: clone(task, "--shared"), batch)
                sources = dict(zip((task["instance_id"] for task in batch), clones, strict=True))
            replay.step(batch, workspace)
            list(pool.map(remove, sources.values()))
    return replay


def _searches_alone(bench: Bench, batch: list[Task]) -> Run:
    """The floor: a task's rollouts share a checkout that already exists."""
    replay, checkouts = Run(bench), {}
    for task in batch:
        checkouts[task["instance_id"]] = target = bench.path()
        peers.clone(bench.inputs.sympy().mirror, target, "--shared", commit=task["base_commit"])
    replay.step(batch, lambda task: contextlib.nullcontext(checkouts[task["instance_id"]]))
    return replay


def measure(bench: Bench) -> Iterator[Row]:
    samples, rows, steps = bench.samples, bench.inputs.rows(), bench.inputs.size(STEPS, 2)
    if len(rows) < steps * TASKS:
        raise Failed(f"a replay needs {steps * TASKS} sympy rows, and --rows has {len(rows)}")
    chosen = random.Random(0).sample(rows, steps * TASKS)
    batches = [chosen[start : start + TASKS] for start in range(0, len(chosen), TASKS)]
    runs = {}
    with bench.host() as builder, samples.time("prefetch"):
        same("the rows that are ready", builder.fs.prefetch(chosen).ready, len(chosen))
    runs[COPY] = _with_copies(bench, COPY, batches)
    with bench.host(packs_of=builder) as host:
        runs["gitfs"] = _with_gitfs(bench, "gitfs", host, batches)
    runs[CLONE] = _with_copies(bench, CLONE, batches[:1])
    runs["plain disk"] = _searches_alone(bench, batches[0])
    for name, replay in runs.items():
        for task, answers in replay.answers.items():
            same(f"what {name} found in {task}", answers, runs[COPY].answers[task])

    ours, wall, rollouts = runs["gitfs"], samples["gitfs"], len(runs["gitfs"].overheads)
    yield Row(
        f"Getting and dropping a workspace, mean of {rollouts} rollouts", statistics.mean(ours.overheads),
        "`git clone` from a local mirror (first step only)", statistics.mean(runs[CLONE].overheads), faster=100,
        chart="Replay: workspace time",
    )  # fmt: skip
    walls = {
        "`cp -a` of one clone for each task": samples[COPY],
        f"`git clone` (first step times {steps})": samples[CLONE] * steps,
    }
    best, other = sorted(walls.items(), key=lambda item: item[1])
    measure = f"Wall time of {steps} steps after `prefetch`, look-ahead and clean-up included"
    note = f"{wall - ours.stepping:.1f} s of it between steps"
    yield Row(measure, wall, *best, faster=3, requests=samples.requests("gitfs"), note=note, chart="Replay: wall time")
    yield Row(measure, wall, *other)
    yield Row(measure, wall, f"the searches alone (first step times {steps})", runs["plain disk"].stepping * steps)
    yield Row("The same plus `prefetch`, which builds the history packs", wall + samples["prefetch"], *best, faster=3)
