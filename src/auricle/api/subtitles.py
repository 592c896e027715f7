"""SubRip and WebVTT: cues of at most two short lines and a few seconds, whose text stays text."""

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from auricle.api.transcript import Segment
from auricle.api.words import break_strength

LINE_COLUMNS = 42
MAX_CUE_S = 7.0
# A shorter cue stays up for this long, where the next leaves room.
MIN_CUE_S = 1.0


@dataclass(frozen=True)
class Span:
    text: str
    start: float
    end: float


class SubtitleWriter:
    """Gives a file's text bit by bit. Cues are in order and never overlap."""

    def __init__(self, format: Literal["srt", "vtt"]) -> None:
        self.header = "WEBVTT\n\n" if format == "vtt" else ""
        self._format = format
        self._number = 0
        self._held: Span | None = None

    def feed(self, segment: Segment) -> str:
        text = ""
        for cue in _split(list(_spans(segment))):
            if held := self._held:
                text += self._write(replace(held, end=min(held.start + MIN_CUE_S, cue.start)))
            # A brief cue waits to learn how long it may stay.
            self._held = cue if cue.end - cue.start < MIN_CUE_S else None
            text += "" if self._held else self._write(cue)
        return text

    def finish(self) -> str:
        held, self._held = self._held, None
        return self._write(held) if held else ""

    def _write(self, cue: Span) -> str:
        if self._format == "vtt":
            return f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')}\n{html.escape(cue.text, False)}\n\n"
        self._number += 1
        # SubRip has no escapes, and players show `&amp;` as it is. Look-alikes disarm its tags and its arrow.
        text = cue.text.translate(str.maketrans("<>{}", "\u2039\u203a()"))
        return f"{self._number}\n{_clock(cue.start, ',')} --> {_clock(cue.end, ',')}\n{text}\n\n"


def _spans(segment: Segment) -> Iterator[Span]:
    """The runs of text that no line breaks, each with the space before it."""
    words, offset = [], 0
    for word in segment.words:
        stop = segment.text.index(word.word, offset) + len(word.word)
        words.append(Span(segment.text[offset:stop], word.start, word.end))
        offset = stop
    for whole in words or [Span(segment.text, segment.start, segment.end)]:
        text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", whole.text).rstrip()
        parts = [part for run in re.findall(r" ?[^ ]+(?: [^\w ](?= |$))?", text) for part in _breakable(run)]
        # Without word times, the text is taken to be spoken at an even pace.
        start, pace_s = whole.start, (whole.end - whole.start) / max(1, len(text))
        for part in parts:
            yield Span(part, start, start + pace_s * len(part))
            start += pace_s * len(part)


def _breakable(run: str) -> list[str]:
    """What is wider than a line may break before any letter."""
    if _columns(run.strip()) <= LINE_COLUMNS:
        return [run]
    return re.findall(r" ?[^ ][^\w]{0,8}", run)


def _split(spans: Sequence[Span]) -> Iterator[Span]:
    if not spans:
        return
    start, end = spans[0].start, spans[-1].end
    text = _lay_out(spans)
    if text and (end - start <= MAX_CUE_S or len(spans) == 1):
        yield Span(text, start, min(end, start + MAX_CUE_S))
        return
    cut = min(_breaks(spans), key=lambda option: option[1])[0]
    yield from _split(spans[:cut])
    yield from _split(spans[cut:])


def _lay_out(spans: Sequence[Span]) -> str | None:
    """One line or two, or None where two do not hold it."""
    line = _join(spans)
    if _columns(line) <= LINE_COLUMNS:
        return line
    if _columns(line) > 2 * LINE_COLUMNS + 1:
        return None
    for cut, _ in sorted(_breaks(spans), key=lambda option: option[1]):
        lines = _join(spans[:cut]), _join(spans[cut:])
        if max(map(_columns, lines)) <= LINE_COLUMNS:
            return "\n".join(lines)
    return None


def _breaks(spans: Sequence[Span]) -> Iterator[tuple[int, float]]:
    """Each place to break, and how badly it reads: best near the middle, after punctuation, at a pause."""
    total, before = sum(len(span.text) for span in spans), 0
    for cut in range(1, len(spans)):
        last = spans[cut - 1]
        before += len(last.text)
        pause_s = min(spans[cut].start - last.end, 1.0)
        yield cut, abs(before / total - 0.5) - 0.18 * break_strength(last.text) - 0.2 * pause_s


def _join(spans: Sequence[Span]) -> str:
    return "".join(span.text for span in spans).strip()


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _clock(seconds: float, decimal_mark: str) -> str:
    minutes, ms = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{ms // 1000:02}{decimal_mark}{ms % 1000:03}"
