"""Notices a decoding that went wrong, and tries again a bounded number of times.

Nothing here looks at the format that was asked for, so every format gets the same words.
"""

from enum import IntEnum

from auricle.api.excerpt import Attempt
from auricle.api.recognisers import Recogniser
from auricle.api.words import is_spoken

# Whisper's own thresholds.
LOOP_COMPRESSION_RATIO = 2.4
DOUBTFUL_LOGPROB = -1.0
NO_SPEECH_PROBABILITY = 0.6

# Speech fills about 16 bytes of UTF-8 a second, pauses aside, in most scripts.
SPARSE_BYTES_PER_S = 11.5
MAX_BYTES_PER_S = 30.0
# One slow word says nothing about the pace.
SPARSE_SLACK_S = 1.5

MAX_SPLITS = 2
# Whisper writes a sentence once however often it is said, so each split may recover just one.
MAX_FRUITFUL_SPLITS = 5
MIN_SPLIT_S = 4.0
RETRY_TEMPERATURES = (0.4, 0.8)


class Fault(IntEnum):
    """From the least harmful."""

    NONE = 0
    DOUBTFUL = 1
    SPARSE = 2
    """Too little text for the speech: the model stopped early or skipped a sentence."""
    OVERFLOWS = 3
    """More text than the model's context holds."""
    LOOPS = 4


async def find_fault(attempt: Attempt) -> Fault:
    if attempt.compression_ratio > LOOP_COMPRESSION_RATIO:
        return Fault.LOOPS
    if attempt.is_cut_off:
        return Fault.OVERFLOWS if attempt.filled_context else Fault.LOOPS
    if await _lacks_words(attempt):
        return Fault.SPARSE
    return Fault.DOUBTFUL if attempt.avg_logprob < DOUBTFUL_LOGPROB else Fault.NONE


async def _lacks_words(attempt: Attempt) -> bool:
    """Times show which speech got no words. Without them, only the amount of text can tell."""
    excerpt = attempt.excerpt
    if attempt.is_always_aligned:
        return await attempt.unheard_s() is not None
    covered_s = len(attempt.data) / SPARSE_BYTES_PER_S + SPARSE_SLACK_S
    # Text that would do for the whole duration saves listening for the pauses.
    return covered_s < excerpt.duration_s and covered_s < await excerpt.voiced_s()


async def mend(
    recogniser: Recogniser, attempt: Attempt, splits: int = 0, max_splits: int = MAX_SPLITS
) -> list[Attempt]:
    """The attempt if it is sound, or else the best of the retries: several, in order, if it was split."""
    excerpt, language, temperature = attempt.excerpt, attempt.language, attempt.temperature
    fault = await find_fault(attempt)
    if fault and fault != Fault.OVERFLOWS and not splits and recogniser.has_fuller_window(excerpt):
        again = await recogniser.decode(excerpt, language, temperature, full_window=True)
        attempt, fault = await _better(attempt, fault, again)
    may_split = splits < max_splits or fault == Fault.OVERFLOWS
    if fault >= Fault.SPARSE and may_split and excerpt.duration_s >= MIN_SPLIT_S:
        halves = await excerpt.halves(await attempt.unheard_s())
        tries = [await recogniser.decode(half, language, temperature) for half in halves]
        limit = MAX_FRUITFUL_SPLITS if fault == Fault.SPARSE and _say_more(tries, attempt) else MAX_SPLITS
        parts = [part for each in tries for part in await mend(recogniser, each, splits + 1, limit)]
        # Where the halves say no more than the whole did, the speaker is just slow.
        if fault > Fault.SPARSE or _say_more(parts, attempt):
            return parts
    for higher in RETRY_TEMPERATURES:
        if fault == Fault.LOOPS and higher > temperature:
            attempt, fault = await _better(attempt, fault, await recogniser.decode(excerpt, language, higher))
    # People repeat themselves too, but not faster than they can speak.
    if fault == Fault.LOOPS and (
        attempt.is_cut_off or len(attempt.data) > MAX_BYTES_PER_S * excerpt.duration_s
    ):
        attempt = attempt.first(before_loop([token.id for token in attempt.tokens]))
    is_noise = attempt.no_speech_prob > NO_SPEECH_PROBABILITY and attempt.avg_logprob < DOUBTFUL_LOGPROB
    return [attempt] if is_spoken(attempt.data.decode(errors="ignore")) and not is_noise else []


def _say_more(parts: list[Attempt], whole: Attempt) -> bool:
    return sum(len(part.data) for part in parts) > 1.1 * len(whole.data)


async def _better(attempt: Attempt, fault: Fault, other: Attempt) -> tuple[Attempt, Fault]:
    other_fault = await find_fault(other)
    if (other_fault, -other.avg_logprob) < (fault, -attempt.avg_logprob):
        return other, other_fault
    return attempt, fault


def before_loop(tokens: list[int]) -> int:
    """How many tokens to keep so that a phrase which repeats to the end, thrice or more, stands once."""
    kept = len(tokens)
    for period in range(1, len(tokens) // 3 + 1):
        start = len(tokens)
        while start > period and tokens[start - 1] == tokens[start - 1 - period]:
            start -= 1
        if len(tokens) - start >= 2 * period:
            kept = min(kept, start)
    return kept
