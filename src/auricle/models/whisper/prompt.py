"""The tokens that come before a transcript, and those that may not appear in one."""

from collections.abc import Sequence
from typing import Literal

from auricle.errors import SetupError
from auricle.models.checkpoint import Checkpoint
from auricle.models.vocabulary import Vocabulary
from auricle.models.whisper.languages import NAMES
from auricle.models.whisper.spec import WhisperSpec

# Few of Whisper's tokens are longer, so cutting text to this before encoding it seldom costs context.
_CHARACTERS_PER_TOKEN = 16
_PUNCTUATION = (*",.!?:;-\u3001\u3002\uff0c\uff01\uff1f\u060c\u061f", "...")


class WhisperPrompts:
    def __init__(self, checkpoint: Checkpoint, spec: WhisperSpec) -> None:
        self.tokenizer = Vocabulary(checkpoint)
        self.start = self._token("<|startoftranscript|>")
        self.end = self._token("<|endoftext|>")
        self.no_speech = self.tokenizer.token_id("<|nospeech|>") or self._token("<|nocaptions|>")
        tokens = {code: self.tokenizer.token_id(f"<|{code}|>") for code in NAMES if spec.is_multilingual}
        self.languages = {code: token for code, token in tokens.items() if token is not None}
        # Every id after <|endoftext|> is a control token or a timestamp.
        self.banned = (*(t for t in spec.suppressed if t < self.end), *range(self.end + 1, spec.vocab_size))
        self.banned_first = (*self.tokenizer.encode(" "), self.end)
        self.punctuation = frozenset(self.tokenizer.encode(mark)[0] for mark in _PUNCTUATION)
        # Whisper was trained with up to half of its context for earlier text. With a full 30 s of a script
        # that takes many tokens, that would cut the transcript short, so the transcript gets two thirds.
        self.context_tokens = spec.context_tokens // 3

    def hints(self, prompt: str, keywords: Sequence[str]) -> list[int]:
        """Over the budget, the first keywords and the end of the prompt are kept, at least half for each."""
        budget = self.context_tokens
        characters = budget * _CHARACTERS_PER_TOKEN
        terms = ", ".join(filter(None, map(str.strip, keywords)))[:characters]
        prompt = prompt.strip()[-characters:]
        term_tokens = self.tokenizer.encode(f" {terms}.") if terms else []
        prompt_tokens = self.tokenizer.encode(f" {prompt}") if prompt else []
        term_tokens = term_tokens[: max(budget // 2, budget - len(prompt_tokens))]
        return term_tokens + prompt_tokens[max(0, len(term_tokens) + len(prompt_tokens) - budget) :]

    def preface(self, context: Sequence[int]) -> tuple[int, ...]:
        """What stands before `start`, for the end of a text that the transcript is to follow on from."""
        return (self._token("<|startofprev|>"), *context[-self.context_tokens :]) if context else ()

    def task(self, task: Literal["transcribe", "translate"]) -> list[int]:
        """What follows the language's token, which an English-only model does without."""
        named = [self._token(f"<|{task}|>")] if self.languages else []
        return [*named, self._token("<|notimestamps|>")]

    def _token(self, text: str) -> int:
        token = self.tokenizer.token_id(text)
        if token is None:
            raise SetupError(f"The model's tokenizer has no {text}, so it is not Whisper's.")
        return token
