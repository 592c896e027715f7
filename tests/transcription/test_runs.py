"""Which text a piece is given. The engine's answers are scripted, for a decoder as deep as small's."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from auricle.api import recognisers
from auricle.api.excerpt import Excerpt
from auricle.api.runs import Runs
from auricle.api.transcript import TranscribeOptions

PIECE_SAMPLES = 80_000
LETTERS = "ABCDEFG"
LOOP = " so we" * 200


def letter(job):
    """A piece is known by its length."""
    return LETTERS[job.clips[0].num_samples - PIECE_SAMPLES]


def says_its_letter(job):
    return f" {letter(job)}"


@pytest.fixture
def prefaces(whisper, monkeypatch):
    """Transcribes the pieces, and gives for each the text before each of its jobs."""
    service = whisper.service
    deeper = replace(service.spec.decoder, layers=recognisers.FOLLOWING_LAYERS)
    monkeypatch.setattr(service, "spec", replace(service.spec, decoder=deeper))
    monkeypatch.setattr(recognisers, "RUN_PIECES", 4)

    async def transcribe(options):
        recogniser = recognisers.recogniser_for(service, options)
        runs, work = Runs(recogniser), []
        with ExitStack() as held:
            for index in range(len(LETTERS)):
                clip = held.enter_context(service.spool.clip())
                service.spool.append(clip, np.zeros(PIECE_SAMPLES + index, np.float32))
                excerpt = Excerpt(recogniser.cut_rules, service.spool.fileno(), clip, 0, np.zeros(156))
                work.append(runs.transcribe(excerpt))
            await asyncio.wait_for(asyncio.gather(*work), 10)

    def run(**options):
        whisper.jobs.clear()
        whisper.run(transcribe(TranscribeOptions(**options)))
        found = {each: [] for each in LETTERS}
        for job in whisper.jobs:
            found[letter(job)].append(service.prompts.tokenizer.decode(job.opening.preface[1:]).strip())
        return list(found.values())

    return run


@pytest.mark.parametrize("language", ["en", None])
def test_a_piece_follows_on_from_its_run_and_the_first_piece(script, prefaces, language):
    script(says_its_letter)
    assert prefaces(language=language) == [[""], ["A"], ["A B"], ["A B C"], ["A"], ["A E"], ["A E F"]]


def test_runs_do_not_wait_for_each_other(whisper, script, prefaces, monkeypatch):
    script(says_its_letter)
    complete, last_began = whisper.service.engine.complete, asyncio.Event()

    async def second_is_slow(job):
        if letter(job) == LETTERS[-1]:
            last_began.set()
        if letter(job) == LETTERS[1]:
            await last_began.wait()
        return await complete(job)

    monkeypatch.setattr(whisper.service.engine, "complete", second_is_slow)
    assert prefaces()[3] == ["A B C"]
    assert "".join(map(letter, whisper.jobs)) == "AEFGBCD"


def test_a_loop_is_retried_without_the_text(script, prefaces):
    script(lambda job: LOOP if letter(job) == "B" and job.opening.preface else says_its_letter(job))
    assert prefaces()[:3] == [[""], ["A", ""], ["A B"]]


def test_doubtful_text_is_not_passed_on(script, prefaces):
    script(says_its_letter, logprob=-1.5)
    assert {text for texts in prefaces() for text in texts} == {""}


def test_text_in_another_language_is_withdrawn(script, prefaces):
    script(says_its_letter, lambda job: ("en" if letter(job) < "C" else "de", 1.0, 0.0))
    assert prefaces()[:4] == [[""], ["A"], ["A B", ""], ["C"]]


def test_a_doubtful_language_waits_for_the_run_before(whisper, script, prefaces):
    script(
        says_its_letter,
        lambda job: {"A": ("nl", 0.5, 0.0), "E": ("nl", 0.6, 0.0)}.get(letter(job), ("de", 1.0, 0.0)),
    )
    prefaces()
    *_, last = (job for job in whisper.jobs if letter(job) == "E")
    assert last.opening.choices == (whisper.service.prompts.languages["de"],)


def test_a_prompt_takes_the_place_of_the_text(script, prefaces):
    script(says_its_letter)
    assert prefaces(prompt="Hello.") == [["Hello."]] * len(LETTERS)
