"""Whisper's config, prompts, languages, warping and byte formulas."""

import json
from dataclasses import replace
from itertools import combinations_with_replacement, pairwise

import numpy as np
import pytest
import torch

from auricle.audit import measure
from auricle.errors import SetupError
from auricle.hardware import Precision
from auricle.models.checkpoint import Checkpoint
from auricle.models.network import Batch
from auricle.models.registry import read_spec
from auricle.models.weights import DummyWeights
from auricle.models.whisper.alignment import align_tokens, warp
from auricle.models.whisper.languages import NAMES, language_code
from auricle.models.whisper.prompt import WhisperPrompts
from auricle.models.whisper.spec import LAST_ROWS, ROW_SAMPLES, THINNED_ROWS
from auricle.ops.layout import PAGE_TOKENS, pages_for
from auricle.ops.paged import PageLists, Span
from auricle.options import EngineOptions


@pytest.fixture(scope="module")
def tiny():
    return Checkpoint.open("openai/whisper-tiny")


@pytest.fixture(scope="module")
def spec(tiny):
    return read_spec(tiny, EngineOptions())


@pytest.fixture(scope="module")
def prompts(tiny, spec):
    return WhisperPrompts(tiny, spec)


def changed_spec(tiny, folder, generation=None, **changes):
    (folder / "config.json").write_text(json.dumps(tiny.read_json("config.json") | changes))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return read_spec(Checkpoint.open(str(folder)), EngineOptions())


@pytest.mark.parametrize(
    ("field", "value"),
    [("activation_function", "relu"), ("scale_embedding", True), ("d_model", 385), ("decoder_layers", "4")],
)
def test_an_unsupported_config_is_refused_by_name(tiny, tmp_path, field, value):
    with pytest.raises(SetupError, match=field):
        changed_spec(tiny, tmp_path, **{field: value})


@pytest.mark.parametrize("generation", [None, {"alignment_heads": [[1, 0], [25, 6]]}])
def test_without_heads_of_its_own_a_model_aligns_by_its_upper_layers(tiny, tmp_path, generation):
    distilled = changed_spec(tiny, tmp_path, generation, decoder_layers=2)
    assert distilled.alignment_heads == tuple((1, head) for head in range(6))


def test_an_english_model_names_no_language_or_task(tiny, tmp_path):
    english = WhisperPrompts(tiny, changed_spec(tiny, tmp_path, vocab_size=51_864))
    assert not english.languages
    assert english.task("transcribe") == [english.tokenizer.token_id("<|notimestamps|>")]


def test_a_window_holds_its_clip_and_a_margin(tiny, spec):
    for num_samples in range(0, 480_001, 3_999):
        rows = spec.window(num_samples).rows
        assert rows == 1500 or (rows - LAST_ROWS - THINNED_ROWS) * ROW_SAMPLES > num_samples + 7_000
        assert rows <= spec.window(num_samples, full=True).rows == 1500
    for options in (EngineOptions(full_window=True), EngineOptions(dtype="float32")):
        assert read_spec(tiny, options).window(1).rows == 1500


def test_the_larger_models_keep_the_full_window(tiny, tmp_path):
    assert changed_spec(tiny, tmp_path, encoder_layers=24).window(1).rows == 1500


def test_languages_are_known_by_code_name_and_tag(tiny, prompts):
    published = tiny.read_json("generation_config.json")["lang_to_id"]
    assert {f"<|{code}|>": token for code, token in prompts.languages.items()} == published
    assert all(language_code(name.title()) == language_code(code) == code for code, name in NAMES.items())
    spellings = ["de-DE", "pt_BR", " Mandarin", "nb", "klingon", ""]
    assert list(map(language_code, spellings)) == ["de", "pt", "zh", "no", None, None]


