"""`gitfs run`: mount, run, release."""

import os
import signal
import subprocess
import sys
from typing import Any

import click

from gitfs.cli import common, mounting
from gitfs.errors import InvalidInput


@click.command()
@click.argument("words", metavar="TARGET -- CMD...", nargs=-1)
@mounting.mount_options
def run(words: tuple[str, ...], **options: Any) -> None:
    """Run a command in a new sandbox, release it, and exit with the command's status."""
    target, command = (words[0], words[1:]) if words and mounting.needs_target(options) else (None, words)
    if not command:
        raise InvalidInput("there is no command to run; write `gitfs run REPO@REV -- CMD`")
    with mounting.mount(common.client(), target, None, options, tied=True) as box:
        process = subprocess.Popen(command, cwd=box.path, env={**os.environ, "PWD": str(box.path)})
        signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
        status = process.wait()
    sys.exit(status if status >= 0 else 128 - status)


COMMANDS = [run]
