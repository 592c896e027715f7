import json
import tracemalloc

import pytest
from pydantic_core import from_json

from auricle.server.json_body import ASCII_COPIES, WIDE_COPIES, ParsingCost

N = 100_000
BODIES = {
    "base64": json.dumps("A" * 10 * N),
    "escapes": json.dumps("A\n" * 5 * N),
    "an emoji": json.dumps("A" * 10 * N + "é€😀", ensure_ascii=False),
    "an escaped emoji": json.dumps("A" * 10 * N + "€😀"),
    "empty objects": "[" + "{}," * N + "0]",
    "nested objects": "[" + ('{"€a":' * 100 + "0" + "}" * 100 + ",") * (N // 100) + "0]",
    "nested lists": "[" + ("[" * 100 + "]" * 100 + ",") * (N // 100) + "0]",
    "many keys": json.dumps({str(index): "ab" for index in range(N)}, separators=(",", ":")),
}


def cost_of(body, chunk_bytes):
    cost = ParsingCost()
    for start in range(0, len(body), chunk_bytes):
        cost.add(body[start : start + chunk_bytes])
    return cost.num_bytes


@pytest.mark.parametrize("name", BODIES)
def test_the_reservation_covers_what_parsing_takes(name):
    body = BODIES[name].encode()
    tracemalloc.start()
    from_json(body, cache_strings=False)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # The parser's own copy of a string with escapes is not Python's, so it is not traced.
    untraced_bytes = len(body) * (1 + (b"\\" in body))
    assert peak_bytes + untraced_bytes <= cost_of(body, 2**16)


@pytest.mark.parametrize("chunk_bytes", [1, 2, 3, 7, 100])
def test_a_wide_string_is_charged_in_full_wherever_the_chunks_part(chunk_bytes):
    text = json.dumps('a"' * 500 + "😀" + '\\"a' * 500).encode()
    assert cost_of(text, chunk_bytes) >= WIDE_COPIES * (len(text) - 2)


def test_a_wide_question_does_not_make_the_audio_dear():
    body = json.dumps(["qué", "A" * 10**7, "😀"]).encode()
    assert cost_of(body, 2**16) < (ASCII_COPIES + 0.1) * len(body)
