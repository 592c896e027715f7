"""What a plan means for those who send requests."""

from dataclasses import dataclass

from auricle.audio import SAMPLE_RATE
from auricle.engine.plan import Plan
from auricle.engine.scheduler import HEADROOM_TOKENS
from auricle.models.spec import Geometry
from auricle.ops.layout import pages_for
from auricle.options import Limits

# What a question and its answer are taken to need beside the audio.
TEXT_TOKENS = 256


@dataclass(frozen=True)
class Capacity:
    longest_audio_s: float
    """In one chat where the model chats. A transcription runs in pieces, so only the limit bounds it."""
    concurrent_requests: int
    """Running at once with one window of audio each. More wait their turn."""
    concurrent_longest: int


def capacity_of(plan: Plan, geometry: Geometry, limits: Limits) -> Capacity:
    def how_many(prompt_tokens: int) -> int:
        pages = pages_for(min(prompt_tokens + HEADROOM_TOKENS, plan.context_tokens)) + geometry.cross_pages
        return min(plan.step.sequences, plan.num_pages // pages)

    if geometry.cross_attends:
        return Capacity(limits.max_audio_s, how_many(0), how_many(0))
    rows_a_second = geometry.window_rows * SAMPLE_RATE / geometry.window_samples
    longest_s = min(limits.max_audio_s, max(0, plan.context_tokens - TEXT_TOKENS) / rows_a_second)
    return Capacity(longest_s, how_many(geometry.window_rows), how_many(int(longest_s * rows_a_second)))
