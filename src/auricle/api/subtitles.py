"""SubRip and WebVTT: cues of at most two short lines and a few seconds, whose text stays text."""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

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


def srt(segments: Iterable[Segment]) -> Iterator[str]:
    for number, cue in enumerate(cues(segments), 1):
        # SubRip has no escapes, and players show `&amp;` as it is. Look-alikes disarm its tags and its arrow.
        text = cue.text.translate(str.maketrans("<>{}", "\u2039\u203a()"))
        yield f"{number}\n{_clock(cue.start, ',')} --> {_clock(cue.end, ',')}\n{text}\n\n"


def vtt(segments: Iterable[Segment]) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for cue in cues(segments):
        yield f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')}\n{html.escape(cue.text, quote=False)}\n\n"


def cues(segments: Iterable[Segment]) -> Iterator[Span]:
    """In order and without overlap. The lines of a cue's text are parted by a newline."""
    held = None
    for segment in segments:
        for cue in _split(list(_spans(segment))):
            if held:
                yield Span(held.text, held.start, min(max(held.end, held.start + MIN_CUE_S), cue.start))
            held = cue
    if held:
        yield held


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
