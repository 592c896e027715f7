"""Words, segments and formats, with no model."""

import json
import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.audio import Transcription, TranscriptionVerbose

from auricle.api.formats import render
from auricle.api.segments import sentences
from auricle.api.transcript import Segment, TokenLogprob, Transcript, Word
from auricle.api.words import Spelling, spell, time_words
from auricle.audio.decoders import Skipped

quick = settings(max_examples=60, derandomize=True, deadline=None)


def spelt(*tokens):
    return [word.text for word in spell([token.encode() for token in tokens])]


def segment(text, start=0.0, end=5.0, *, timed=False):
    parts = text.split()
    edges = np.linspace(start, end, len(parts) + 1).tolist()
    words = [Word(part, *span) for part, span in zip(parts, pairwise(edges), strict=True)] if timed else ()
    logprobs = [TokenLogprob("\ufffd", b"\xe4", -0.5)]
    return Segment(0, start, end, text, "de", [1], logprobs, 0.0, -0.5, 1.0, 0.01, words)


def subtitles(format, *segments):
    """(start, end, lines) for each cue."""
    blocks = render(Transcript(segments, "de", 60.0), format).strip().split("\n\n")
    cues = []
    for block in blocks[format == "vtt" :]:
        timing, *lines = block.split("\n")[format == "srt" :]
        clocks = re.fullmatch(
            r"(\d\d):(\d\d):(\d\d[,.]\d{3}) --> (\d\d):(\d\d):(\d\d[,.]\d{3})", timing
        ).groups()
        numbers = np.array([float(each.replace(",", ".")) for each in clocks]).reshape(2, 3)
        cues.append((*numbers @ [3600, 60, 1], lines))
    return cues


def test_words_keep_their_punctuation_and_numbers():
    assert spelt(" It", "'s", " $", "1", ",", "250", ".", "50", ",", ' "', "no", '?"') == [
        " It's",
        " $1,250.50,",
        ' "no?"',
    ]
    assert spelt(" ¿", "Qué", "?", " bien", " ?", " Oui") == [" ¿Qué?", " bien ?", " Oui"]
    assert spelt("今天", "是", "20", "24", "年", "。", "「", "好", "」") == [
        "今天",
        "是",
        "2024",
        "年。",
        "「好」",
    ]
    assert spelt(" 안녕", "하세요", " 여러분") == [" 안녕하세요", " 여러분"]


def test_a_character_split_across_tokens_stays_whole():
    words = spell([bytes([byte]) for byte in "𠮷野".encode()] + [b"\xe5"])
    assert words == [Spelling("𠮷", 0, 4), Spelling("野", 4, 8)]


@quick
@given(st.text("ab1 .,(¿字𠮷。ก้é", min_size=1), st.sets(st.integers(1, 60)))
def test_words_share_out_the_text_and_the_tokens(text, cuts):
    data = text.encode()
    edges = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]
    words = spell([data[start:stop] for start, stop in pairwise(edges)])
    assert "".join(word.text for word in words) == text
    assert [word.first_token for word in words] + [len(edges) - 1] == [0] + [
        word.stop_token for word in words
    ]


@quick
@given(st.lists(st.floats(0, 15), min_size=2, max_size=40), st.sets(st.integers(0, 50)), st.floats(0.1, 10))
def test_word_times_are_ordered_and_inside_the_piece(times, edges, duration_s):
    words = [Spelling("a", index, index + 1) for index in range(len(times) - 1)]
    speech_s = np.array(sorted(edges)[: len(edges) // 2 * 2], float).reshape(-1, 2) / 50 * duration_s
    timed = time_words(words, sorted(times), speech_s, duration_s)
    assert all(start < end for start, end in timed)
    assert np.diff([0, *np.ravel(timed), duration_s]).min() >= -1e-9


def test_a_pause_belongs_to_neither_word():
    words = spell([b" one", b" two"])
    speech_s = np.array([[1.0, 1.5], [4.0, 4.5]])
    for boundary_s in (1.5, 2.5, 4.0):
        assert time_words(words, [0, boundary_s, 6], speech_s, 6) == [(1.0, 1.5), (4.0, 4.5)]


def test_segments_are_sentences():
    words = segment("Ask Mr. J. Hale. He knows, e.g. the way! 好。 Yes", timed=True).words
    assert list(sentences(words)) == [(0, 4), (4, 9), (9, 10), (10, 11)]


@pytest.mark.parametrize("format", ["srt", "vtt"])
@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize(
    "text", [" Some words, and then some more." * 12, "这是一个很长的句子，" * 20, "x" * 200]
)
def test_subtitles_are_short_and_lose_nothing(format, timed, text):
    cues = subtitles(format, segment(text, 3590, 3630, timed=timed), segment(" Yes.", 3630, 3630.2))
    lines = [line for *_, each in cues for line in each]
    assert "".join(lines).replace(" ", "") == text.replace(" ", "") + "Yes."
    assert max(map(len, lines)) <= (42 if text.isascii() else 21)
    assert all(len(each) <= 2 and 0 < end - start <= 7 for start, end, each in cues)
    assert all(before[1] <= after[0] for before, after in pairwise(cues))
    assert cues[0][0] == 3590


def test_a_brief_cue_stays_until_the_next():
    cues = subtitles("srt", segment(" A.", 0, 0.2), segment(" B.", 0.5, 0.7), segment(" C.", 5, 7))
    assert [cue[:2] for cue in cues] == [(0, 0.5), (0.5, 1.5), (5, 7)]


def test_subtitle_text_stays_text():
    hostile = segment(" <b>a</b> & {\\an8}\n\n1 --> 2\x00")
    assert subtitles("vtt", hostile)[0][2] == ["&lt;b&gt;a&lt;/b&gt; &amp; {\\an8} 1 --&gt; 2"]
    assert subtitles("srt", hostile)[0][2] == ["‹b›a‹/b› & (\\an8) 1 --› 2"]


def test_json_has_the_sdks_shape():
    transcript = Transcript([segment(" Grüß dich.", timed=True)], "de", 5.0, [Skipped(1.0, None, "cut off")])
    brief = Transcription.model_validate_json(render(transcript, "json", logprobs=True))
    assert (brief.text, brief.logprobs[0].bytes, brief.usage.seconds) == ("Grüß dich.", [0xE4], 5)
    assert brief.skipped == [{"start": 1.0, "end": None, "reason": "cut off"}]
    verbose = render(transcript, "verbose_json", granularities=["word", "segment"])
    verbose = TranscriptionVerbose.model_validate_json(verbose)
    assert (verbose.language, verbose.segments[0].end, verbose.words[1].word) == ("german", 5, "dich.")
    assert "words" not in json.loads(render(transcript, "verbose_json"))


def test_no_speech_is_empty_in_every_format():
    nothing = Transcript([], None, 45.0)
    assert [render(nothing, format) for format in ("text", "srt", "vtt")] == ["\n", "", "WEBVTT\n\n"]
    assert Transcription.model_validate_json(render(nothing, "json")).text == ""
    assert TranscriptionVerbose.model_validate_json(render(nothing, "verbose_json")).segments == []
