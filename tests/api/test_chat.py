"""Chat through the library, on a tiny random Phi-4."""

import asyncio
import base64
import gc
import gzip
import io
import math
import time

import numpy as np
import pytest

import auricle
from auricle.api.answer import Answer
from auricle.api.reply import ChatOptions
from auricle.engine.job import Token, Update
from auricle.models.checkpoint import Checkpoint
from auricle.models.vocabulary import Vocabulary
from tests import recordings
from tests.tiny_phi4 import TOKEN_IDS, noise_clip

WAV = recordings.encode(noise_clip(2))
WAV_BASE64 = base64.b64encode(WAV).decode()


@pytest.fixture(scope="module")
def model(phi4_folder):
    with auricle.load(phi4_folder, dtype="float32", max_memory="3GiB", max_model_len=2048) as model:
        yield model


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def audio(source):
    return {"type": "audio", "audio": source}


def wait_until_all_is_free(model):
    service = model._service
    while service.engine.stats.used_pages or service.memory.used_bytes or service.disk.used_bytes:
        time.sleep(0.01)


def test_every_way_to_hand_over_audio_gives_the_same_answer(model, tmp_path):
    (tmp_path / "a.wav").write_bytes(WAV)
    (tmp_path / "a.gz").write_bytes(gzip.compress(WAV))
    with (tmp_path / "a.wav").open("rb") as file, gzip.open(tmp_path / "a.gz") as zipped:
        sources = [tmp_path / "a.wav", str(tmp_path / "a.wav"), WAV, io.BytesIO(WAV), file, zipped]
        parts = [
            *map(audio, [*sources, recordings.read(io.BytesIO(WAV)).astype(np.float64)]),
            {"type": "input_audio", "input_audio": {"data": WAV_BASE64, "format": "mp3"}},
            {"type": "input_audio", "input_audio": {"data": base64.encodebytes(WAV).decode()}},
            {"type": "audio_url", "audio_url": {"url": f"data:audio/webm;codecs=opus;base64,{WAV_BASE64}"}},
        ]
        first, *others = [model.chat(user(part, "hello"), max_tokens=8, logprobs=True) for part in parts]
    assert others == [first] * len(others)
    assert (first.usage.audio_tokens, first.usage.prompt_tokens, first.usage.completion_tokens) == (25, 29, 8)


def test_streamed_async_and_whole_answers_agree(model):
    request = {"messages": user(audio(WAV)), "max_tokens": 30, "temperature": 1, "seed": 3, "n": 3}
    whole = model.chat(**request)
    assert len({choice.text for choice in whole.choices}) == 3
    stream = model.chat_stream(**request)
    parts = list(stream)
    assert ["".join(p.text for p in parts if p.index == i) for i in range(3)] == [
        c.text for c in whole.choices
    ]

    async def concurrently():
        return await asyncio.gather(model.achat(**request), model.achat_stream(**request))

    assert [stream.result(), *asyncio.run(concurrently())] == [whole] * 3


def test_an_answer_ends_at_a_stop_token_or_at_the_end_of_the_context(model):
    bias = {TOKEN_IDS["end"]: 100}
    ended = model.chat(user("hello"), logit_bias=bias)
    assert (ended.text, ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("", "stop", 1)
    endless = model.chat(user(audio(noise_clip(160))), logit_bias=bias, ignore_eos=True)
    assert endless.choices[0].finish_reason == "length"
    assert endless.usage.prompt_tokens + endless.usage.completion_tokens == 2048


def test_a_stream_may_be_larger_than_the_memory_for_requests(model, monkeypatch):
    monkeypatch.setattr(model._service.memory, "total_bytes", 4 * 2**20)
    stream = model.chat_stream(user("hello"), max_tokens=400, ignore_eos=True, logprobs=True, top_logprobs=20)
    assert len(stream.result().choices[0].logprobs) == 400


def test_a_stream_that_is_dropped_frees_everything(model):
    stream = model.chat_stream(user(audio(WAV)), ignore_eos=True, n=4)
    next(stream)
    assert model._service.disk.used_bytes > 0
    del stream
    gc.collect()
    wait_until_all_is_free(model)


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "at least one"),
        ([{"role": "tool", "content": ""}], {}, "Tools"),
        ([{"role": ["user"], "content": ""}], {}, "role"),
        ([{"role": "user"}], {}, "content"),
        (user({"type": "image_url", "image_url": {}}), {}, "Images"),
        (user({"type": "audio_url", "audio_url": {"url": "file:///a.wav"}}), {}, "data URL"),
        (user({"type": "input_audio", "input_audio": {"data": "é"}}), {}, "base64"),
        (user(audio(b"")), {}, "empty"),
        (user(audio("missing.wav")), {}, "No such file"),
        (user(audio(np.array([math.nan]))), {}, "NaN"),
        (user(audio(np.zeros(9, np.int16))), {}, "float"),
        (user(*[audio(WAV)] * 65), {}, "65 clips"),
        (user(audio(np.zeros(200 * 16_000))), {}, "2500 tokens.*2048"),
        (user("x" * 5000), {}, "5003 tokens.*2047"),
        (user("hi"), {"temperature": math.nan}, "temperature"),
        (user("hi"), {"n": 17}, "n must"),
        (user("hi"), {"max_tokens": 0}, "max_tokens"),
        (user("hi"), {"top_logprobs": 2}, "needs logprobs"),
        (user("hi"), {"stop": ["a"] * 17}, "stop"),
        (user("hi"), {"logit_bias": {288: 1}}, "logit_bias"),
    ],
)
def test_a_bad_request_is_refused_by_its_cause(model, messages, options, message):
    with pytest.raises(auricle.InvalidRequest, match=message):
        model.chat(messages, **options)
    wait_until_all_is_free(model)


@pytest.mark.parametrize(
    ("text", "stop", "expected", "finish"),
    [
        ("a𠮷野家 end", (), "a𠮷野家 end", "length"),
        ("one<s><stop>two", "<stop>", "one<s>", "stop"),
        ("aaab", ["aab", "b"], "a", "stop"),
        ("almost <sto", ["<stop>", ""], "almost <sto", "length"),
        ("a<|end|><|tool|>b", (), "a<|end|><|tool|>b", "length"),
    ],
)
def test_token_by_token_no_part_splits_a_character_or_shows_a_stop(phi4_folder, text, stop, expected, finish):
    vocabulary = Vocabulary(Checkpoint.open(str(phi4_folder)))
    answer = Answer(0, vocabulary, ChatOptions(stop=stop))
    token_ids = vocabulary.encode(text)
    assert not set(token_ids) & set(TOKEN_IDS.values())
    parts = []
    for update in [*(Update([Token(token_id, 0.0)]) for token_id in token_ids), Update(finish="length")]:
        if not parts or not parts[-1].finish_reason:
            parts.append(answer.advance(update))
    assert ("".join(part.text for part in parts), parts[-1].finish_reason) == (expected, finish)
