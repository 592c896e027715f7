"""A transcript in pieces, for streamed transcriptions and realtime sessions alike."""

from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import asdict

from auricle.api.subtitles import SubtitleWriter
from auricle.api.transcript import Segment, TokenUsage
from auricle.server.responses import Event


async def text_deltas(segments: AsyncIterable[Segment]) -> AsyncIterator[tuple[str, Segment]]:
    """The transcript is stripped, and its deltas must add up to it: space is held back until text follows."""
    space, begun = "", False
    async for segment in segments:
        text = space + segment.text if begun else segment.text.lstrip()
        delta = text.rstrip()
        space = text[len(delta) :]
        if delta:
            begun = True
            yield delta, segment


def times_json(segment: Segment, *, words: bool) -> Event:
    times = {"start": segment.start, "end": segment.end}
    return times | ({"words": list(map(asdict, segment.words))} if words else {})


def usage_json(usage: TokenUsage) -> Event:
    return {
        "type": "tokens",
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "input_token_details": {
            "audio_tokens": usage.audio_tokens,
            "text_tokens": usage.input_tokens - usage.audio_tokens,
        },
    }


class SubtitleDeltas:
    """Joined over all events, the `srt` and the `vtt` of their `subtitles` are whole files."""

    def __init__(self) -> None:
        self._writers = {"srt": SubtitleWriter("srt"), "vtt": SubtitleWriter("vtt")}
        self._headers = {name: writer.header for name, writer in self._writers.items()}

    def feed(self, segment: Segment) -> Event:
        return self._event({name: writer.feed(segment) for name, writer in self._writers.items()})

    def flush(self) -> Event:
        return self._event({name: writer.finish() for name, writer in self._writers.items()})

    def _event(self, cues: dict[str, str]) -> Event:
        return {"subtitles": {name: self._headers.pop(name, "") + text for name, text in cues.items()}}
