"""A Ray node that listens on loopback and contacts nobody: `python -m auricle.cluster.node CORES [HEAD]`.

It prints its address. Once its input closes, which a parent's death does too, it ends all that it started.
"""

import sys
import tempfile
from typing import Any

from ray._private.node import Node
from ray._private.parameter import RayParams

from auricle.child import kill_children
from auricle.sizes import MiB

# Only the links' windows pass through it.
OBJECT_STORE_BYTES = 256 * MiB
SYSTEM_CONFIG: dict[str, Any] = {
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "worker_niceness": 0,  # By default the proxies and the engines would yield to everything else.
}


class _QuietNode(Node):
    def start_api_server(self, **_: object) -> None:
        """Even with its page and usage reports off, the dashboard queries the clouds' metadata addresses."""


def main(cores: str, head: str | None = None) -> None:
    # Not in TMPDIR, which can be too long for the path of a socket.
    with tempfile.TemporaryDirectory(prefix="auricle-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        parameters = RayParams(
            gcs_address=head,
            node_ip_address="127.0.0.1",
            num_cpus=int(cores),
            resources={"TPU": 0},  # Detecting one queries a metadata address too.
            object_store_memory=OBJECT_STORE_BYTES,
            temp_dir=folder,
            dashboard_agent_listen_port=0,
            no_monitor=True,
            _system_config={} if head else dict(SYSTEM_CONFIG),
        )
        try:
            node = _QuietNode(parameters, head=head is None, shutdown_at_exit=False)
            print(node.address, flush=True)
            sys.stdin.read()
        finally:
            kill_children()  # Ray's own way leaves its agents waiting for the processes that it killed first.


if __name__ == "__main__":
    main(*sys.argv[1:])
