"""vLLM's Phi-4-multimodal with Auricle's audio encoder, and a memory profile that covers the longest clip."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.envs import VLLM_MAX_AUDIO_DECODE_DURATION_S
from vllm.model_executor.models import phi4mm
from vllm.multimodal import MULTIMODAL_REGISTRY

from auricle.audio import SAMPLE_RATE
from auricle.errors import SetupError
from auricle.integrations.accelerate import accelerate, projection_of, projects_row_by_row, tower_of
from auricle.integrations.tower import Tower
from auricle.integrations.vllm_plugin import logger, stand_aside
from auricle.models.phi4.windows import frames_in, samples_in

_FRAMES_PER_TOKEN = 8


def _longest_samples(context_tokens: int) -> int:
    """The longest clip that vLLM decodes and that the context holds."""
    fitting = samples_in(context_tokens * _FRAMES_PER_TOKEN)
    if VLLM_MAX_AUDIO_DECODE_DURATION_S > 0:
        return min(fitting, VLLM_MAX_AUDIO_DECODE_DURATION_S * SAMPLE_RATE)
    return fitting


class DummyInputs(phi4mm.Phi4MMDummyInputsBuilder):
    def get_dummy_mm_data(self, seq_len: int, mm_counts: Mapping[str, int], mm_options: Any) -> Any:
        audio = self._get_dummy_audios(
            length=_longest_samples(seq_len),
            num_audios=mm_counts.get("audio", 0),
            overrides=mm_options.get("audio"),
        )
        return {**super().get_dummy_mm_data(seq_len, mm_counts, mm_options), "audio": audio}


@MULTIMODAL_REGISTRY.register_processor(
    phi4mm.Phi4MMMultiModalProcessor, info=phi4mm.Phi4MMProcessingInfo, dummy_inputs=DummyInputs
)
class Phi4MMForCausalLM(phi4mm.Phi4MMForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._tower: Tower | None = None
        self._tokens_to_profile = 0
        multimodal = vllm_config.model_config.multimodal_config
        if not multimodal.get_limit_per_prompt("audio"):
            return
        if not multimodal.skip_mm_profiling:
            clip_frames = frames_in(_longest_samples(vllm_config.model_config.max_model_len))
            step_tokens = vllm_config.scheduler_config.max_num_encoder_input_tokens
            self._tokens_to_profile = max(-(-clip_frames // _FRAMES_PER_TOKEN), step_tokens)
        try:
            self._tower = tower_of(accelerate(self.embed_tokens_extend).encoder)
        except SetupError as error:
            self._tokens_to_profile = 0
            stand_aside(str(error))
        else:
            logger.info("Auricle runs Phi-4-multimodal's audio encoder, in a workspace of fixed size.")

    def embed_multimodal(self, **kwargs: object) -> Any:
        embeddings = super().embed_multimodal(**kwargs)
        if self._tokens_to_profile:
            # The first call is vLLM's memory profile, which tries only the modality with the largest item.
            # A step's budget is at least that item, and audio may fill it.
            tokens = max([self._tokens_to_profile, *map(len, embeddings)])
            self._tokens_to_profile = 0
            mean = self.embed_tokens_extend.encoder.encoder_embedding.global_mean
            silence = mean.new_zeros(tokens * _FRAMES_PER_TOKEN, len(mean), dtype=torch.float32)
            self._process_audio_input({"type": "audio_features", "audio_features": [silence]}, "speech")
        return embeddings

    def _process_audio_input(self, audio_input: Any, audio_projection_mode: str) -> Any:
        embedding = self.embed_tokens_extend
        # vLLM offloads weights by wrapping `forward`, which a batch would bypass.
        is_plain = projects_row_by_row(embedding) and "forward" not in vars(embedding)
        if self._tower is None or not is_plain or audio_input["type"] != "audio_features":
            return super()._process_audio_input(audio_input, audio_projection_mode)
        projection = projection_of(embedding, audio_projection_mode)
        return self._tower.encode_clips(list(audio_input["audio_features"]), *projection)
