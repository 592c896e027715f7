"""From one decoding of a piece to segments on the recording's timeline."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from auricle.api.excerpt import Attempt
from auricle.api.transcript import Segment, TokenLogprob, Word
from auricle.api.words import Spelling, break_strength, is_unspaced, spell, time_words

# A segment ends with a sentence, at a pause this long, or with the first clause to end after this long.
PAUSE_S = 1.5
LONG_SEGMENT_S = 10.0


async def segments_of(attempt: Attempt, *, timed: bool) -> list[Segment]:
    """Sentences where the tokens were aligned, else the whole piece. Their ids are left to the caller."""
    excerpt = attempt.excerpt
    spellings = spell(attempt.token_bytes)
    text = spellings[0].text.lstrip()
    spellings[0].text = text if is_unspaced(text.lstrip("「『（")[:1] or " ") else f" {text}"  # noqa: RUF001
    spellings[-1].text = spellings[-1].text.rstrip()

    def on_timeline(seconds: float) -> float:
        return round(excerpt.start_s + seconds, 3)

    if not attempt.token_times_s:
        start, end = 0.0, excerpt.duration_s
        if timed and len(speech_s := await excerpt.speech_spans_s()):
            start, end = float(speech_s[0, 0]), float(speech_s[-1, 1])
        return [_segment(attempt, spellings, on_timeline(start), on_timeline(end), ())]
    times = time_words(spellings, attempt.token_times_s, await excerpt.speech_spans_s(), excerpt.duration_s)
    words = [
        Word(spelling.text.strip(), on_timeline(start), on_timeline(end))
        for spelling, (start, end) in zip(spellings, times, strict=True)
    ]
    return [
        _segment(attempt, spellings[first:stop], words[first].start, words[stop - 1].end, words[first:stop])
        for first, stop in sentences(words)
    ]


def sentences(words: Sequence[Word]) -> Iterator[tuple[int, int]]:
    first = 0
    for stop, (word, following) in enumerate(pairwise(words), 1):
        strength = break_strength(word.word)
        is_long = word.end - words[first].start >= LONG_SEGMENT_S
        ends = strength == 2 and not following.word[:1].islower()
        if ends or (strength and is_long) or following.start - word.end >= PAUSE_S:
            yield first, stop
            first = stop
    yield first, len(words)


def _segment(
    attempt: Attempt, spellings: Sequence[Spelling], start: float, end: float, words: Sequence[Word]
) -> Segment:
    span = slice(spellings[0].first_token, spellings[-1].stop_token)
    tokens = attempt.tokens[span]
    return Segment(
        id=0,
        start=start,
        end=end,
        text="".join(spelling.text for spelling in spellings),
        language=attempt.language,
        tokens=[token.id for token in tokens],
        logprobs=[
            TokenLogprob(data.decode(errors="replace"), data, token.logprob)
            for token, data in zip(tokens, attempt.token_bytes[span], strict=True)
        ],
        temperature=attempt.temperature,
        avg_logprob=sum(token.logprob for token in tokens) / len(tokens),
        compression_ratio=attempt.compression_ratio,
        no_speech_prob=attempt.no_speech_prob,
        words=words,
    )
