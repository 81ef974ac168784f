"""Resolving dataset rows to tasks."""

import hashlib
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from gitfs.tasks import read_rows, resolve
from tools.bench.bench import Bench
from tools.bench.inputs import Inputs, Repo
from tools.bench.results import Row
from tools.bench.timing import Samples, run, same

UNUSED_BYTES = 400
PEAK_MEMORY = """
import re, sys
from gitfs.tasks import read_rows, resolve
tasks = [resolve(row) for row in read_rows(sys.argv[1])]
print(len(tasks), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def needs(inputs: Inputs) -> list[Repo]:
    return []


def _rows(count: int, unused: int) -> list[dict[str, str]]:
    text = random.Random(0).randbytes
    return [
        {
            "instance_id": f"owner__repo{number % 128}-{number}",
            "repo": f"owner/repo{number % 128}",
            "base_commit": hashlib.sha1(b"%d" % number).hexdigest(),
            "problem_statement": text(unused // 2).hex(),
        }
        for number in range(count)
    ]


def _write(path: Path, rows: list[dict[str, str]]) -> Path:
    if path.suffix == ".jsonl":
        with open(path, "w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    else:
        from pyarrow import Table, parquet

        parquet.write_table(Table.from_pylist(rows), path)
    return path


def _parse(path: Path) -> list[dict[str, str]]:
    if path.suffix == ".jsonl":
        with open(path) as file:
            return list(map(json.loads, file))
    from pyarrow import parquet

    return parquet.read_table(path).to_pylist()


def measure(bench: Bench) -> Iterator[Row]:
    count = bench.inputs.size(50_000, 500)
    narrow, wide = _rows(count, UNUSED_BYTES), _rows(count, 10 * UNUSED_BYTES)
    for kind, parser in (("jsonl", "`json.loads` of each line"), ("parquet", "`read_table().to_pylist()`")):
        small, large = (_write(bench.path().with_suffix(f".{kind}"), rows) for rows in (narrow, wide))
        samples = _times(bench, small, [(row["repo"], row["base_commit"]) for row in narrow])
        yield Row(f"Resolving {count:,} rows, {kind}", samples["resolve"], parser, samples["parse"], within=10)
        yield Row(
            f"Peak RSS of that, with {10 * UNUSED_BYTES:,} unused bytes a row", _peak(large, count),
            f"with {UNUSED_BYTES}", _peak(small, count), "B", within=1.2,
        )  # fmt: skip


def _times(bench: Bench, path: Path, expected: list[tuple[str, str]]) -> Samples:
    samples = Samples()

    def ours() -> None:
        with samples.time("resolve"):
            tasks = [resolve(row) for row in read_rows(path)]
        same("the tasks", [(task.repo, task.rev) for task in tasks], expected)

    def parse() -> None:
        with samples.time("parse"):
            _parse(path)

    bench.take_turns(ours, parse, times=0.6)
    return samples


def _peak(path: Path, count: int) -> int:
    resolved, kibibytes = map(int, run(sys.executable, "-c", PEAK_MEMORY, path).split())
    same("the number of tasks", resolved, count)
    return kibibytes << 10
