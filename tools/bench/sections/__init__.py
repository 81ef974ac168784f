"""Each section is a module with `needs(inputs)`, the repos that it mounts, and `measure(bench)`, which yields rows."""

from tools.bench.sections import checkout

SECTIONS = {module.__name__.rpartition(".")[2]: module for module in (checkout,)}
