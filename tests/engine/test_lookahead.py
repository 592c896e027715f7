"""Looking ahead on made-up language models, against a search that tries every rival in full."""

from dataclasses import replace

import numpy as np
import pytest

from auricle.engine.job import Job, Sampling, Token
from auricle.engine.lookahead import HORIZON_TOKENS, NUM_RIVALS
from auricle.engine.progress import Progress

STOP, COMMA, VOCAB_SIZE = 0, 1, 9


def random_model(seed):
    def next_token(output):
        odds = np.random.default_rng([seed, len(output), *output]).dirichlet([0.3] * VOCAB_SIZE)
        first, *others = (Token(int(each), np.log(odds[each])) for each in np.argsort(-odds))
        return replace(first, rivals=others[:NUM_RIVALS])

    return next_token


def decode(next_token, max_tokens):
    """As the engine does it: the model sees only what is cached, and then what follows that."""
    sampling = Sampling(looks_ahead=True, lookahead_exempt=frozenset({COMMA}))
    progress = Progress(Job([7], max_tokens, frozenset({STOP}), sampling=sampling), 100)
    cached, reported, steps = [], [], 0
    while not progress.finish:
        assert len(cached) < len(progress.tokens)
        cached += progress.tokens[len(cached) :]
        del cached[progress.append(next_token(cached[1:])) :]
        reported += progress.take_update().tokens
        steps += 1
    assert progress.tokens[1:] == [token.id for token in reported if token.id != STOP]
    return reported, steps


def searched(next_token, max_tokens):
    def ends(ids):
        return ids[-1] == STOP or len(ids) == max_tokens

    def go_on(first, length):
        ids, total = [*output, first.id], first.logprob
        while len(ids) < length and not ends(ids):
            token = next_token(ids)
            ids, total = [*ids, token.id], total + token.logprob
        return ids, total

    output = []
    while not (output and ends(output)):
        token = next_token(output)
        ids, total = go_on(token, len(output) + HORIZON_TOKENS)
        for rival in token.rivals:
            other_ids, other_total = go_on(rival, len(ids))
            is_fair = len(other_ids) == len(ids) and (ends(ids) or not ends(other_ids))
            if {token.id, rival.id}.isdisjoint({STOP, COMMA}) and is_fair and other_total > total:
                ids, total = other_ids, other_total
        output.append(ids[len(output)])
    return output


@pytest.mark.parametrize("max_tokens", [1, 2, 3, 4, 30])
def test_it_finds_what_the_full_search_does_in_bounded_steps(max_tokens):
    num_changed = 0
    for model in map(random_model, range(150)):
        tokens, steps = decode(model, max_tokens)
        ids = [token.id for token in tokens]
        assert ids == searched(model, max_tokens)
        assert steps <= (1 + NUM_RIVALS * (HORIZON_TOKENS - 1)) * len(ids)
        assert not any(token.rivals for token in tokens)
        num_changed += any(model(ids[:index]).id != each for index, each in enumerate(ids))
    assert num_changed or max_tokens == 1


def test_a_sure_model_takes_no_extra_step():
    tokens, steps = decode(lambda output: Token(2, -0.1, rivals=[Token(3, -3.0)]), 20)
    assert ([token.id for token in tokens], steps) == ([2] * 20, 20)
