"""Audio files made in memory with PyAV."""

import io
from fractions import Fraction

import av
import numpy as np


def tone(seconds, rate=16_000, hz=440.0, level=0.3):
    return (level * np.sin(2 * np.pi * hz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


class Pipe:
    """A destination that cannot seek, so the muxer cannot go back to fill in sizes."""

    def __init__(self, file):
        self.write = file.write


def add_track(container, codec, rate, layout):
    stream = container.add_stream(codec, rate=rate, layout=layout)
    stream.codec_context.options = {"strict": "experimental"}
    if not codec.startswith("pcm_"):
        stream.codec_context.bit_rate = 192_000 if codec.endswith("ac3") else 64_000
    return stream


def write_track(container, stream, samples, start_s=0.0):
    """samples: [channels, samples] or [samples], at the stream's rate."""
    samples = np.atleast_2d(samples).astype(np.float32)
    rate, layout = stream.codec_context.rate, stream.codec_context.layout.name
    for start in range(0, samples.shape[1], rate):
        interleaved = np.ascontiguousarray(samples[:, start : start + rate].T).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(interleaved, "flt", layout)
        frame.rate, frame.time_base = rate, Fraction(1, rate)
        frame.pts = start + round(start_s * rate)
        container.mux(stream.encode(frame))
    # FFmpeg's Vorbis encoder never finishes draining when it has had no samples.
    if samples.size:
        container.mux(stream.encode(None))


def encode(samples, container="wav", codec="pcm_s16le", rate=16_000, *, layout=None, piped=False, **options):
    """The bytes of a file. `samples`, [samples] or [channels, samples], are already at `rate`."""
    file = io.BytesIO()
    layout = layout or f"{len(np.atleast_2d(samples))}c"
    with av.open(Pipe(file) if piped else file, "w", format=container, options=options) as output:
        stream = add_track(output, codec, rate, layout)
        output.start_encoding()
        write_track(output, stream, samples)
    return file.getvalue()


def silence(seconds, container="wav", codec="pcm_s16le", rate=16_000):
    return encode(np.zeros(round(seconds * rate), np.float32), container, codec, rate)


def read(path, rate=16_000):
    """A clean file as mono float32, by plain PyAV."""
    resampler = av.AudioResampler("flt", "mono", rate)
    with av.open(path if hasattr(path, "read") else str(path)) as container:
        frames = [out for frame in [*container.decode(audio=0), None] for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def remux(data, container, times):
    """The same packets in another file. `times(packets)` yields each packet to write, with its time."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format=container) as output:
        stream = output.add_stream_from_template(source.streams.audio[0])
        for packet, start_s in times([packet for packet in source.demux(audio=0) if packet.size]):
            copy = av.Packet(packet)
            copy.stream, copy.time_base, copy.duration = stream, packet.time_base, packet.duration
            copy.pts = copy.dts = round(start_s / packet.time_base)
            output.mux(copy)
    return file.getvalue()


def long_silence(seconds):
    """A small file, FLAC in Matroska, made without encoding all of it. Its length rounds up to 8 s."""
    file = io.BytesIO()
    with av.open(file, "w", format="flac") as output:
        stream = output.add_stream("flac", rate=8_000, layout="mono", options={"frame_size": "64000"})
        write_track(output, stream, np.zeros(64_000))
    return remux(
        file.getvalue(), "matroska", lambda packets: ((packets[0], at) for at in range(0, seconds, 8))
    )
