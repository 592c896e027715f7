"""Greedy decoding that takes a token back when the next few show that the runner-up was better.

This gains most of what a beam of two does, in one sequence's pages and for a twentieth more steps: the
runner-up is tried after the likeliest, and only while it can still win.
"""

from auricle.engine.job import Token

# A choice is judged by this many tokens, itself included. With more, what follows the word adds only noise.
HORIZON_TOKENS = 3


class Lookahead:
    def __init__(self, exempt: frozenset[int], stop_tokens: frozenset[int], max_tokens: int) -> None:
        self.pending: list[Token] = []
        """What the sequence holds after the settled tokens."""
        self._exempt, self._stop_tokens = exempt | stop_tokens, stop_tokens
        self._tokens_left = max_tokens
        self._likeliest: list[Token] = []
        """While a runner-up is being tried, the tokens that it would replace."""

    def add(self, token: Token) -> list[Token]:
        """Gives the tokens that are settled now. When the output ends, they all are."""
        self.pending.append(token)
        settled = []
        if self._likeliest:
            if not self._leads(self.pending, self._likeliest):
                self.pending = self._likeliest
            elif len(self.pending) < len(self._likeliest):
                return []
            self._likeliest = []
            settled.append(self._settle_first())
        while self.pending and (len(self.pending) == HORIZON_TOKENS or self._ends(self.pending)):
            first, rival = self.pending[0], self.pending[0].runner_up
            if rival and self._exempt.isdisjoint((first.id, rival.id)) and self._leads([rival], self.pending):
                self._likeliest, self.pending = self.pending, [rival]
                break
            settled.append(self._settle_first())
        return settled

    def _leads(self, tried: list[Token], likeliest: list[Token]) -> bool:
        """Every token lowers a sum. So one that is behind cannot catch up, and ending sooner is no merit."""
        ends_sooner = self._ends(tried) and not (self._ends(likeliest) and len(tried) == len(likeliest))
        return not ends_sooner and _logprob(tried) > _logprob(likeliest)

    def _ends(self, tokens: list[Token]) -> bool:
        return tokens[-1].id in self._stop_tokens or len(tokens) == self._tokens_left

    def _settle_first(self) -> Token:
        self._tokens_left -= 1
        return self.pending.pop(0)


def _logprob(tokens: list[Token]) -> float:
    return sum(token.logprob for token in tokens)
