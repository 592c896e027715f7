"""A decoder process: `python -m auricle.audio.worker SOCKET_FD MAX_BYTES`.

It keeps any number of recordings open and decodes a little of one for each request.
"""

import json
import os
import resource
import socket
import sys
import time
from contextlib import suppress
from dataclasses import asdict

import av
import psutil

from auricle.audio.container import Complaints
from auricle.audio.mono import MAX_BLOCK_SAMPLES
from auricle.audio.recording import decode
from auricle.audio.span import Span
from auricle.audio.spool import Samples
from auricle.audio.wire import REPLY_SAMPLES, REPLY_SIZES, REQUEST, TOO_MUCH_MEMORY, Status, Verb
from auricle.child import die_with_parent
from auricle.errors import BadAudio
from auricle.sizes import MiB

TURN_S = 0.2
# The data limit leaves out code, more of which becomes resident with each codec that is used.
CODE_BYTES = 24 * MiB


class Recording:
    def __init__(self, fd: int, max_s: float, headerless: str, complaints: Complaints) -> None:
        self._fd = fd
        self.status = Status()
        self._blocks = decode(Span(fd, 0, os.fstat(fd).st_size), max_s, headerless, complaints, self.status)

    def take_turn(self) -> list[Samples]:
        """Decodes until a reply is full or the turn is over."""
        blocks, num_samples, deadline = [], 0, time.monotonic() + TURN_S
        try:
            for block in self._blocks:
                if len(block):
                    blocks.append(block)
                num_samples += len(block)
                if num_samples > REPLY_SAMPLES - MAX_BLOCK_SAMPLES or time.monotonic() > deadline:
                    return blocks
        except BadAudio as error:
            self.status.error = str(error)
        except MemoryError:
            self.status.error = TOO_MUCH_MEMORY
        except (av.FFmpegError, ValueError, ArithmeticError, OSError):
            self.status.error = "The file is too damaged to decode."
        self.status.done = True
        return blocks

    def close(self) -> None:
        self._blocks.close()
        os.close(self._fd)


def serve(connection: socket.socket) -> None:
    recordings: dict[int, Recording] = {}
    complaints = Complaints()
    while True:
        request, fds, _, _ = socket.recv_fds(connection, REQUEST.size, 1)
        if not request:
            return
        verb, number, max_s, headerless = REQUEST.unpack(request)
        if verb == Verb.OPEN:
            recordings[number] = Recording(fds[0], max_s, headerless.rstrip(b"\0").decode(), complaints)
        status = recordings[number].status
        if verb == Verb.DROP:
            status.done = True
        blocks = [] if status.done else recordings[number].take_turn()
        if status.done:
            recordings.pop(number).close()
        text = json.dumps(asdict(status)).encode()
        sizes = REPLY_SIZES.pack(len(text), sum(map(len, blocks)))
        connection.sendall(b"".join([sizes, text, *(block.data for block in blocks)]))


def limit_memory(max_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        usage = psutil.Process().memory_info()
        limit_bytes = usage.data + max_bytes - usage.rss - CODE_BYTES
        # An operator's own limit may be lower.
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))


def main() -> None:
    socket_fd, max_bytes = map(int, sys.argv[1:])
    die_with_parent()
    limit_memory(max_bytes)
    with suppress(ConnectionError):
        serve(socket.socket(fileno=socket_fd))


if __name__ == "__main__":
    main()
