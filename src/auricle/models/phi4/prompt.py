"""From a conversation to prompt tokens and encoder windows. Only this code can produce a control token."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from auricle.errors import InvalidRequest, SetupError
from auricle.models.checkpoint import Checkpoint
from auricle.models.phi4.spec import Phi4Spec
from auricle.models.spec import Window
from auricle.models.vocabulary import Vocabulary

_MARKER = re.compile(r"<\|audio_\d+\|>")
# Unicode's whitespace, which the tokenizer goes by: Python counts four separators more.
_LEADING_WHITESPACE = re.compile(r"\A[^\S\x1c-\x1f]+")
_INSTRUCTIONS = {
    "transcribe": "Transcribe the audio clip into text.",
    "translate": "Translate the audio to English.",
}
# Tokenising takes about a hundred times a text's size, so text that cannot fit is refused unread. English
# has four or five bytes to a token, and the densest scripts about ten.
_MOST_BYTES_PER_TOKEN = 16
_ALWAYS_READ_BYTES = 2**16

Part = str | int
"""Text, or a clip's index."""


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant"]
    parts: Sequence[Part]


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    windows: list[Window]
    audio_tokens: int


class Phi4Prompts:
    def __init__(self, checkpoint: Checkpoint, spec: Phi4Spec) -> None:
        self._spec = spec
        self.tokenizer = Vocabulary(checkpoint)
        self._roles = {role: self._control(f"<|{role}|>") for role in ("system", "user", "assistant")}
        self._end = self._control("<|end|>")
        self._audio = self._control("<|endoftext11|>")
        self.stop_tokens = frozenset({self._end, self._control("<|endoftext|>"), *_listed_stops(checkpoint)})

    def build(self, turns: Sequence[Turn], clip_samples: Sequence[int], max_tokens: int) -> Prompt:
        placed = [Turn(turn.role, _place_clips(turn.parts)) for turn in turns]
        return self._assemble(placed, clip_samples, max_tokens, "messages")

    def transcription(self, num_samples: int, task: str, hints: str, max_tokens: int) -> Prompt:
        text = _INSTRUCTIONS[task]
        if hints.strip():
            text += f" Use this context for names and spellings, and do not repeat it: {hints.strip()}"
        return self._assemble([Turn("user", [0, text])], [num_samples], max_tokens, "prompt")

    def _control(self, token: str) -> int:
        token_id = self.tokenizer.token_id(token)
        if token_id is None or token_id >= self._spec.decoder.vocab_size:
            raise SetupError(f"The model's tokenizer.json has no token {token} within its vocab_size.")
        return token_id

    def _assemble(
        self, turns: list[Turn], clip_samples: Sequence[int], max_tokens: int, param: str
    ) -> Prompt:
        parts = [part for turn in turns for part in turn.parts]
        _refuse_oversized([part for part in parts if isinstance(part, str)], max_tokens, param)
        audio_tokens = sum(self._spec.rows_for(clip_samples[p]) for p in parts if isinstance(p, int))
        pieces = [piece for turn in turns for piece in self._pieces(turn)] + [[self._roles["assistant"]]]
        num_tokens = audio_tokens + sum(len(piece) for piece in pieces if isinstance(piece, list))
        if num_tokens > max_tokens:
            share = f", {audio_tokens} of them audio" if audio_tokens else ""
            raise InvalidRequest(
                f"The prompt has {num_tokens} tokens{share}; at most {max_tokens} fit.", param
            )
        tokens: list[int] = []
        windows: list[Window] = []
        for piece in pieces:
            if isinstance(piece, int):
                windows += self._spec.windows(clip_samples[piece], len(tokens), piece)
                tokens += [self._audio] * self._spec.rows_for(clip_samples[piece])
            else:
                tokens += piece
        return Prompt(tokens, windows, audio_tokens)

    def _pieces(self, turn: Turn) -> Iterator[list[int] | int]:
        """Runs of tokens, and the indices of the clips between them."""
        before = self._roles[turn.role]
        yield [before]
        for part in turn.parts:
            if isinstance(part, int):
                before = self._audio
                yield part
            elif self.tokenizer.swallows_whitespace(before):
                yield self.tokenizer.encode(_LEADING_WHITESPACE.sub("", part))
            else:
                yield self.tokenizer.encode(part)
        yield [self._end]


def _listed_stops(checkpoint: Checkpoint) -> list[int]:
    name = "generation_config.json"
    listed = checkpoint.read_json(name).get("eos_token_id") if checkpoint.find(name) else None
    with checkpoint.parsing(name):
        return [listed] if isinstance(listed, int) else [int(token) for token in listed or ()]


def most_text_bytes(max_tokens: int) -> int:
    """More text than this is refused without being tokenised."""
    return max(max_tokens * _MOST_BYTES_PER_TOKEN, _ALWAYS_READ_BYTES)


def _refuse_oversized(texts: list[str], max_tokens: int, param: str) -> None:
    most_bytes = most_text_bytes(max_tokens)
    size, unit = sum(map(len, texts)), "characters"
    if size <= most_bytes:
        size, unit = sum(len(text.encode(errors="replace")) for text in texts), "bytes"
    if size > most_bytes:
        raise InvalidRequest(f"The prompt has {size} {unit} of text; at most {max_tokens} tokens fit.", param)


def _place_clips(parts: Sequence[Part]) -> list[Part]:
    """Moves a message's clips to its markers, in order of appearance: Microsoft's code ignores the number.

    Markers beyond the last clip stay text, and clips beyond the last marker stay where they are.
    """
    clips = [part for part in parts if isinstance(part, int)]
    placed: list[Part] = []
    num_marked = 0
    standing = []
    for part in _join_text(parts):
        if isinstance(part, int):
            standing.append(len(placed))
            placed.append(part)
            continue
        first, *others = _MARKER.split(part, len(clips) - num_marked) if num_marked < len(clips) else [part]
        placed.append(first)
        for text in others:
            placed += [clips[num_marked], text]
            num_marked += 1
    for index in standing[:num_marked]:
        placed[index] = ""
    return list(_join_text(placed))


def _join_text(parts: Iterable[Part]) -> Iterator[Part]:
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        alike = list(run)
        yield from ["".join(map(str, alike))] if is_text else alike
