"""What differs between the models in a transcription: what each can be asked, and the job for a piece."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from auricle.api.excerpt import Attempt, Excerpt
from auricle.api.transcript import TranscribeOptions
from auricle.audio import SAMPLE_RATE
from auricle.audio.cutter import CutRules
from auricle.engine.job import Job, Opened, Opening, Sampling
from auricle.errors import InvalidRequest
from auricle.models.phi4.prompt import Phi4Prompts
from auricle.models.whisper.languages import language_name
from auricle.models.whisper.prompt import WhisperPrompts
from auricle.models.whisper.spec import ROW_S, WhisperSpec

if TYPE_CHECKING:
    from auricle.api.service import Service

SPARE_TOKENS = 32
# Four in five pieces of read English have more tokens than this for each second of voice.
THIN_TOKENS_PER_S = 3.5
# A piece may differ in language from those before it only on this evidence.
SURE_LANGUAGE_PROBABILITY = 0.9
SURE_LANGUAGE_S = 4.0

# Short pieces are faster where the window shrinks with them, and Whisper gains nothing from long ones up to
# this depth, which is whisper-base's.
SHALLOW_LAYERS = 6
# Of the decoders measured, only whisper-small's makes fewer errors when it is given the text before a piece.
FOLLOWING_LAYERS = 12
# Longer runs gain little more, and leave fewer to make a batch.
RUN_PIECES = 4

PHI4_LANGUAGES = ("en", "zh", "de", "fr", "it", "ja", "es", "pt")
PHI4_HINT_CHARACTERS = 1000
PHI4_MIN_PIECE_S = 4.0


@dataclass(frozen=True)
class Earlier:
    """The text of the pieces before one."""

    language: str | None = None
    tokens: Sequence[int] = ()

    def tokens_in(self, language: str | None) -> Sequence[int]:
        return self.tokens if language == self.language else ()


class Recogniser(ABC):
    """Serves one transcription. The options' languages are codes, and their ranges have been checked."""

    tokens_per_s: float
    """More than the fastest speech takes in the costliest script."""
    piece_s: tuple[float, float]
    """Unbroken speech is cut into pieces between these lengths."""
    run_pieces = 1
    """So many pieces in a row are each given the text of those before them."""

    def __init__(self, service: "Service", options: TranscribeOptions) -> None:
        self.service, self.options = service, options

    @property
    def cut_rules(self) -> CutRules:
        options, window_samples = self.options, self._window_samples()
        max_s = min(self.piece_s[1], window_samples / SAMPLE_RATE - 0.1)
        rules = CutRules(window_samples, min(self.piece_s[0], max_s / 2), max_s)
        if options.vad_threshold is not None:
            rules = replace(rules, threshold=options.vad_threshold)
        if options.vad_padding_ms is not None:
            rules = replace(rules, padding_s=options.vad_padding_ms / 1000)
        if options.vad_silence_ms is not None:
            rules = replace(rules, silence_s=options.vad_silence_ms / 1000)
        return rules

    async def begin(self, excerpt: Excerpt, earlier: Awaitable[Earlier]) -> Attempt:
        """The first attempt at a piece, which settles its language. Started in the order of the pieces."""
        options = self.options
        return await self.decode(excerpt, options.language, options.temperature, (await earlier).tokens)

    def has_fuller_window(self, excerpt: Excerpt) -> bool:
        return False

    async def decode(
        self,
        excerpt: Excerpt,
        language: str | None,
        temperature: float,
        earlier: Sequence[int] = (),
        *,
        full_window: bool = False,
    ) -> Attempt:
        job = self._job(excerpt, language, earlier, full_window)
        input_tokens = len(job.prompt) + (job.opening.num_tokens if job.opening else 0)
        room = self.service.plan.context_tokens - input_tokens
        # Retries are seeded, so that the same recording gives the same words every time.
        seed = 0 if self.options.seed is None and not self.options.temperature else self.options.seed
        # A whole recording's voice has not been listened to yet, and doing so would cost more than it saves.
        can_check = self.service.spec.geometry.cross_attends and excerpt.known_voice is not None
        job = replace(
            job,
            align_below_tokens=int(THIN_TOKENS_PER_S * await excerpt.voiced_s()) if can_check else 0,
            max_tokens=min(room, SPARE_TOKENS + int(self.tokens_per_s * excerpt.duration_s)),
            sampling=replace(
                job.sampling,
                temperature=temperature,
                seed=seed,
                looks_ahead=job.sampling.looks_ahead and not temperature,
            ),
        )
        update = await self.service.engine.complete(job)
        tokens = update.tokens[:-1] if update.finish == "stop" else update.tokens
        audio_tokens = sum(window.rows for window in job.windows)
        return Attempt(
            excerpt=excerpt,
            language=language,
            temperature=temperature,
            tokens=tokens,
            token_bytes=[self.service.prompts.tokenizer.token_bytes(token.id) for token in tokens],
            token_times_s=[row * ROW_S for row in update.token_rows],
            is_always_aligned=bool(update.token_rows) and len(tokens) < job.align_below_tokens,
            is_cut_off=update.finish == "length",
            filled_context=update.finish == "length" and job.max_tokens == room,
            opened=update.opened,
            input_tokens=input_tokens + (audio_tokens if self.service.spec.geometry.cross_attends else 0),
            audio_tokens=audio_tokens,
        )

    def _window_samples(self) -> int:
        return self.service.spec.geometry.window_samples

    @abstractmethod
    def _job(
        self, excerpt: Excerpt, language: str | None, earlier: Sequence[int], full_window: bool
    ) -> Job: ...


