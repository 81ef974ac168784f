"""A worker: pyfuse3 on one end of the keeper's socket pair. It keeps nothing that another cannot rebuild."""

import gc
import os
import sys
from pathlib import Path

import pyfuse3
import trio

from gitfs import logs
from gitfs.fuse.board import Board
from gitfs.fuse.listings import Listings
from gitfs.fuse.loop import Loop
from gitfs.fuse.operations import Operations
from gitfs.fuse.table import Table
from gitfs.layout import Layout
from gitfs.store.cache import Cache
from gitfs.store.store import Store
from gitfs.view.content import Content


def main() -> None:
    logs.start("worker")
    root, store_path, channel, table_fd, board_fd = sys.argv[1:]
    layout, table = Layout(Path(root)), Table(int(table_fd))
    store, cache = Store(Path(store_path), layout.staging), Cache(layout.cache, layout.tmp)
    listings, content = Listings(layout, store, cache, table), Content(layout, store, cache)
    sys.setswitchinterval(0.0005)  # a thread that builds an index must not hold up the loop
    loop = Loop(int(channel))
    pyfuse3.init(Operations(loop, Board(int(board_fd)), listings, content), f"/dev/fd/{channel}", set())
    gc.freeze()
    gc.set_threshold(50_000)  # listings are many small tuples, and hold no cycles
    trio.run(loop.run, lambda: os._exit(0))  # a thread's half-done work is safe to drop


if __name__ == "__main__":
    main()
