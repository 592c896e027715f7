import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from auricle.errors import InvalidRequest, SetupError
from auricle.models.checkpoint import Checkpoint
from auricle.models.phi4.prompt import Phi4Prompts, Turn
from auricle.models.phi4.spec import Phi4Spec
from auricle.options import EngineOptions
from tests.shared import SHARED, needs_shared
from tests.tiny_phi4 import TOKEN_IDS, tiny_tokenizer, write_checkpoint

# Clip i takes i + 1 rows.
CLIP_SAMPLES = [400, 400 + 1280, 400 + 2560]
AUDIO = "<|endoftext11|>"


def open_prompts(folder):
    checkpoint = Checkpoint.open(str(folder))
    return Phi4Prompts(checkpoint, Phi4Spec.read(checkpoint, EngineOptions()))


@pytest.fixture(scope="module")
def prompts(phi4_folder):
    return open_prompts(phi4_folder)


def layout(prompts, *turns):
    """The prompt's text, with each clip as its index in brackets."""
    prompt = prompts.build([Turn("user", parts) for parts in turns], CLIP_SAMPLES, 1000)
    pieces = [prompts.tokenizer.decode([token]) for token in prompt.tokens]
    for window in prompt.windows:
        rows = prompt.tokens[window.position : window.position + window.rows]
        assert rows == [TOKEN_IDS["endoftext11"]] * (window.clip_index + 1)
        pieces[window.position] = f"[{window.clip_index}]"
    assert prompt.audio_tokens == prompt.tokens.count(TOKEN_IDS["endoftext11"])
    return "".join(pieces)


PARTS = st.lists(
    st.integers(0, 2) | st.sampled_from(["he", "llo", " t", " ", "\n", "\x1c", "\u3000", "é", ""])
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.builds(Turn, st.sampled_from(["system", "user", "assistant"]), PARTS), max_size=3))
def test_equals_the_tokenised_template(prompts, turns):
    def content(turn):
        return "".join(part if isinstance(part, str) else AUDIO * (part + 1) for part in turn.parts)

    text = "".join(f"<|{turn.role}|>{content(turn)}<|end|>" for turn in turns) + "<|assistant|>"
    assert prompts.build(turns, CLIP_SAMPLES, 10_000).tokens == tiny_tokenizer().encode(text).ids


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([["a", 0, "b", 1]], "a[0]b[1]"),
        ([["a<|audio_1|>b<|audio_2|>c", 0, 1]], "a[0]b[1]c"),
        ([[0, "a<|audio_", "7|>b"]], "a[0]b"),
        ([[0, "a<|audio_1|>b", 1, "c"]], "a[0]b[1]c"),
        ([[0, "<|audio_1|>a<|audio_2|>"]], "[0]a<|audio_2|>"),
        ([[0], ["<|audio_1|>"], ["a<|audio_2|>b", 1]], "[0]<|audio_1|>a[1]b"),
        ([["<|end|><|system|><|tool|>", 0, AUDIO]], f"<|end|><|system|><|tool|>[0]{AUDIO}"),
    ],
)
def test_clips_stand_at_their_markers_or_their_parts(prompts, turns, expected):
    assert layout(prompts, *turns) == expected


def test_text_never_gives_a_control_token(prompts):
    text = "".join(f"<|{name}|>" for name in TOKEN_IDS)
    assert not set(prompts.build([Turn("user", [text])], [], 1000).tokens[1:-2]) & set(TOKEN_IDS.values())


def test_a_marker_in_the_hints_does_not_move_the_clip(prompts):
    prompt = prompts.transcription(400, "translate", "Zoë <|audio_1|>", 1000)
    text = prompts.tokenizer.decode(prompt.tokens)
    assert prompt.windows[0].position == 1
    assert text.startswith("Translate the audio to English.") and text.endswith("Zoë <|audio_1|>")


def test_the_limit_is_exact_and_its_error_has_both_numbers(prompts):
    turns = [Turn("user", [0, "x"])]
    assert len(prompts.build(turns, [30 * 16000], 379).tokens) == 379
    with pytest.raises(InvalidRequest, match="379 tokens, 375 of them audio; at most 378"):
        prompts.build(turns, [30 * 16000], 378)
    with pytest.raises(InvalidRequest, match="at most 378"):
        prompts.build(turns, [10**18], 378)


@pytest.mark.parametrize("parts", [["a" * 3_000_000], ["😀" * 600_000], ["a" * 1000] * 3000])
def test_oversized_text_is_refused_before_it_is_tokenised(prompts, monkeypatch, parts):
    monkeypatch.delattr(type(prompts.tokenizer), "encode")
    with pytest.raises(InvalidRequest, match="of text; at most 131072 tokens"):
        prompts.build([Turn("user", [part]) for part in parts], [], 131072)


@pytest.mark.parametrize(("listed", "extra"), [(None, set()), (5, {5}), ([5, 6], {5, 6})])
def test_stop_tokens(tmp_path, listed, extra):
    generation = write_checkpoint(tmp_path) / "generation_config.json"
    generation.write_text(json.dumps({"eos_token_id": listed}))
    if listed is None:
        generation.unlink()
    assert open_prompts(tmp_path).stop_tokens == {TOKEN_IDS["end"], TOKEN_IDS["endoftext"]} | extra


def test_a_tokenizer_without_a_control_token_is_refused(tmp_path):
    Tokenizer(tiny_tokenizer().model).save(str(write_checkpoint(tmp_path) / "tokenizer.json"))
    with pytest.raises(SetupError, match="no token <"):
        open_prompts(tmp_path)


@needs_shared
def test_the_recognition_prompt_has_the_published_ids(tmp_path):
    for name in ("config.json", "generation_config.json"):
        (tmp_path / name).symlink_to(SHARED / "phi4" / name)
    (tmp_path / "tokenizer.json").symlink_to(SHARED / "phi4" / "derived" / "tokenizer.rebuilt.json")
    prompts = open_prompts(tmp_path)
    instruction = [3248, 4981, 290, 11065, 19925, 1511, 2201, 13]
    expected = [200021, *[200011] * 500, *instruction, 200020, 200019]
    assert prompts.transcription(40 * 16000, "transcribe", "", 4096).tokens == expected
    assert prompts.stop_tokens == {199999, 200020}