class WhisperRecogniser(Recogniser):
    tokens_per_s = 25

    def __init__(
        self, service: "Service", options: TranscribeOptions, spec: WhisperSpec, prompts: WhisperPrompts
    ) -> None:
        _check_languages(service.name, options, list(prompts.languages) or ["en"])
        if options.task == "translate" and not prompts.languages:
            raise InvalidRequest(f"{service.name} knows only English, so it cannot translate.", "model")
        # Turbo and the distilled models, whose decoders were cut down, were then trained only to transcribe.
        if options.task == "translate" and spec.decoder.layers * 4 <= spec.encoder.layers:
            raise InvalidRequest(
                f"{service.name} was not trained to translate; use a model such as openai/whisper-small.",
                "model",
            )
        candidates = options.languages or list(prompts.languages) or ["en"]
        super().__init__(
            service, replace(options, language=candidates[0]) if len(candidates) == 1 else options
        )
        self._spec, self._prompts = spec, prompts
        is_shallow = spec.shortens_window and spec.encoder.layers <= SHALLOW_LAYERS
        self.piece_s = (10.0, 22.0) if is_shallow else (18.0, 29.5)
        self._candidates = {prompts.languages[code]: code for code in candidates if prompts.languages}
        self._hints = prompts.hints(options.prompt, options.keywords)
        room = service.plan.context_tokens // 2
        if len(prompts.preface(self._hints)) >= room:
            raise InvalidRequest("The prompt and keywords leave no room in the model's context.", "prompt")
        # Hints take the place of the earlier text, which would otherwise override their style.
        if spec.decoder.layers == FOLLOWING_LAYERS and not self._hints and prompts.context_tokens < room:
            self.run_pieces = RUN_PIECES
        # Each piece votes for the language that it heard, by its seconds and its probability. A doubtful one
        # counts the votes up to its own, whichever finish first.
        self._votes: deque[asyncio.Future[Counter[str]]] = deque()
        self._tally: Counter[str] = Counter()

    async def begin(self, excerpt: Excerpt, earlier: Awaitable[Earlier]) -> Attempt:
        """Detection rides on the piece's own job, which is redone only if that ran on a wrong guess."""
        if self.options.language:
            return await super().begin(excerpt, earlier)
        while self._votes and self._votes[0].done():
            self._tally = self._tally + self._votes.popleft().result()
        self._votes.append(asyncio.get_running_loop().create_future())
        tally, votes = self._tally, list(self._votes)
        text, temperature = await earlier, self.options.temperature
        attempt = await self.decode(excerpt, None, temperature, text.tokens)
        opened = cast(Opened, attempt.opened)
        heard = language = self._candidates[opened.choice]
        votes[-1].set_result(Counter({heard: 1 + round(100 * opened.probability * excerpt.duration_s)}))
        if opened.probability < SURE_LANGUAGE_PROBABILITY or excerpt.duration_s < SURE_LANGUAGE_S:
            language = sum([await vote for vote in votes], tally).most_common(1)[0][0]
        if language == heard and text.tokens_in(language) == text.tokens:
            return replace(attempt, language=language)
        return await self.decode(excerpt, language, temperature, text.tokens_in(language))

    def has_fuller_window(self, excerpt: Excerpt) -> bool:
        return self._spec.window(excerpt.clip.num_samples).rows < self._spec.window_rows

    def _job(self, excerpt: Excerpt, language: str | None, earlier: Sequence[int], full_window: bool) -> Job:
        """It opens even when the language is known: a prompt read in one step rounds differently, and the
        words would then depend on whether the no-speech probability was wanted."""
        prompts = self._prompts
        then = prompts.task(self.options.task)
        if not prompts.languages:
            choices, then = then[:1], then[1:]
        else:
            choices = [prompts.languages[language]] if language else list(self._candidates)
        return Job(
            prompt=[prompts.start],
            max_tokens=0,
            stop_tokens=frozenset({prompts.end}),
            clips=[excerpt.clip],
            windows=[self._spec.window(excerpt.clip.num_samples, full=full_window)],
            sampling=Sampling(
                banned=prompts.banned,
                banned_first=prompts.banned_first,
                # It makes up for the context that a cut takes away. A whole recording stays plainly greedy.
                looks_ahead=not excerpt.is_whole,
                # A comma costs a token and says no word, so looking ahead would drop one in fourteen.
                lookahead_exempt=prompts.punctuation,
            ),
            opening=Opening(
                tuple(choices), tuple(then), prompts.no_speech, prompts.preface(self._hints or earlier)
            ),
            align=self.options.timestamps != "none",
        )


