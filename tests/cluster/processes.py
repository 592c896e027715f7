import re
from pathlib import Path

import psutil


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def session_folder(processes):
    """Where Ray keeps a node's logs and sockets."""
    arguments = " ".join(part for process in processes for part in process.cmdline())
    return Path(re.search(r"--session[-_]dir=(\S+)", arguments)[1])
