"""A running model with its plan: the engine, the decoders, the spool and the budgets that requests share."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import numpy as np

from auricle.api.background import in_background
from auricle.api.source import ArrayAudio, AudioSource, SpooledAudio, seekable_file
from auricle.audio import SAMPLE_RATE
from auricle.audio.decoders import DecodedAudio, DecoderPool
from auricle.audio.spool import Clip, Spool
from auricle.budget import Budget
from auricle.engine.messages import Load
from auricle.engine.planner import make_plan
from auricle.engine.supervisor import Supervisor
from auricle.models.checkpoint import Checkpoint
from auricle.models.registry import default_model, read_prompts, read_spec
from auricle.options import EngineOptions, Limits
from auricle.sizes import format_bytes

logger = logging.getLogger(__name__)

# Outside a server, a CPU runs half as many at once: a tenth slower, in 50 MiB less with whisper-base.
PERSONAL_SEQUENCES = 8


class Service:
    """Made by `start`, and bound to the event loop that called it."""

    def __init__(self, options: EngineOptions, limits: Limits) -> None:
        self.options = options
        self.limits = limits
        self.disk = Budget("spool space", limits.max_spool_bytes)
        self.spool = Spool(self.disk)
        self.engine = Supervisor(options.device, self.spool.fileno())
        self.audio_s = 0.0
        self._resources = AsyncExitStack()
        self._resources.callback(self.spool.close)

    @classmethod
    async def start(
        cls, model: str | None, options: EngineOptions, limits: Limits, serving: bool
    ) -> "Service":
        """A server always warms up. Elsewhere only a GPU does, where it compiles the kernels."""
        service = cls(options, limits)
        try:
            await service._start(model, serving)
        except BaseException:
            await service.close()
            raise
        return service

    async def _start(self, model: str | None, serving: bool) -> None:
        # The child imports PyTorch while this process reads the config and the tokenizer.
        await self.engine.spawn()
        self._resources.push_async_callback(self.engine.close)
        hardware = None
        if model is None:
            hardware = await self.engine.hardware()
            model = default_model(hardware)
        self.name = model
        checkpoint = await in_background(Checkpoint.open, model)
        self.spec = await in_background(read_spec, checkpoint, self.options)
        self.prompts = await in_background(read_prompts, checkpoint, self.spec)
        hardware = hardware or await self.engine.hardware()
        options = self.options
        if not (serving or hardware.is_cuda or options.max_num_seqs):
            options = replace(options, max_num_seqs=PERSONAL_SEQUENCES)
        self.plan = make_plan(self.spec, hardware, options, self.limits)
        self.memory = Budget("request memory", self.plan.queue_bytes)
        self.decoders = DecoderPool(self.plan.num_decoders, self.plan.decoder_bytes)
        self._resources.push_async_callback(self.decoders.close)
        self.decoders.prestart()
        self._log_plan()
        weight_files = None
        if self.options.load_format == "dummy":
            logger.warning("DUMMY WEIGHTS: %s runs on random numbers, and its output means nothing.", model)
        else:
            weight_files = await in_background(checkpoint.weight_files)
        warm_up = serving or self.plan.precision.is_cuda
        ready = await self.engine.load(Load(self.spec, self.plan, weight_files, warm_up))
        if ready.warm_up_peak_bytes:
            measured, planned = map(format_bytes, (ready.warm_up_peak_bytes, self.plan.device_bytes))
            logger.info(
                "Warm-up ran the worst step: the engine peaked at %s of %s planned.", measured, planned
            )

    def _log_plan(self) -> None:
        plan = self.plan
        planned = format_bytes(plan.limited_bytes)
        logger.info("Planned %s for %s on %s in %s.", planned, self.name, plan.hardware.name, plan.precision)
        asked_tokens = self.options.max_model_len or self.spec.geometry.context_tokens
        if plan.context_tokens < asked_tokens:
            # Worth a warning only where the user asked for more: the default shrinks as a matter of course.
            logger.log(
                logging.WARNING if self.options.max_model_len else logging.INFO,
                "max-model-len shrinks from %d to %d tokens, the most that the model and the page pool hold.",
                asked_tokens,
                plan.context_tokens,
            )

    @asynccontextmanager
    async def open_audio(
        self, source: AudioSource | Clip, hint: str = ""
    ) -> AsyncIterator[DecodedAudio | ArrayAudio | SpooledAudio]:
        """The one way in for audio, whichever interface it came by."""
        async with AsyncExitStack() as stack:
            audio: DecodedAudio | ArrayAudio | SpooledAudio
            if isinstance(source, np.ndarray):
                audio = ArrayAudio(source, self.limits.max_audio_s)
            elif isinstance(source, Clip):
                audio = SpooledAudio(source, self.spool.fileno())
            else:
                hint = hint or (os.fspath(source) if isinstance(source, str | os.PathLike) else "")
                file = await stack.enter_async_context(
                    seekable_file(source, self.disk, self.limits.max_upload_bytes)
                )
                audio = await stack.enter_async_context(
                    self.decoders.open(file, max_s=self.limits.max_audio_s, hint=hint)
                )
            try:
                yield audio
            finally:
                self.audio_s += audio.num_samples / SAMPLE_RATE

    async def close(self) -> None:
        await self._resources.aclose()
