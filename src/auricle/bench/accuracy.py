"""Word error rates, after the normalisation that Whisper's paper uses."""

from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from functools import cache

from auricle.errors import SetupError

# Scripts without spaces are scored by character.
UNSPACED_LANGUAGES = frozenset({"zh", "yue", "ja", "th", "lo", "km", "my", "bo"})


@dataclass(frozen=True)
class Errors:
    substituted: int = 0
    deleted: int = 0
    inserted: int = 0
    words: int = 0
    """In the reference."""

    def __add__(self, other: "Errors") -> "Errors":
        return Errors(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def percent(self) -> float:
        return 100 * (self.substituted + self.deleted + self.inserted) / max(1, self.words)


@cache
def normaliser(language: str | None) -> Callable[[str], str]:
    try:
        from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer
    except ImportError as error:
        raise SetupError("Scoring needs the bench extra: pip install 'auricle[bench]'.") from error
    return EnglishTextNormalizer({}) if language == "en" else BasicTextNormalizer()


def count_errors(reference: str, hypothesis: str, language: str | None = "en") -> Errors:
    expected, heard = map(normaliser(language), (reference, hypothesis))
    if language in UNSPACED_LANGUAGES:
        expected, heard = " ".join(expected), " ".join(heard)
    import jiwer

    counts = jiwer.process_words(" ".join(expected.split()), " ".join(heard.split()))
    return Errors(counts.substitutions, counts.deletions, counts.insertions, len(expected.split()))


def word_error_rate(
    references: Iterable[str], hypotheses: Iterable[str], language: str | None = "en"
) -> float:
    """In percent, over all the words together."""
    pairs = zip(references, hypotheses, strict=True)
    return sum((count_errors(*pair, language) for pair in pairs), Errors()).percent
