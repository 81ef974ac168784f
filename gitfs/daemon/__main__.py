"""python -m gitfs.daemon ROOT LOCK [FUSE TABLE BOARD], as `gitfs.processes.spawn_daemon` starts it."""

import os
import sys

from gitfs import config, logs
from gitfs.daemon.main import run
from gitfs.errors import GitfsError, from_os_error

try:
    run(config.load(sys.argv[1]), int(sys.argv[2]), [int(fd) for fd in sys.argv[3:]], os.environ)
except (GitfsError, OSError) as error:
    logs.log("error", "cannot start", why=from_os_error(error) if isinstance(error, OSError) else error)
    os._exit(1)
