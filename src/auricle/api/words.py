"""From tokens to words, and from the alignment's token times to word times."""

import codecs
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
OPENING_MARKS = "¿¡"
SENTENCE_MARKS = ".!?…。！？؟।۔"  # noqa: RUF001
CLAUSE_MARKS = ",;:—，、；：،"  # noqa: RUF001
TITLES = frozenset({"mr.", "mrs.", "ms.", "dr.", "prof.", "st.", "sr.", "sra.", "jr.", "vs.", "nr."})

MIN_WORD_S = 0.02
# A word that the alignment left in a pause is given this much of the speech beside it.
SNAPPED_WORD_S = 0.1


@dataclass
class Spelling:
    """A word with its punctuation and the space before it, and the tokens that spell it."""

    text: str
    first_token: int
    stop_token: int


def is_unspaced(character: str) -> bool:
    """Whether its script puts no spaces between words."""
    return unicodedata.name(character, "").startswith(UNSPACED_SCRIPTS)


def is_spoken(text: str) -> bool:
    return any(character.isalnum() for character in text)


def ends_sentence(word: str) -> bool:
    bare = word.strip().rstrip("\"'”’»)」』")  # noqa: RUF001
    is_initial = len(bare) == 2 and bare[0].isupper() and bare[0] != "I" and bare[1] == "."
    return bare.endswith(tuple(SENTENCE_MARKS)) and bare.lower() not in TITLES and not is_initial


def break_strength(word: str) -> int:
    """How well a line or a segment ends after it: 2 for a sentence, 1 for a clause, else 0."""
    return 2 if ends_sentence(word) else int(word.rstrip().endswith(tuple(CLAUSE_MARKS)))


def spell(token_bytes: Sequence[bytes]) -> list[Spelling]:
    """Every token is in one word. Where a script has no spaces, a word is a token's whole characters."""
    words: list[Spelling] = []
    for part in _whole_characters(token_bytes):
        if words and not _begins_word(part.text, words[-1].text):
            words[-1].text += part.text
            words[-1].stop_token = part.stop_token
        else:
            words.append(part)
    # A mark that stands alone joins the word before it ("bien ?") or, if it opens something, the next.
    joined: list[Spelling] = []
    for word in words:
        is_trailing = not is_spoken(word.text) and not any(map(_opens, word.text))
        if joined and (is_trailing or not is_spoken(joined[-1].text)):
            joined[-1] = Spelling(joined[-1].text + word.text, joined[-1].first_token, word.stop_token)
        else:
            joined.append(word)
    return joined


def _whole_characters(token_bytes: Sequence[bytes]) -> Iterator[Spelling]:
    """The shortest runs of tokens that end between characters. Bytes that never make one are dropped."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    text, first = "", 0
    for stop, data in enumerate(token_bytes, 1):
        text += decoder.decode(data)
        if not decoder.getstate()[0] or stop == len(token_bytes):
            yield Spelling(text, first, stop)
            text, first = "", stop


def _opens(character: str) -> bool:
    return unicodedata.category(character) in ("Ps", "Pi") or character in OPENING_MARKS


def _begins_word(text: str, before: str) -> bool:
    if text[:1].isspace():
        return True
    if not text or not is_spoken(before):
        return False
    last = next(character for character in reversed(before) if character.isalnum())
    if is_unspaced(last):
        return text[0].isalnum() or _opens(text[0])
    return text[0].isalnum() and is_unspaced(text[0])


def time_words(
    words: Sequence[Spelling],
    token_times_s: Sequence[float],
    speech_s: NDArray[np.floating],
    duration_s: float,
) -> list[tuple[float, float]]:
    """Each word's start and end: in order, without overlap, and within the duration.

    The alignment gives every moment to some token, pauses included, so each word is trimmed to the span of
    `speech_s` ([spans, 2]) that it covers most.
    """
    times = np.array(
        [_trim(token_times_s[word.first_token], token_times_s[word.stop_token], speech_s) for word in words]
    )
    least_s = min(MIN_WORD_S, duration_s / len(words))
    steps = least_s * np.arange(len(words))
    starts = np.minimum(np.maximum.accumulate(times[:, 0] - steps), duration_s - least_s * len(words)) + steps
    ends = np.minimum(np.maximum(times[:, 1], starts + least_s), [*starts[1:], duration_s])
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _trim(start: float, end: float, speech_s: NDArray[np.floating]) -> tuple[float, float]:
    if not len(speech_s):
        return start, end
    overlaps = np.minimum(end, speech_s[:, 1]) - np.maximum(start, speech_s[:, 0])
    first, last = speech_s[overlaps.argmax()]
    if overlaps.max() < -0.5:  # Far from all speech: a word that voice detection missed.
        return start, end
    return max(first, min(start, last - SNAPPED_WORD_S)), min(last, max(end, first + SNAPPED_WORD_S))
