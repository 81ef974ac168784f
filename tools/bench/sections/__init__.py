"""Each section is a module with `needs(inputs)`, the repos that it mounts, and `measure(bench)`, which yields rows."""

from tools.bench.sections import (
    backends,
    branches,
    checkout,
    git,
    growth,
    packs,
    replay,
    rows,
    scale,
    siblings,
    snapshots,
)

_MODULES = (checkout, git, packs, siblings, replay, rows, branches, snapshots, backends, scale, growth)
SECTIONS = {module.__name__.rpartition(".")[2]: module for module in _MODULES}
