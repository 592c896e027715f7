"""What the pool and a decoder process say to each other: one reply to each request, in order.

Replies are JSON and raw samples, never pickles, because the process that sends them parses hostile files.
"""

import struct
from dataclasses import dataclass, field
from enum import IntEnum

from auricle.sizes import MiB

MIN_DECODER_BYTES, DECODER_BYTES = 160 * MiB, 320 * MiB
"""What one decoder process may hold resident, in a tight plan and in a roomy one. Most of it is for the
index of a long MP4: 12 hours take 200 MiB."""

REPLY_SAMPLES = 2**19
"""The most samples in one reply: 33 s, so that a short clip takes one round trip."""

TOO_MUCH_MEMORY = "Decoding the file takes more memory than a decoder is allowed."

REQUEST = struct.Struct("=BQd8s")
"""The verb, the recording's number and, to open one, its limit in seconds and its headerless format."""

REPLY_SIZES = struct.Struct("=II")
"""The bytes of JSON (a `Status`) and the number of float32 samples that follow."""


class Verb(IntEnum):
    OPEN = 0
    NEXT = 1
    DROP = 2


@dataclass(frozen=True)
class Skipped:
    """A stretch of a recording that could not be decoded."""

    start_s: float
    end_s: float | None
    """None: to the end, whose time is unknown."""
    reason: str


@dataclass
class Status:
    """What is known of a recording so far."""

    expected_s: float | None = None
    skipped: list[Skipped] = field(default_factory=list)
    done: bool = False
    too_long: bool = False
    error: str | None = None
