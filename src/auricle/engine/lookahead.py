"""Greedy decoding that takes a token back when the next few show that a rival was better.

This gains what a narrow beam search does, in one sequence's pages and for few more steps: rivals are tried
after the likeliest token, and only while they can still win.
"""

from auricle.engine.job import Token

# A choice is judged by this many tokens, itself included. With more, what follows the word adds only noise.
HORIZON_TOKENS = 3
NUM_RIVALS = 3


class Lookahead:
    def __init__(self, exempt: frozenset[int], stop_tokens: frozenset[int], max_tokens: int) -> None:
        self.pending: list[Token] = []
        """What the sequence holds after the settled tokens."""
        self._exempt, self._stop_tokens = exempt | stop_tokens, stop_tokens
        self._tokens_left = max_tokens
        self._best: list[Token] = []
        """While a rival is being tried, the tokens that it would replace."""
        self._untried: list[Token] = []

    def add(self, token: Token) -> list[Token]:
        """Gives the tokens that are settled now. When the output ends, they all are."""
        self.pending.append(token)
        if self._best and not self._leads(self.pending, self._best):
            self.pending = self._best
        if len(self.pending) < len(self._best):
            return []
        settled = []
        while self._best or self._is_ripe():
            if rival := self._next_rival():
                self._best, self.pending = self.pending, [rival]
                break
            self._best = []
            self._tokens_left -= 1
            settled.append(self.pending.pop(0))
        return settled

    def _is_ripe(self) -> bool:
        return bool(self.pending) and (len(self.pending) == HORIZON_TOKENS or self._ends(self.pending))

    def _next_rival(self) -> Token | None:
        if not self._best:
            first = self.pending[0]
            self._untried = [] if first.id in self._exempt else list(first.rivals)
        while self._untried:
            rival = self._untried.pop(0)
            if rival.id not in self._exempt and self._leads([rival], self.pending):
                return rival
        return None

    def _leads(self, tried: list[Token], best: list[Token]) -> bool:
        """Every token lowers a sum. So one that is behind cannot catch up, and ending sooner is no merit."""
        ends_sooner = self._ends(tried) and not (self._ends(best) and len(tried) == len(best))
        return not ends_sooner and _logprob(tried) > _logprob(best)

    def _ends(self, tokens: list[Token]) -> bool:
        return tokens[-1].id in self._stop_tokens or len(tokens) == self._tokens_left


def _logprob(tokens: list[Token]) -> float:
    return sum(token.logprob for token in tokens)
