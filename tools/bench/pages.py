"""Which pages of physical memory hold a file. Only root may ask."""

import array
import contextlib
import ctypes
import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path

from tools.bench.timing import Failed

FRAME_MASK = (1 << 55) - 1


@contextlib.contextmanager
def frames(paths: Iterable[Path]) -> Iterator[set[int]]:
    """The page cache's frames for these non-empty files, which stay mapped for the block."""
    found = set()
    with contextlib.ExitStack() as stack, open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for path in paths:
            with open(path, "rb") as file:  # ctypes needs a writable map; until it is written, it copies nothing
                mapped = stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
            count = len(mapped[:: mmap.PAGESIZE])
            pagemap.seek(ctypes.addressof(ctypes.c_char.from_buffer(mapped)) // mmap.PAGESIZE * 8)
            found |= {entry & FRAME_MASK for entry in array.array("Q", pagemap.read(8 * count))}
        if 0 in found:
            raise Failed("the kernel hides page frames; run as root")
        yield found