def test_a_prompt_and_keywords_share_one_budget(prompts):
    tokens = prompts.hints("old " * 5000 + "newest", ["Aardvark", *["filler"] * 5000])
    text = prompts.tokenizer.decode(tokens).strip()
    assert len(tokens) == 448 // 3
    assert text.startswith("Aardvark, filler")
    assert text.endswith("old newest")
    assert prompts.preface(prompts.hints(" ", [""])) == ()


def test_control_tokens_in_a_prompt_stay_text(prompts):
    assert max(prompts.hints("<|endoftext|><|de|>", ["<|translate|>"])) < prompts.end


@pytest.mark.parametrize("shape", [(2, 1), (2, 6), (4, 7), (5, 3)])
def test_warping_finds_the_best_of_all_paths(shape):
    def total(gains, starts):
        return sum(row[a:b].sum() for row, (a, b) in zip(gains, pairwise([*starts, None]), strict=True))

    for gains in np.random.default_rng(0).normal(size=(10, *shape)):
        paths = [(0, *rest) for rest in combinations_with_replacement(range(shape[1] + 1), shape[0] - 1)]
        assert tuple(warp(gains)) == max(paths, key=lambda starts: total(gains, starts))


@pytest.mark.parametrize("shape", [(2, 1), (40, 3), (3, 1500)])
def test_any_attention_gives_times_in_order_and_in_range(shape):
    for scale in (0, 1, 1000):
        starts = align_tokens(scale * torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)))
        assert len(starts) == shape[0]
        assert [0, *starts, shape[1]] == sorted([0, *starts, shape[1]])


@pytest.mark.parametrize(
    "precision",
    [
        Precision("cpu", "float32", "float32"),
        Precision("cpu", "bfloat16", "bfloat16"),
        Precision("cpu", "float32", "float16", int8=True),
    ],
    ids=str,
)
@torch.inference_mode()
def test_the_formulas_bound_what_is_traced(spec, precision):
    shallow = replace(spec.decoder, layers=2)
    spec = replace(spec, encoder=shallow, decoder=shallow, vocab_size=8000, alignment_heads=((1, 0), (1, 3)))
    weights, built = DummyWeights(), []
    loading = measure(lambda: built.append(spec.build(weights, precision)))
    (network,) = built
    # The tracer does not see the weights that oneDNN holds.
    packed_bytes = sum(t.numel() * t.element_size() for t in tensors_of(network) if t.is_mkldnn)
    assert 0.97 < (loading.retained_bytes + packed_bytes) / spec.weight_bytes(precision) <= 1
    assert loading.peak_bytes + packed_bytes <= spec.weight_bytes(precision) + spec.loading_bytes(precision)

    cache = torch.zeros(2, 2, 6, 31 * PAGE_TOKENS, 64, dtype=getattr(torch, precision.cache))

    def encode(*lengths):
        windows, samples = [spec.window(n) for n in lengths], [torch.zeros(n) for n in lengths]
        slots = torch.arange(sum(window.rows for window in windows))
        usage = measure(lambda: network.store_cross(network.encode(windows, samples), slots, cache))
        assert usage.peak_bytes <= spec.encoder_bytes(precision, len(slots))
        assert usage.retained_bytes == 0

    def decode(tokens):
        index = torch.arange(tokens)
        own = PageLists([Span(tokens, 448, range(30, 23, -1))], cache.device)
        cross = PageLists([Span(tokens, 1500, range(pages_for(1500))[::-1])], cache.device)
        batch = Batch(index, index, index + 24 * PAGE_TOKENS, own, cross)
        usage = measure(
            lambda: (network.forward(batch, cache), tokens > 1 and network.align(batch, cache, 1500))
        )
        assert usage.peak_bytes <= spec.decoder_bytes(precision, tokens)

    encode(480_000)
    encode(1)
    encode(100, 50_000, 50_000)
    decode(1)
    decode(448)


def tensors_of(thing):
    if isinstance(thing, torch.Tensor):
        return {thing}
    parts = thing if isinstance(thing, list) else getattr(thing, "__dict__", {}).values()
    return {tensor for part in parts for tensor in tensors_of(part)}
