"""Word error rates, after the normalisation that Whisper's paper uses."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import cache

from auricle.api.service import Service
from auricle.api.transcribe import open_transcription, run_each
from auricle.api.transcript import TranscribeOptions, Transcript
from auricle.bench.manifest import Entry
from auricle.errors import InvalidRequest
from auricle.extras import require_extra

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
    require_extra("bench", "transformers", "jiwer")
    from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

    return EnglishTextNormalizer({}) if language == "en" else BasicTextNormalizer()


def count_errors(reference: str, hypothesis: str, language: str | None = "en") -> Errors:
    # The normaliser expands contractions, but knows only the straight apostrophe.
    expected, heard = (normaliser(language)(text.replace("\u2019", "'")) for text in (reference, hypothesis))
    if language in UNSPACED_LANGUAGES:
        expected, heard = " ".join(expected), " ".join(heard)
    import jiwer

    counts = jiwer.process_words(" ".join(expected.split()), " ".join(heard.split()))
    return Errors(counts.substitutions, counts.deletions, counts.insertions, len(expected.split()))


async def transcribe_entries(service: Service, entries: Sequence[Entry], *, detect: bool) -> list[Transcript]:
    """With `detect`, the model is not told the manifest's languages."""
    transcripts: dict[int, Transcript] = {}

    async def transcribe(index: int) -> None:
        entry = entries[index]
        options = TranscribeOptions(language=None if detect else entry.language, timestamps="none")
        try:
            async with open_transcription(service, entry.audio, options) as transcription:
                transcripts[index] = await transcription.result()
        except InvalidRequest as error:
            raise InvalidRequest(f"{entry.audio}: {error}") from error

    await run_each(service, range(len(entries)), transcribe)
    return [transcripts[index] for index in range(len(entries))]


def report(entries: Sequence[Entry], transcripts: Sequence[Transcript]) -> str:
    """A row for each language, and one for all."""
    groups: dict[str, list[tuple[Errors, float]]] = {}
    for entry, transcript in zip(entries, transcripts, strict=True):
        language = entry.language or transcript.language
        errors = count_errors(entry.text, transcript.text, language)
        groups.setdefault(language or "unknown", []).append((errors, transcript.duration_s))
    rows = [*sorted(groups.items()), ("all", [each for group in groups.values() for each in group])]
    lines = ["language  files  seconds  words  substituted  deleted  inserted   WER %"]
    for name, scored in rows:
        total = sum((errors for errors, _ in scored), Errors())
        lines.append(
            f"{name:8} {len(scored):6} {sum(seconds for _, seconds in scored):8.0f} {total.words:6} "
            f"{total.substituted:12} {total.deleted:8} {total.inserted:9} {total.percent:7.2f}"
        )
    return "\n".join(lines)
