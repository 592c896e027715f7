"""Chat with Phi-4-multimodal: from messages to a prompt, and from `n` jobs to their answers."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from typing import cast

from auricle.api.answer import Answer
from auricle.api.conversation import Attachment, Message, read_messages
from auricle.api.reply import ChatOptions, Choice, Reply, Usage
from auricle.api.service import Service
from auricle.audio import SAMPLE_RATE
from auricle.audio.decoders import Skipped
from auricle.audio.spool import Clip
from auricle.budget import Reservation
from auricle.engine.job import Job, Sampling
from auricle.errors import BadAudio, InvalidRequest
from auricle.models.phi4.prompt import Phi4Prompts, Prompt, most_text_bytes
from auricle.models.phi4.spec import Phi4Spec
from auricle.sizes import KiB

MAX_STOP_CHARACTERS = 256
MAX_BIASES = 1024
# What a chat holds on the host, in both processes together.
TOKENISING_BYTES_A_CHARACTER = 160
PROMPT_BYTES_A_TOKEN = 64
ANSWER_BYTES_A_TOKEN = 384
ANSWER_BYTES_A_LOGPROB = 1 * KiB
# Less text than this is tokenised sooner than a thread is woken.
INLINE_CHARACTERS = 4096


class Chat:
    """Iterating gives the answers' parts as they come, the `n` answers interleaved."""

    def __init__(self, service: Service, options: ChatOptions, usage: Usage, memory: Reservation) -> None:
        self.usage = usage
        self.skipped: list[Skipped] = []
        self._service, self._options, self._memory = service, options, memory
        # Each part comes with the bytes that were reserved for it.
        self._parts: asyncio.Queue[tuple[Choice, int] | Exception] = asyncio.Queue()
        self._num_unfinished = options.n

    async def __aiter__(self) -> AsyncIterator[Choice]:
        """A part that has been handed on costs nothing more, so a stream can be of any length."""
        while self._num_unfinished:
            part, part_bytes = await self._next()
            yield part
            self._memory.resize(self._memory.num_bytes - part_bytes)

    async def reply(self, taken: Sequence[Choice] = ()) -> Reply:
        """The whole answers, from the parts that were `taken` by iterating and all that remain."""
        parts = list(taken)
        while self._num_unfinished:
            parts.append((await self._next())[0])
        answers = [[part for part in parts if part.index == index] for index in range(self._options.n)]
        choices = [
            replace(
                own[-1],
                text="".join(part.text for part in own),
                logprobs=[token for part in own for token in part.logprobs],
            )
            for own in answers
        ]
        return Reply(choices, self.usage, self.skipped)

    async def _next(self) -> tuple[Choice, int]:
        item = await self._parts.get()
        if isinstance(item, Exception):
            raise item
        self._num_unfinished -= item[0].finish_reason is not None
        return item

    async def _answer(self, index: int, job: Job) -> None:
        """Takes tokens as fast as they come and pays for them, so a slow reader hoards nothing unseen."""
        options = self._options
        answer = Answer(index, self._service.prompts.tokenizer, options)
        token_bytes = (
            ANSWER_BYTES_A_TOKEN + options.logprobs * (1 + options.top_logprobs) * ANSWER_BYTES_A_LOGPROB
        )
        try:
            async with aclosing(self._service.engine.run(job)) as updates:
                async for update in updates:
                    part_bytes = token_bytes * len(update.tokens)
                    context_bytes = PROMPT_BYTES_A_TOKEN * len(update.tokens)
                    self._memory.resize(self._memory.num_bytes + part_bytes + context_bytes)
                    counted = answer.num_tokens
                    part = answer.advance(update)
                    self.usage.completion_tokens += answer.num_tokens - counted
                    if part.text or part.logprobs or part.finish_reason:
                        self._parts.put_nowait((part, part_bytes))
                    if part.finish_reason:
                        return
        except Exception as error:
            self._parts.put_nowait(error)


