import math
from collections import Counter

import pytest
import torch

from auricle.engine.job import Job, Opening, Sampling, Token
from auricle.engine.progress import Progress
from auricle.engine.sampler import pick

PROBABILITIES = [0.05, 0.4, 0.1, 0.3, 0.15]
LOGITS = torch.tensor(PROBABILITIES).log() + 3


def row(output=(), opening=None, **sampling):
    progress = Progress(Job([0], 100, sampling=Sampling(**sampling), opening=opening), 200)
    for token in output:
        progress.append(Token(token, 0.0))
    return progress


def picks(rows, logits=LOGITS):
    return pick(logits.repeat(len(rows), 1), rows).read()


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, [p**2 for p in PROBABILITIES]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.8}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 0.0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),
        ({"min_p": 0.3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"logit_bias": {0: math.log(8)}, "banned": (3,)}, [0.4, 0.4, 0.1, 0, 0.15]),
    ],
)
def test_draws_follow_the_distribution(sampling, weights):
    rows = [row(**{"temperature": 1.0, **sampling}, seed=seed) for seed in range(2000)]
    counts = Counter(token.id for token in picks(rows))
    for token, weight in enumerate(weights):
        assert counts[token] / len(rows) == pytest.approx(weight / sum(weights), abs=0.035 if weight else 0)


def test_the_rivals_are_the_next_best_that_are_allowed():
    rows = [row(looks_ahead=True), row(looks_ahead=True, banned=(3,)), row(top_logprobs=2)]
    free, banned, plain = picks(rows)
    assert [[rival.id for rival in each.rivals] for each in (free, banned, plain)] == [
        [3, 4, 2],
        [4, 2, 0],
        [],
    ]
    assert (free.id, banned.rivals[0].logprob) == (1, pytest.approx(math.log(0.15)))
    assert [token for token, _ in plain.top] == [1, 3]


def test_a_row_gets_the_same_token_alone_and_among_others():
    logits = torch.randn(300, generator=torch.Generator().manual_seed(0))
    rows = [row(), row(temperature=1e-30), row(repetition_penalty=2.0, top_logprobs=3)]
    rows += [row(temperature=1.5, seed=seed, top_k=seed + 3, top_p=0.9) for seed in range(-3, 9)]
    assert picks(rows, logits) == [picks([each], logits)[0] for each in rows]


def test_penalties_and_bans_steer_the_choice_but_not_the_logprobs():
    rows = [
        row([1], presence_penalty=0.2),
        row([1], presence_penalty=0.4),
        row([1, 1], frequency_penalty=0.2),
        row([1], repetition_penalty=1.5),
        row(banned_first=(1,)),
        row([2], banned_first=(1,)),
    ]
    tokens = picks(rows)
    assert [token.id for token in tokens] == [1, 3, 3, 3, 3, 1]
    assert [math.exp(token.logprob) for token in tokens] == pytest.approx([0.4, 0.3, 0.3, 0.3, 0.3, 0.4])


def test_top_logprobs_are_ranked_and_as_many_as_each_row_asked():
    tokens = picks([row(top_logprobs=2), row(), row(top_logprobs=20)])
    assert [[token_id for token_id, _ in token.top] for token in tokens] == [[1, 3], [], [1, 3, 4, 2, 0]]


def test_an_opening_takes_the_likeliest_choice_and_reports_its_probe():
    opened, token = picks([row(opening=Opening(choices=(0, 4), then=(), probe=2)), row()])
    assert (opened.choice, token.id) == (4, 1)
    assert (opened.probability, opened.probe_probability) == pytest.approx((0.75, 0.1))
