import asyncio

import pytest

from auricle.api.service import Service
from auricle.api.transcribe import open_transcription
from auricle.api.transcript import TranscribeOptions
from auricle.engine.job import Opened, Token, Update
from auricle.options import EngineOptions, Limits


class Running:
    """A real service on a loop of its own, which records the jobs that it is given."""

    def __init__(self, runner, model):
        self.run = runner.run
        self.service = runner.run(Service.start(str(model), EngineOptions(), Limits(), serving=False))
        self.jobs = []
        complete = self.service.engine.complete

        async def record(job):
            self.jobs.append(job)
            return await complete(job)

        self.service.engine.complete = record

    async def atranscribe(self, source, **options):
        async with open_transcription(self.service, source, TranscribeOptions(**options)) as transcription:
            return await transcription.result()

    def transcribe(self, source, **options):
        self.jobs.clear()
        return self.run(self.atranscribe(source, **options))


def _running(model):
    with asyncio.Runner() as runner:
        running = Running(runner, model)
        yield running
        runner.run(running.service.close())


@pytest.fixture(scope="package")
def whisper():
    yield from _running("openai/whisper-tiny")


@pytest.fixture(scope="package")
def phi4(phi4_folder):
    yield from _running(phi4_folder)


@pytest.fixture
def script(whisper, monkeypatch):
    """`answer(job)` gives the text, and what it hears: (language, probability, no-speech probability)."""
    prompts = whisper.service.prompts

    def install(answer, heard=lambda job: ("en", 1.0, 0.0), logprob=-0.2):
        async def complete(job):
            whisper.jobs.append(job)
            ids = [*prompts.tokenizer.encode(answer(job)), prompts.end][: job.max_tokens]
            language, *probabilities = heard(job)
            finish = "stop" if prompts.end in ids else "length"
            opened = Opened(prompts.languages[language], *probabilities)
            return Update([Token(each, logprob) for each in ids], finish, opened)

        monkeypatch.setattr(whisper.service.engine, "complete", complete)

    return install
