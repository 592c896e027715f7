"""Child processes that never outlive their parent, however it ends."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

# -P: a file in the user's working directory must not shadow a module.
PYTHON = (sys.executable, "-P")
LIFELINE_FD = 0


def start_child(
    command: Sequence[str], fds: Sequence[int], settings: Sequence[object], environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """The child inherits `fds`, and gets their numbers and then `settings` as its arguments.

    The user's own variables win over `environment`.
    """
    own = {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        # No child multiplies matrices with numpy, whose threads would only take memory and cores.
        "OPENBLAS_NUM_THREADS": "1",
    }
    return subprocess.Popen(
        [*command, *map(str, (*fds, *settings))],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=fds,
        env={**environment, **os.environ, **own},
        process_group=0,  # Ctrl-C is for the parent to act on.
    )


def die_with_parent() -> None:
    """For the child. The parent never writes to the lifeline, so the only event on it is the parent's end."""
    if sys.platform == "linux":
        # The kernel's signal also ends a process that is stopped, or stuck with the interpreter's lock.
        fcntl.fcntl(LIFELINE_FD, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(LIFELINE_FD, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(LIFELINE_FD, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(LIFELINE_FD, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def kill_children() -> None:
    """All descendants. They are listed first, since one whose parent has died can no longer be found."""
    import psutil  # The children that import this module have no use for it.

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
