"""The headerless formats of live audio. They need no demuxer, so they are decoded in this process."""

from typing import cast

import av
import numpy as np

from auricle.audio.mono import Resampler, to_floats
from auricle.audio.spool import Samples
from auricle.errors import InvalidRequest

# The codec, its rate and the bytes of one sample.
FORMATS = {
    "audio/pcm": ("pcm_s16le", 24_000, 2),
    "audio/pcmu": ("pcm_mulaw", 8_000, 1),
    "audio/pcma": ("pcm_alaw", 8_000, 1),
}


class RawDecoder:
    """Gives the same samples however the bytes are split."""

    def __init__(self, media_type: str) -> None:
        if media_type not in FORMATS:
            raise InvalidRequest(f"The audio format must be one of {', '.join(FORMATS)}.", "format")
        codec, self._rate, self._sample_bytes = FORMATS[media_type]
        self._codec = cast(av.AudioCodecContext, av.CodecContext.create(codec, "r"))
        self._codec.sample_rate, self._codec.layout = self._rate, "mono"
        self._resampler = Resampler(self._rate)
        self._partial_sample = b""

    def feed(self, data: bytes) -> Samples:
        data = self._partial_sample + data
        whole_bytes = len(data) - len(data) % self._sample_bytes
        self._partial_sample = data[whole_bytes:]
        if not whole_bytes:
            return np.empty(0, np.float32)
        (frame,) = self._codec.decode(av.Packet(data[:whole_bytes]))
        return self._resampler.feed(to_floats(frame)[0])

    def flush(self) -> Samples:
        """The samples that the resampler still holds. Feeding may go on afterwards."""
        resampler, self._resampler = self._resampler, Resampler(self._rate)
        return resampler.flush()
