"""The command line."""

import signal
import sys
from pathlib import Path

import click

from tools.bench import results, runner
from tools.bench.inputs import Inputs, Missing
from tools.bench.sections import SECTIONS


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option("--cache", type=click.Path(file_okay=False, resolve_path=True, path_type=Path), required=True)
@click.option("--remote", default="https://github.com/{repo}.git")
@click.option("--rows", type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path))
@click.option("--rounds", type=click.IntRange(1, 9))
@click.option("--timeout", type=click.FloatRange(0), default=300)
@click.option("--quick", is_flag=True)
def main(sections, cache, remote, rows, rounds, timeout, quick):
    """Measure gitfs beside its peers."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    cache.mkdir(parents=True, exist_ok=True)
    inputs = Inputs(cache, remote, rows, quick)
    runner.isolate_environment(inputs)
    for name in sections or SECTIONS:
        try:
            outcome = runner.run_section(name, inputs, rounds or inputs.size(5, 1), timeout)
        except Missing as error:
            click.echo(f"{name} is left out: {error}", err=True)
            continue
        click.echo(f"{name}: {outcome.seconds:.0f} s {outcome.problem}", err=True)
        results.update(cache / ("quick.json" if quick else "results.json"), name, outcome)


if __name__ == "__main__":
    main()
