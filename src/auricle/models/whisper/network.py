"""Whisper: an encoder, and a decoder that attends to its rows through the page pool."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from auricle.hardware import Precision
from auricle.models.network import Batch
from auricle.models.spec import Window
from auricle.models.weights import Weights
from auricle.models.whisper.alignment import align_tokens
from auricle.models.whisper.encoder import Encoder
from auricle.models.whisper.layers import FeedForward, Loader
from auricle.models.whisper.spec import WhisperSpec
from auricle.ops.linear import make_embedding
from auricle.ops.narrow import attention, read_keys, write_kv
from auricle.ops.paged import PageLists


class DecoderLayer:
    def __init__(self, load: Loader, spec: WhisperSpec) -> None:
        self.head_shape = (spec.decoder.heads, spec.geometry.head_dim)
        self.thinning = spec.thinning
        self.own_norm = load.norm("self_attn_layer_norm")
        self.own_qkv = load.projections("self_attn", "q", "k", "v")
        self.own_out = load.projections("self_attn", "out")
        self.cross_norm = load.norm("encoder_attn_layer_norm")
        self.cross_q = load.projections("encoder_attn", "q")
        self.cross_kv = replace(load, row_count="many").projections("encoder_attn", "k", "v")
        self.cross_out = load.projections("encoder_attn", "out")
        self.feed_forward = FeedForward(load, spec.decoder.hidden_width)

    def store_cross(self, rows: Tensor, slots: Tensor, cache: Tensor) -> None:
        write_kv(cache, slots, *self.cross_kv(rows).view(-1, 2, *self.head_shape).unbind(1))

    def __call__(self, x: Tensor, batch: Batch, cross: PageLists, cache: Tensor) -> tuple[Tensor, Tensor]:
        """x: [tokens, width]. Also gives the queries put to the audio: [tokens, heads, head_dim]."""
        q, k, v = self.own_qkv(self.own_norm(x)).view(-1, 3, *self.head_shape).unbind(1)
        write_kv(cache, batch.slots, k, v)
        x = self.own_out(attention(q, cache, batch.own, causal=True).flatten(1)).add_(x)
        q = self.cross_q(self.cross_norm(x)).view(-1, *self.head_shape)
        heard = attention(q, cache, cross, causal=False, thinning=self.thinning)
        return self.feed_forward(self.cross_out(heard.flatten(1)).add_(x)), q


class Whisper:
    def __init__(self, spec: WhisperSpec, weights: Weights, precision: Precision) -> None:
        # A checkpoint of the bare model, without a head, has no prefix.
        prefix = "" if "encoder.conv1.weight" in weights else "model."
        load = Loader(weights, precision, spec.width, prefix + "decoder.", "few")
        # The largest tensor comes first, while there is the most room to convert it.
        shape = (spec.vocab_size, spec.width)
        self.embedding = self.head = make_embedding(
            load.take("embed_tokens.weight", *shape), precision, "few"
        )
        if not spec.has_tied_head:
            self.head = make_embedding(weights.take("proj_out.weight", *shape), precision, "few")
        self.positions = load.table("embed_positions.weight", spec.context_tokens, spec.width)
        self.layers = [DecoderLayer(load.under(f"layers.{i}"), spec) for i in range(spec.decoder.layers)]
        self.norm = load.norm("layer_norm")
        self.encoder = Encoder(Loader(weights, precision, spec.width, prefix + "encoder.", "many"), spec)
        self.alignment_heads = spec.alignment_heads

    def encode(self, windows: Sequence[Window], samples: Sequence[Tensor]) -> Tensor:
        return self.encoder(samples, [window.rows for window in windows])

    def store_cross(self, rows: Tensor, slots: Tensor, cache: Tensor) -> None:
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            layer.store_cross(rows, slots, layer_cache)

    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        x, cross = self._embed(batch), _cross_lists(batch)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, _ = layer(x, batch, cross, layer_cache)
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def align(self, batch: Batch, cache: Tensor, audible_rows: int) -> list[int]:
        return align_tokens(scores[:, :audible_rows] for scores in self._scores(batch, cache))

    def _embed(self, batch: Batch) -> Tensor:
        return self.embedding.rows(batch.tokens).add_(self.positions[batch.positions])

    def _scores(self, batch: Batch, cache: Tensor) -> Iterator[Tensor]:
        """Each alignment head's [tokens, rows] before the softmax, one at a time."""
        x, cross = self._embed(batch), _cross_lists(batch)
        for index, layer in enumerate(self.layers[: self.alignment_heads[-1][0] + 1]):
            x, queries = layer(x, batch, cross, cache[index])
            for head in (head for at, head in self.alignment_heads if at == index):
                (keys,) = read_keys(cache[index], cross.spans[0], slice(head, head + 1))
                yield (queries[:, head].float() * keys.shape[1] ** -0.5) @ keys.T


def _cross_lists(batch: Batch) -> PageLists:
    if batch.cross is None:
        raise ValueError("Whisper cannot decode without audio.")
    return batch.cross
