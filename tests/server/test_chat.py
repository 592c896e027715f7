import base64
import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests import recordings
from tests.server.wire import CHAT, begin_chat, error_of
from tests.servers import KEY, asking, audio_part, client_for, wait_until, wait_until_idle
from tests.shared import SAMPLE

CLIP = recordings.encode(recordings.tone(2))
LETTER_A = 64  # In the tiny tokenizer.
ENDLESS = {"messages": asking("hello"), "ignore_eos": True}


@pytest.fixture(scope="module")
def chat(phi4_server):
    client = client_for(phi4_server)

    def create(*parts, **options):
        defaults = {"messages": asking(*parts), "model": "phi4", "max_tokens": 8, "temperature": 0}
        return client.chat.completions.create(**defaults | options, extra_body={"ignore_eos": True})

    return create


def test_a_reply_has_the_sdks_shape_and_counts_audio_tokens(chat):
    reply = ChatCompletion.model_validate(
        chat(audio_part(CLIP), "hello", logprobs=True, top_logprobs=3).to_dict()
    )
    (choice,) = reply.choices
    assert (reply.model, choice.finish_reason, choice.message.role) == ("phi4", "length", "assistant")
    assert reply.usage.prompt_tokens_details.audio_tokens == 25
    assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (8, reply.usage.prompt_tokens + 8)
    assert [len(token.top_logprobs) for token in choice.logprobs.content] == [3] * 8
    assert all(token.logprob == token.top_logprobs[0].logprob for token in choice.logprobs.content)


def test_a_stream_joins_to_the_whole_answer_of_each_choice(chat):
    options = {"n": 3, "temperature": 1, "seed": 7, "max_tokens": 20}
    whole = chat(audio_part(CLIP), **options)
    stream = chat(audio_part(CLIP), **options, stream=True, stream_options={"include_usage": True})
    *chunks, last = (ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_data_url_is_the_same_as_input_audio_across_clips_and_turns(chat):
    url = {
        "type": "audio_url",
        "audio_url": {"url": f"data:audio/wav;base64,{base64.b64encode(CLIP).decode()}"},
    }
    replies = [
        chat(messages=[*asking(part), {"role": "assistant", "content": "the"}, *asking("and", part)])
        for part in (url, audio_part(CLIP))
    ]
    assert replies[0].choices == replies[1].choices
    assert replies[0].usage.prompt_tokens_details.audio_tokens == 50


def test_stop_and_logit_bias_reach_the_engine(chat):
    assert (
        chat("hi", logit_bias={LETTER_A: 100}, max_completion_tokens=5).choices[0].message.content == "aaaaa"
    )
    choice = chat("hi", logit_bias={LETTER_A: 100}, stop="aaa").choices[0]
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


def test_the_default_temperature_is_one(chat):
    default, one, zero = (chat("hi", seed=1, temperature=value).choices for value in (None, 1, 0))
    assert default == one != zero


def test_a_long_reply_that_is_sent_in_pieces_is_whole(chat):
    reply = chat("hi", n=2, max_tokens=40, logprobs=True, top_logprobs=20)
    assert [len(choice.logprobs.content) for choice in reply.choices] == [40, 40]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "Tools are not supported"),
        ({"tool_choice": "required"}, "Tools are not supported"),
        ({"modalities": ["text", "audio"]}, "Spoken output"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {}}, "chat_template_kwargs"),
        ({"use_beam_search": True}, "Beam search"),
        ({"prompt_logprobs": 0}, "of the prompt"),
        ({"messages": asking({"type": "image_url", "image_url": {"url": "data:,"}})}, "Images"),
        ({"messages": asking({"type": "audio", "audio": str(SAMPLE)})}, "input_audio or audio_url"),
        ({"messages": asking(audio_part(b"not audio"))}, "audio"),
        ({"messages": asking(*[audio_part(b"")] * 65)}, "64"),
        ({"messages": asking("a" * 140_000)}, "1310"),
        ({"messages": asking("a" * 10**7)}, "1310"),
        ({"messages": [None]}, "message"),
        ({"messages": []}, "message"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_p": math.inf}, "top_p"),
        ({"n": 17}, "16"),
        ({"n": "many"}, "integer"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"stop": ["a"] * 17}, "16"),
        ({"stop": [1]}, "string"),
        ({"logprobs": True, "top_logprobs": 21}, "20"),
        ({"logit_bias": {"288": 1}}, "288"),
        ({"logit_bias": {"x" * 100_000: 1}}, "integer"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_a_400_that_says_so(phi4_server, fields, words, stream):
    body = {"messages": asking("hi"), "max_tokens": 1, "stream": stream} | fields
    with phi4_server.http() as http:
        error = error_of(http.post(CHAT, content=json.dumps(body)), 400)
    assert words in error["message"]
    assert len(json.dumps(error)) < 1000


def test_unknown_fields_nulls_and_fields_that_ask_for_nothing_are_accepted(phi4_server):
    fields = {
        "novelty": 1,
        "stop": None,
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
    }
    with phi4_server.http() as http:
        assert http.post(CHAT, json={"messages": asking("hi"), "max_tokens": 1} | fields).status_code == 200


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 5000, b'{"messages": "\\ud800"}', b'{"n": ' + b"9" * 9000 + b"}"],
)
def test_a_body_that_is_no_json_object_is_a_400(phi4_server, body):
    with phi4_server.http() as http:
        assert "JSON" in error_of(http.post(CHAT, content=body), 400)["message"]


def test_other_models_are_not_found(chat):
    for name in ("gpt-4o", "whisper-1"):
        with pytest.raises(openai.NotFoundError, match="phi4"):
            chat("hi", model=name)


def test_whisper_does_not_chat(whisper_server):
    with whisper_server.http(KEY) as http:
        assert (
            "only transcribes" in error_of(http.post(CHAT, json={"messages": asking("hi")}), 400)["message"]
        )


def test_damage_in_a_clip_is_reported(chat):
    assert chat(audio_part(SAMPLE.read_bytes()[:60_000])).skipped[0]["start"] > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_everything_whether_running_or_waiting(phi4_server, stream):
    connections = [begin_chat(phi4_server, **ENDLESS, n=12, stream=stream) for _ in range(2)]
    wait_until(lambda: phi4_server.metrics()["num_requests_waiting"])
    for connection in connections:
        connection.close()
    wait_until_idle(phi4_server)
    assert " 499 " in phi4_server.log()


def test_a_hundred_chats_at_once_each_get_their_own_answer(phi4_server):
    part = audio_part(recordings.silence(10))

    def ask(index):
        body = {"messages": asking(part), "max_tokens": 2, "logit_bias": {LETTER_A + index % 26: 100}}
        return http.post(CHAT, json=body).raise_for_status().json()["choices"][0]["message"]["content"]

    with phi4_server.http() as http, ThreadPoolExecutor(100) as pool:
        assert list(pool.map(ask, range(100))) == [chr(ord("a") + index % 26) * 2 for index in range(100)]
    wait_until_idle(phi4_server)
