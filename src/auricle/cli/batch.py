"""Transcribes many recordings at once. A bad one is reported, and the rest go on."""

import asyncio
import json
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from auricle import __version__
from auricle.api.formats import Format, as_json
from auricle.api.service import Service
from auricle.api.subtitles import SubtitleWriter
from auricle.api.transcribe import Transcription, open_transcription, run_each
from auricle.api.transcript import TranscribeOptions
from auricle.audio.decoders import Skipped
from auricle.cli.inputs import Recording
from auricle.cli.outputs import OrderedStdout, OutputFolder, Write
from auricle.cli.progress import Meter, progress_bar
from auricle.errors import AuricleError, InvalidRequest
from auricle.models.checkpoint import Checkpoint

EXTENSIONS: dict[Format, str] = {
    "text": "txt",
    "json": "json",
    "verbose_json": "json",
    "srt": "srt",
    "vtt": "vtt",
}
REDRAW_S = 0.25


class Batch:
    def __init__(
        self,
        service: Service,
        recordings: list[Recording],
        options: TranscribeOptions,
        format: Format,
        output_dir: Path | None,
    ) -> None:
        self._service, self._recordings, self._options, self._format = service, recordings, options, format
        self._stdout = OrderedStdout()
        self._folder = None
        if output_dir:
            self._folder = OutputFolder(output_dir, EXTENSIONS[format], self._settings(), recordings)
        self._meter = Meter([(each.stamp() or (1,))[0] for each in recordings])
        self._outcomes: Counter[str] = Counter()

    async def run(self) -> bool:
        """Whether every recording has its transcript."""
        with progress_bar(self._meter) as redraw:
            drawing = asyncio.create_task(_keep_drawing(redraw))
            try:
                await run_each(self._service, range(len(self._recordings)), self._attempt)
            finally:
                drawing.cancel()
        if len(self._recordings) > 1 or self._folder:
            counts = ", ".join(
                f"{count} {outcome}" for outcome, count in sorted(self._outcomes.items())[::-1]
            )
            print(f"Of {len(self._recordings)} in all: {counts}.", file=sys.stderr)
        return not self._outcomes["failed"]

    def _settings(self) -> str:
        """All but the input that shapes an output. Weights are known by their files' state."""
        service = self._service
        files = sorted(Checkpoint.open(service.name).folder.glob("*.safetensors"))
        weights = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        model = (service.spec, weights, service.options.load_format, service.options.speech_adapter)
        return repr((__version__, model, str(service.plan.precision), self._options, self._format))

    async def _attempt(self, index: int) -> None:
        recording = self._recordings[index]
        try:
            outcome = await self._deliver(index)
        except BrokenPipeError:
            raise
        except (AuricleError, OSError) as error:
            if isinstance(error, InvalidRequest) and error.param not in (None, "file"):
                raise  # The options are at fault, for every file alike.
            reason = (
                f"Cannot write its transcript: {error.strerror or error}."
                if isinstance(error, OSError)
                else error
            )
            print(f"error: {recording.label}: {reason}", file=sys.stderr)
            outcome = "failed"
        self._outcomes[outcome] += 1
        self._meter.finish(index)
        self._stdout.finish(index)

    async def _deliver(self, index: int) -> str:
        recording = self._recordings[index]
        output = self._folder.claim(recording) if self._folder else None
        if output and output.is_current:
            return "already done"
        async with open_transcription(self._service, recording.source, self._options) as transcription:
            self._meter.watch(index, transcription)
            if output:
                with output.writing() as write:
                    await self._write(transcription, write, None)
            else:
                label = recording.label if len(self._recordings) > 1 else None
                await self._write(transcription, partial(self._stdout.write, index), label)
        for gap in transcription.skipped:
            print(f"warning: {recording.label}: {_describe(gap)}", file=sys.stderr)
        return "transcribed with parts skipped" if transcription.skipped else "transcribed"

    async def _write(self, transcription: Transcription, write: Write, label: str | None) -> None:
        """`label` tells apart recordings that share one stream."""
        if self._format in ("json", "verbose_json"):
            granularities = ("segment", "word") if self._options.timestamps == "word" else ()
            body = as_json(await transcription.result(), self._format, granularities)
            write(json.dumps({"file": label, **body} if label else body, ensure_ascii=False) + "\n")
            return
        write(f"==> {label} <==\n" if label else "")
        if self._format == "srt" or self._format == "vtt":
            subtitles = SubtitleWriter(self._format)
            write(subtitles.header)
            async for segment in transcription.passing():
                write(subtitles.feed(segment))
            write(subtitles.finish())
        else:
            async for segment in transcription.passing():
                write(segment.text.strip() + "\n")


async def _keep_drawing(redraw: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(REDRAW_S)
        redraw()


def _describe(gap: Skipped) -> str:
    end = "the end" if gap.end_s is None else f"{gap.end_s:.2f} s"
    return f"skipped {gap.start_s:.2f} s to {end}: {gap.reason}"
