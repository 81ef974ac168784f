"""What a section works with."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from tools.bench.host import Host
from tools.bench.inputs import Inputs
from tools.bench.timing import Samples, run, take_turns

RG = ("rg", "--no-config", "-n", r"def get_\w+\(", ".")
FIRST_FILE = "README.rst"


def rg(folder: Path) -> bytes:
    return run(*RG, cwd=folder)


def first_byte(folder: Path) -> bytes:
    with open(folder / FIRST_FILE, "rb", buffering=0) as file:
        return file.read(1)


def remove(folder: Path) -> None:
    run("rm", "-rf", "--", folder)


class Bench:
    def __init__(self, inputs: Inputs, folder: Path, rounds: int) -> None:
        self.inputs = inputs
        self.folder = folder
        self.rounds = rounds
        self._hosts: list[Host] = []
        self._numbers = itertools.count()
        self.samples = Samples(lambda: self._hosts[-1].requests())

    def path(self) -> Path:
        """A new name in the section's folder."""
        return self.folder / str(next(self._numbers))

    def take_turns(self, *contenders: Callable[[], object], times: int = 1) -> None:
        take_turns(self.rounds * times, contenders)

    @contextlib.contextmanager
    def host(self) -> Iterator[Host]:
        """A running daemon on a new root, with the store filled and no view of anything that is measured."""
        host = Host(self.path())
        with host.fs.mount(self.inputs.tiny().name, "main") as box:
            first_byte(box.path)
        host.settle()
        self._hosts.append(host)
        yield host  # after a failure, the teardown of the section's folder stops it
        host.check()
        self._hosts.pop().stop()