@asynccontextmanager
async def open_chat(
    service: Service, messages: Sequence[Message], options: ChatOptions, *, stream: bool = False
) -> AsyncIterator[Chat]:
    """Whatever is wrong with the request is raised on entering. Leaving cancels what still runs."""
    prompts = service.prompts
    if not isinstance(prompts, Phi4Prompts):
        raise InvalidRequest("This model only transcribes; chat needs Phi-4-multimodal.", "model")
    _check(options, service)
    conversation = read_messages(messages, service.limits.max_clips)
    del messages  # The audio's base64 can be freed once it is in the spool.
    async with AsyncExitStack() as stack:
        clips = [stack.enter_context(service.spool.clip()) for _ in conversation.attachments]
        skipped: list[Skipped] = []
        for clip in clips:
            skipped += await _decode(service, conversation.attachments.pop(0), clip, clips)
        memory = stack.enter_context(service.memory.reserve())
        arguments = (
            conversation.turns,
            [clip.num_samples for clip in clips],
            service.plan.context_tokens - 1,
        )
        if not INLINE_CHARACTERS <= conversation.num_characters <= most_text_bytes(arguments[-1]):
            prompt = prompts.build(*arguments)
        else:
            memory.resize(conversation.num_characters * TOKENISING_BYTES_A_CHARACTER)
            prompt = await asyncio.to_thread(prompts.build, *arguments)
        memory.resize(options.n * len(prompt.tokens) * PROMPT_BYTES_A_TOKEN)
        chat = Chat(service, options, Usage(len(prompt.tokens), prompt.audio_tokens), memory)
        chat.skipped = skipped
        job = Job(
            prompt.tokens,
            _max_tokens(options, prompt, service.plan.context_tokens),
            frozenset() if options.ignore_eos else prompts.stop_tokens,
            clips,
            prompt.windows,
            stream=stream or bool(options.stop_strings),
        )
        jobs = [replace(job, sampling=_sampling(options, index)) for index in range(options.n)]
        tasks = [asyncio.create_task(chat._answer(index, job)) for index, job in enumerate(jobs)]
        try:
            yield chat
        finally:
            for task in tasks:
                task.cancel()


async def _decode(
    service: Service, attachment: Attachment, clip: Clip, clips: Sequence[Clip]
) -> list[Skipped]:
    """Stops as soon as the clips together pass what the context holds."""
    spec, context_tokens = cast(Phi4Spec, service.spec), service.plan.context_tokens
    earlier_tokens = sum(spec.rows_for(other.num_samples) for other in clips if other.num_samples)
    try:
        async with service.open_audio(attachment.source(), attachment.hint) as audio:
            async for samples in audio:
                service.spool.append(clip, samples)
                if earlier_tokens + spec.rows_for(clip.num_samples) >= context_tokens:
                    num_samples = max(clip.num_samples, round((audio.expected_s or 0) * SAMPLE_RATE))
                    raise InvalidRequest(
                        f"The audio takes about {earlier_tokens + spec.rows_for(num_samples)} tokens, "
                        f"and the context holds {context_tokens}."
                    )
            if not clip.num_samples:
                raise BadAudio("A clip holds no samples.")
            return audio.skipped
    except InvalidRequest as error:
        error.param = "messages"
        raise


def _max_tokens(options: ChatOptions, prompt: Prompt, context_tokens: int) -> int:
    """An answer that meets the end of the context before `max_tokens` ends there, with `length`."""
    return min(options.max_tokens or context_tokens, context_tokens - len(prompt.tokens))


def _sampling(options: ChatOptions, index: int) -> Sampling:
    return Sampling(
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=max(options.top_k, 0),
        min_p=options.min_p,
        seed=None if options.seed is None else options.seed + index,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        repetition_penalty=options.repetition_penalty,
        logit_bias=dict(options.logit_bias),
        top_logprobs=options.top_logprobs,
    )


def _check(options: ChatOptions, service: Service) -> None:
    limits, vocab_size = service.limits, service.spec.geometry.vocab_size
    ranges: dict[str, tuple[float, float]] = {
        "max_tokens": (1, 2**31),
        "temperature": (0.0, 2.0),
        "top_p": (0.0, 1.0),
        "top_k": (-1, 2**31),
        "min_p": (0.0, 1.0),
        "seed": (-(2**63), 2**64 - 1),
        "presence_penalty": (-2.0, 2.0),
        "frequency_penalty": (-2.0, 2.0),
        "repetition_penalty": (0.01, 10.0),
        "n": (1, limits.max_choices),
        "top_logprobs": (0, limits.max_top_logprobs),
    }
    for name, (low, high) in ranges.items():
        value, whole = getattr(options, name), isinstance(low, int)
        if value is None and name in ("max_tokens", "seed"):
            continue
        if not (isinstance(value, int if whole else int | float) and low <= value <= high):  # NaN fails too.
            raise InvalidRequest(f"{name} must be a {'whole ' * whole}number from {low} to {high}.", name)
    if options.top_logprobs and not options.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
    stops = options.stop_strings
    if len(stops) > limits.max_stop_strings or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
        message = f"stop takes up to {limits.max_stop_strings} strings of {MAX_STOP_CHARACTERS} characters."
        raise InvalidRequest(message, "stop")
    if len(options.logit_bias) > MAX_BIASES or not all(
        isinstance(token, int) and 0 <= token < vocab_size and -100 <= bias <= 100
        for token, bias in options.logit_bias.items()
    ):
        message = (
            f"logit_bias maps up to {MAX_BIASES} token ids below {vocab_size} to numbers from -100 to 100."
        )
        raise InvalidRequest(message, "logit_bias")
