"""From logits to tokens, for all rows together. Nothing here waits for the device until `Picks.read`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from auricle.engine.job import Opened, Opening, Sampling, Token
from auricle.engine.lookahead import NUM_RIVALS
from auricle.engine.progress import Progress

MIN_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class Picks:
    """Each tensor is [rows, columns], on the device. A row's columns are its chosen token, the likeliest
    tokens, and last its rivals if any row looks ahead."""

    rows: Sequence[Progress]
    token_ids: Tensor
    logprobs: Tensor
    opening_logprobs: Tensor | None

    def read(self) -> list[Token | Opened]:
        openings = [] if self.opening_logprobs is None else self.opening_logprobs.tolist()
        results: list[Token | Opened] = []
        for index, (ids, logprobs) in enumerate(
            zip(self.token_ids.tolist(), self.logprobs.tolist(), strict=True)
        ):
            row = self.rows[index]
            # Logits that are not finite give a NaN, which reaches the engine as a token's.
            if row.opening and not math.isnan(logprobs[0]):
                results.append(_settle(row.opening, openings[index]))
            else:
                options, pairs = row.job.sampling, list(zip(ids, logprobs, strict=True))
                rivals = [Token(*pair) for pair in pairs[-NUM_RIVALS:]] if options.looks_ahead else ()
                results.append(Token(*pairs[0], pairs[1 : 1 + options.top_logprobs], rivals))
        return results


def pick(logits: Tensor, rows: Sequence[Progress]) -> Picks:
    """logits: [rows, vocab_size], which this may overwrite."""
    logits = logits.float().contiguous()
    logprobs = logits.log_softmax(-1)
    options = [row.job.sampling for row in rows]
    _penalise_repeats(logits, rows)
    _add_biases(logits, rows)
    _ban(logits, rows)
    if any(option.temperature >= MIN_TEMPERATURE for option in options):
        _randomise(logits, rows)
    token_ids = _largest(logits)
    columns = [token_ids]
    if num_top := min(max(option.top_logprobs for option in options), logits.shape[1]):
        columns.append(logprobs.topk(num_top).indices)
    if any(option.looks_ahead for option in options):
        for _ in range(NUM_RIVALS):
            token_ids = _largest(logits.scatter_(1, token_ids, -math.inf))
            columns.append(token_ids)
    token_ids = torch.cat(columns, 1) if len(columns) > 1 else token_ids
    return Picks(rows, token_ids, logprobs.gather(1, token_ids), _opening_logprobs(logprobs, rows))


def _largest(logits: Tensor) -> Tensor:
    """[rows, 1]. On a CPU numpy's search is vectorised, and PyTorch's is not."""
    if logits.is_cpu:
        return torch.from_numpy(logits.numpy().argmax(1, keepdims=True))
    return logits.max(1, keepdim=True).indices


def _to_device(values: ArrayLike, dtype: type[np.generic], like: Tensor) -> Tensor:
    return torch.from_numpy(np.asarray(values, dtype)).to(like.device, non_blocking=True)


def _column(values: Sequence[float], like: Tensor) -> Tensor:
    return _to_device(values, np.float32, like)[:, None]


def _penalise_repeats(logits: Tensor, rows: Sequence[Progress]) -> None:
    for index, row in enumerate(rows):
        if (penalty := row.job.sampling.repetition_penalty) != 1:
            seen = _to_device(list(set(row.tokens)), np.int64, logits)
            scores = logits[index, seen]
            logits[index, seen] = torch.where(scores > 0, scores / penalty, scores * penalty)


def _biases(row: Progress) -> dict[int, float]:
    options = row.job.sampling
    biases = dict(options.logit_bias)
    if options.presence_penalty or options.frequency_penalty:
        for token, count in row.output_counts.items():
            biases[token] = (
                biases.get(token, 0) - options.presence_penalty - options.frequency_penalty * count
            )
    return biases


def _add_biases(logits: Tensor, rows: Sequence[Progress]) -> None:
    places: list[int] = []
    amounts: list[float] = []
    for index, biases in enumerate(map(_biases, rows)):
        places += [index * logits.shape[1] + token for token in biases]
        amounts += biases.values()
    if places:
        index_tensor = _to_device(places, np.int64, logits)
        logits.view(-1).index_add_(0, index_tensor, _to_device(amounts, np.float32, logits))


def _ban(logits: Tensor, rows: Sequence[Progress]) -> None:
    alike: dict[int, list[int]] = {}
    for index, row in enumerate(rows):
        if len(row.banned):
            alike.setdefault(id(row.banned), []).append(index)
    for indices in alike.values():
        starts = _to_device(indices, np.int64, logits)[:, None] * logits.shape[1]
        places = starts + _to_device(rows[indices[0]].banned, np.int64, logits)
        logits.view(-1).index_fill_(0, places.flatten(), -math.inf)


def _randomise(logits: Tensor, rows: Sequence[Progress]) -> None:
    """Adds Gumbel noise, so that the largest logit is a draw. Unlike a search of the cumulative
    distribution, that is not swayed by rounding, so a seed gives the same answer in any batch."""
    options = [row.job.sampling for row in rows]
    draws = [option.temperature >= MIN_TEMPERATURE for option in options]
    logits /= _column(
        [o.temperature if drawn else 1 for o, drawn in zip(options, draws, strict=True)], logits
    )
    if any(option.top_k or option.top_p < 1 or option.min_p for option in options):
        logits.masked_fill_(logits < _lowest_kept(logits, options), -math.inf)
    noise = torch.rand_like(logits)
    for index, row in enumerate(rows):
        if draws[index] and (seed := row.job.sampling.seed) is not None:
            # Seeded by position, so a step that is run again draws the same.
            state = np.random.SeedSequence([seed % 2**64, len(row.tokens)]).generate_state(1)
            noise[index].uniform_(generator=torch.Generator(logits.device).manual_seed(int(state[0])))
    logits -= noise.clamp_(1e-20, 1 - 2**-24).log_().neg_().log_().mul_(_column(draws, logits))


def _lowest_kept(logits: Tensor, options: Sequence[Sampling]) -> Tensor:
    """[rows, 1]. top_p counts among the tokens that top_k leaves."""
    vocab_size = logits.shape[1]
    top_k = [min(option.top_k or vocab_size, vocab_size) for option in options]
    ranked = logits.topk(max(top_k)).values
    last_of_k = _to_device(top_k, np.int64, logits)[:, None] - 1
    mass = ranked.softmax(-1).cumsum_(-1)
    enough = _column([option.top_p if option.top_p < 1 else 2 for option in options], logits)
    last_of_p = torch.searchsorted(mass, enough * mass.gather(1, last_of_k))
    floor = ranked[:, :1] + _column([option.min_p for option in options], logits).log()
    return ranked.gather(1, last_of_k.minimum(last_of_p)).maximum(floor)


def _opening_logprobs(logprobs: Tensor, rows: Sequence[Progress]) -> Tensor | None:
    """For each row that has an opening: its probe's, then its choices'."""
    asked = [(row.opening.probe, *row.opening.choices) if row.opening else () for row in rows]
    if not (width := max(map(len, asked))):
        return None
    padded = [tokens + (0,) * (width - len(tokens)) for tokens in asked]
    return logprobs.gather(1, _to_device(padded, np.int64, logprobs))


def _settle(opening: Opening, logprobs: list[float]) -> Opened:
    choices = np.array(logprobs[1 : 1 + len(opening.choices)])
    probability = 1 / np.exp(choices - choices.max()).sum()
    return Opened(opening.choices[choices.argmax()], float(probability), math.exp(logprobs[0]))
