"""One life of the engine's process, seen from its parent."""

import asyncio
import socket
import subprocess
from typing import Any

from auricle.child import PYTHON, start_child
from auricle.engine import wire
from auricle.errors import SetupError
from auricle.sizes import MiB

COMMAND = (*PYTHON, "-m", "auricle.engine.worker")
ENVIRONMENT = {
    # Segments grow in place, so freed blocks do not strand memory that the plan counts on.
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    # Threads spin across the gaps within a step, but soon sleep when another process has a partner's core.
    "GOMP_SPINCOUNT": "10000",
    # glibc reuses a step's tensors, rather than unmap them and fault them in again. Idle, the engine trims.
    "MALLOC_MMAP_THRESHOLD_": str(32 * MiB),
    "MALLOC_TRIM_THRESHOLD_": str(64 * MiB),
    # Cached slivers of aligned allocations keep freed tensors from merging, which doubles the heap.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
    # oneDNN compiles a kernel for every shape, and by default keeps a thousand in each of two caches. The
    # worker sizes the other for its model.
    "LRU_CACHE_CAPACITY": "16",
}


class EngineProcess:
    def __init__(
        self, child: subprocess.Popen[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ):
        self._child, self._reader, self._writer = child, reader, writer
        self.pid = child.pid

    @classmethod
    async def start(cls, device: str, spool_fd: int) -> "EngineProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            streams = await asyncio.open_connection(sock=ours)
            child = start_child(COMMAND, [theirs.fileno(), spool_fd], [device], ENVIRONMENT)
        return cls(child, *streams)

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.pack(message))

    async def receive(self) -> Any:
        """Raises EOFError once the process has gone."""
        try:
            return await wire.receive(self._reader)
        except ConnectionError as error:
            raise EOFError from error

    async def receive_during_setup(self) -> Any:
        try:
            message = await self.receive()
        except EOFError:
            status = await self.end()
            raise SetupError(f"The engine's process ended while starting, with status {status}.") from None
        if isinstance(message, SetupError):
            raise message
        return message

    def kill(self) -> None:
        self._child.kill()
        self._writer.transport.abort()

    async def end(self) -> int:
        """Returns once the process, and so its memory, is gone."""
        self.kill()
        while self._child.poll() is None:
            await asyncio.sleep(0.005)
        with self._child:  # Leaving closes the lifeline.
            return self._child.returncode