class Phi4Recogniser(Recogniser):
    tokens_per_s = 12
    piece_s = (18.0, 39.9)

    def __init__(self, service: "Service", options: TranscribeOptions, prompts: Phi4Prompts) -> None:
        if options.timestamps == "word":
            raise InvalidRequest(
                "Phi-4-multimodal cannot give word times; ask for segment times or use a Whisper model.",
                "timestamp_granularities",
            )
        _check_languages(service.name, options, list(PHI4_LANGUAGES))
        super().__init__(service, options)
        self._prompts = prompts
        self._hints = _phi4_hints(options)

    def _window_samples(self) -> int:
        """A small context shortens the pieces, since a piece's rows and its text share it."""
        window = self.service.spec.geometry
        tokens_per_s = window.window_rows * SAMPLE_RATE / window.window_samples + self.tokens_per_s
        room = (
            self.service.plan.context_tokens
            - 2 * SPARE_TOKENS
            - len(self._prompts.tokenizer.encode(self._hints))
        )
        return min(window.window_samples, int(max(PHI4_MIN_PIECE_S, room / tokens_per_s) * SAMPLE_RATE))

    def _job(self, excerpt: Excerpt, language: str | None, earlier: Sequence[int], full_window: bool) -> Job:
        max_tokens = self.service.plan.context_tokens - SPARE_TOKENS
        prompt = self._prompts.transcription(
            excerpt.clip.num_samples, self.options.task, self._hints, max_tokens
        )
        return Job(
            prompt=prompt.tokens,
            max_tokens=0,
            stop_tokens=self._prompts.stop_tokens,
            clips=[excerpt.clip],
            windows=prompt.windows,
        )


def recogniser_for(service: "Service", options: TranscribeOptions) -> Recogniser:
    spec, prompts = service.spec, service.prompts
    if isinstance(prompts, Phi4Prompts):
        return Phi4Recogniser(service, options, prompts)
    return WhisperRecogniser(service, options, cast(WhisperSpec, spec), prompts)


def _check_languages(model_name: str, options: TranscribeOptions, known: list[str]) -> None:
    """Candidates only narrow the choice, but a model that cannot write one of them would get it wrong."""
    for param, codes in (("language", [options.language]), ("languages", options.languages)):
        for code in codes:
            if code and code not in known:
                raise InvalidRequest(f"{model_name} does not know {language_name(code).title()}.", param)


def _phi4_hints(options: TranscribeOptions) -> str:
    """Like Whisper's context: the first keywords and the end of the prompt, within one budget."""
    prompt = options.prompt.strip()
    terms = ", ".join(filter(None, map(str.strip, options.keywords)))
    terms = terms[: max(PHI4_HINT_CHARACTERS // 2, PHI4_HINT_CHARACTERS - len(prompt))]
    return " ".join(filter(None, [terms and f"{terms}.", prompt[len(terms) - PHI4_HINT_CHARACTERS :]]))
