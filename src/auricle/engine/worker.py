"""The entry point of the engine's process: `python -m auricle.engine.worker SOCKET_FD SPOOL_FD DEVICE`."""

import gc
import logging
import os
import queue
import socket
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

from auricle.child import die_with_parent
from auricle.engine import wire
from auricle.errors import SetupError


def _listen(link: socket.socket, inbox: "queue.SimpleQueue[Any]") -> None:
    """An engine that can no longer hear its supervisor ends."""
    try:
        with link.makefile("rb") as stream:
            while stream.peek(1):
                inbox.put(wire.read(stream))
    finally:
        os._exit(1)


def main(link: socket.socket, spool_fd: int, device: str) -> None:
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(link, inbox), daemon=True).start()
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending, suppress(ConnectionError):
            link.sendall(wire.pack(message))

    gc.disable()  # Importing PyTorch makes many objects and no garbage.
    from auricle.engine.device import detect_hardware
    from auricle.engine.loop import Loop

    gc.freeze()
    gc.enable()
    try:
        send(detect_hardware(device))
        load = inbox.get()
        # Whisper's windows come in many lengths, but each of its layers needs only a few kernels.
        num_kernels = 16 if load.spec.geometry.cross_attends else 64
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(num_kernels))
        loop = Loop(load, spool_fd, inbox, send)
    except SetupError as error:
        send(error)
    else:
        loop.run()


if __name__ == "__main__":
    die_with_parent()
    logging.basicConfig(format="%(asctime)s %(levelname)s engine: %(message)s")
    try:
        main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # A lost GPU can hang an orderly exit.
