"""A transcript in each of OpenAI's response formats, for the command line and the server alike."""

import json
from collections.abc import Collection, Iterable
from dataclasses import asdict
from typing import Any, Literal

from auricle.api.subtitles import SubtitleWriter
from auricle.api.transcript import Segment, Timestamps, TokenLogprob, Transcript
from auricle.audio.decoders import Skipped
from auricle.models.whisper.languages import language_name

Format = Literal["text", "json", "verbose_json", "srt", "vtt"]

MEDIA_TYPES: dict[Format, str] = {
    "text": "text/plain",
    "json": "application/json",
    "verbose_json": "application/json",
    "srt": "text/plain",
    "vtt": "text/vtt",
}


def timestamps_for(format: Format, granularities: Collection[str] = ()) -> Timestamps:
    """The least that a transcription must work out to be rendered so."""
    if "word" in granularities:
        return "word"
    return "none" if format in ("text", "json") else "segment"


def render(
    transcript: Transcript, format: Format, *, granularities: Collection[str] = (), logprobs: bool = False
) -> str:
    """`granularities` (`segment`, the default, and `word`) are for `verbose_json`, `logprobs` for `json`."""
    if format == "text":
        return transcript.text + "\n"
    if format == "srt" or format == "vtt":
        writer = SubtitleWriter(format)
        return "".join([writer.header, *map(writer.feed, transcript.segments), writer.finish()])
    return json.dumps(as_json(transcript, format, granularities, logprobs), ensure_ascii=False) + "\n"


def as_json(
    transcript: Transcript, format: Format, granularities: Collection[str] = (), logprobs: bool = False
) -> dict[str, Any]:
    body = _brief(transcript, logprobs) if format == "json" else _verbose(transcript, granularities)
    body["usage"] = {"type": "duration", "seconds": round(transcript.duration_s, 3)}
    if transcript.skipped:
        body["skipped"] = skipped_json(transcript.skipped)
    return body


def skipped_json(skipped: Iterable[Skipped]) -> list[dict[str, Any]]:
    return [{"start": gap.start_s, "end": gap.end_s, "reason": gap.reason} for gap in skipped]


def logprob_json(entry: TokenLogprob) -> dict[str, Any]:
    return {"token": entry.token, "bytes": list(entry.bytes), "logprob": entry.logprob}


def _brief(transcript: Transcript, logprobs: bool) -> dict[str, Any]:
    body: dict[str, Any] = {"text": transcript.text}
    if transcript.languages:
        body["languages"] = [{"code": code} for code in transcript.languages]
    if logprobs:
        body["logprobs"] = [
            logprob_json(each) for segment in transcript.segments for each in segment.logprobs
        ]
    return body


def _verbose(transcript: Transcript, granularities: Collection[str]) -> dict[str, Any]:
    body: dict[str, Any] = {
        "language": language_name(transcript.language) if transcript.language else "unknown",
        "duration": round(transcript.duration_s, 3),
        "text": transcript.text,
    }
    if "segment" in granularities or not granularities:
        body["segments"] = [_segment_json(segment) for segment in transcript.segments]
    if "word" in granularities:
        body["words"] = [asdict(word) for segment in transcript.segments for word in segment.words]
    return body


def _segment_json(segment: Segment) -> dict[str, Any]:
    return {
        "id": segment.id,
        "seek": int(segment.start * 100),  # Whisper counts it in mel frames.
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": list(segment.tokens),
        "temperature": segment.temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_prob,
    }
