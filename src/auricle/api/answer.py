"""Turns one answer's tokens into text as they come."""

import codecs
from collections.abc import Sequence

from auricle.api.reply import ChatOptions, Choice, ChosenToken
from auricle.api.transcript import TokenLogprob
from auricle.engine.job import FinishReason, Token, Update
from auricle.models.vocabulary import Vocabulary

# JSON has no infinity; this is the value that OpenAI gives a token that cannot occur.
MIN_LOGPROB = -9999.0


class Answer:
    """Its parts never split a character, and never show the start of what turns out to be a stop string."""

    def __init__(self, index: int, vocabulary: Vocabulary, options: ChatOptions) -> None:
        self.num_tokens = 0
        self._index, self._vocabulary, self._options = index, vocabulary, options
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._text = ""  # Not yet given out.

    def advance(self, update: Update) -> Choice:
        stops = self._options.stop_strings
        finish: FinishReason | None = update.finish
        logprobs = []
        for index, token in enumerate(update.tokens):
            self.num_tokens += 1
            if update.finish == "stop" and index == len(update.tokens) - 1:
                break
            self._text += self._utf8.decode(self._vocabulary.token_bytes(token.id))
            if self._options.logprobs:
                logprobs.append(self._describe(token))
            if found := [start for stop in stops if (start := self._text.find(stop)) >= 0]:
                return Choice(self._index, self._text[: min(found)], logprobs, "stop")
        if finish:
            return Choice(self._index, self._text + self._utf8.decode(b"", final=True), logprobs, finish)
        ready = _start_of_possible_stop(self._text, stops)
        text, self._text = self._text[:ready], self._text[ready:]
        return Choice(self._index, text, logprobs, None)

    def _describe(self, token: Token) -> ChosenToken:
        top = [
            TokenLogprob(*self._spell(token_id), max(logprob, MIN_LOGPROB)) for token_id, logprob in token.top
        ]
        return ChosenToken(*self._spell(token.id), max(token.logprob, MIN_LOGPROB), top)

    def _spell(self, token_id: int) -> tuple[str, bytes]:
        """A special token adds nothing to the text, but goes by its name here."""
        spelt = self._vocabulary.token_bytes(token_id) or self._vocabulary.spelling(token_id).encode()
        return spelt.decode(errors="replace"), spelt


def _start_of_possible_stop(text: str, stops: Sequence[str]) -> int:
    longest = max(map(len, stops), default=0)
    starts = range(max(0, len(text) - longest + 1), len(text))
    return next(
        (start for start in starts if any(stop.startswith(text[start:]) for stop in stops)), len(text)
    )
