"""The turn buffer by itself, with the real voice detector."""

import asyncio
import itertools

import numpy as np
import pytest

from auricle.api.turns import TurnBuffer
from auricle.audio import SAMPLE_RATE
from auricle.audio.spool import BLOCK_BYTES, SAMPLE_BYTES, Spool
from auricle.audio.turns import TurnRules
from auricle.budget import Budget
from auricle.sizes import GiB
from tests import recordings
from tests.realtime.live import pause, speech
from tests.shared import SHARED, needs_shared

RULES = TurnRules(threshold=0.5, padding_s=0.3, silence_s=0.5)
SPEECH, SECOND = speech(SAMPLE_RATE), pause(1, SAMPLE_RATE)


class Heard:
    def __init__(self, spool):
        self.spool, self.edges, self.turns, self.most_bytes = spool, [], [], 0

    async def speech_started(self, sample):
        self.edges.append(sample)

    speech_stopped = speech_started

    async def committed(self, turn):
        self.turns.append((turn.first_sample, turn.clip.read(self.spool.fileno(), 0, turn.clip.num_samples)))
        turn.release()


def hear(samples, rules=RULES, sizes=(2**14,), max_s=600, rules_from=0, commit=False):
    async def run():
        disk = Budget("spool", GiB)
        heard = Heard(Spool(disk))
        buffer = TurnBuffer(heard.spool, max_s, heard)
        await buffer.append(samples[:rules_from])
        await buffer.follow(rules)
        start, size = rules_from, itertools.cycle(sizes)
        while start < len(samples):
            await buffer.append(samples[start : (start := start + next(size))])
            heard.most_bytes = max(heard.most_bytes, disk.used_bytes)
        if commit:
            await buffer.commit()
        buffer.close()
        heard.spool.close()
        assert disk.used_bytes == 0
        return heard

    heard = asyncio.run(run())
    for first, turn in heard.turns:
        np.testing.assert_array_equal(turn, samples[first : first + len(turn)])
    return heard


def test_a_turn_is_its_speech_with_the_padding_and_the_silence():
    spoken_s = np.flatnonzero(np.abs(SPEECH) > 0.02)[[0, -1]] / SAMPLE_RATE + 2
    heard = hear(np.concatenate([SECOND, SECOND, SPEECH, SECOND, SECOND]), TurnRules(0.5, 0.7, 1.2))
    np.testing.assert_allclose(
        np.divide(heard.edges, SAMPLE_RATE), spoken_s + np.array([-0.7, 1.2]), atol=0.15
    )
    assert [(first, first + len(turn)) for first, turn in heard.turns] == [tuple(heard.edges)]


@pytest.mark.parametrize("max_s", [600, 3])
def test_turns_do_not_depend_on_how_the_samples_are_split(max_s):
    samples = np.concatenate([SPEECH, SECOND, SPEECH, *[SECOND] * 4, SPEECH, SECOND])
    whole = hear(samples, sizes=[len(samples)], max_s=max_s).edges
    assert len(whole) >= 6
    sizes = np.random.default_rng(0).integers(1, 3000, 50)
    assert hear(samples, sizes=sizes, max_s=max_s).edges == whole


@pytest.mark.parametrize("rules", [None, TurnRules(0.5, 0.3, 5)])
def test_a_turn_past_the_bound_is_cut_at_a_pause_and_loses_nothing(rules):
    once = np.concatenate([SPEECH, SECOND[:8000]])
    samples = np.tile(once, 5)
    heard = hear(samples, rules, max_s=13, commit=True)
    np.testing.assert_array_equal(np.concatenate([turn for _, turn in heard.turns]), samples)
    assert len(heard.turns) > 1
    for first, turn in heard.turns[1:]:
        assert len(turn) <= 13 * SAMPLE_RATE
        assert np.abs(samples[first - 400 : first + 400]).max() < 0.01


def test_silence_does_not_pile_up_nor_cost_the_next_turn_its_padding():
    heard = hear(np.concatenate([*[SECOND] * 61, SPEECH, SECOND]), TurnRules(0.5, 2, 0.5), max_s=10)
    assert heard.most_bytes <= 10 * SAMPLE_RATE * SAMPLE_BYTES + BLOCK_BYTES
    assert len(heard.turns) == 1
    assert heard.edges[0] / SAMPLE_RATE == pytest.approx(59, abs=0.2)


def test_detection_that_is_turned_on_late_hears_what_was_buffered():
    samples = np.concatenate([SPEECH, SECOND, SPEECH, SECOND])
    assert hear(samples, rules_from=len(SPEECH) + 20_000).edges == hear(samples).edges


@needs_shared
def test_room_noise_makes_no_turn():
    assert not hear(recordings.read(SHARED / "audio-forms" / "empty-room-noise.ogg")).edges
