"""Phi-4-multimodal's speech path as the engine sees it."""

from collections.abc import Sequence

from torch import Tensor

from auricle.hardware import Precision
from auricle.models.network import Batch
from auricle.models.phi4.conformer import Projection
from auricle.models.phi4.decoder_weights import build_decoder
from auricle.models.phi4.encoder_weights import AUDIO_PREFIX, Converted, build_encoder, linear
from auricle.models.phi4.features import LogMel
from auricle.models.phi4.spec import Phi4Spec
from auricle.models.spec import Window
from auricle.models.weights import Weights


class Phi4:
    def __init__(self, spec: Phi4Spec, weights: Weights, precision: Precision) -> None:
        self.decoder = build_decoder(weights, precision, spec.decoder, spec.adapter)
        self.encoder = build_encoder(Converted(weights, precision, AUDIO_PREFIX + "encoder."), spec.encoder)
        source, width = (
            Converted(weights, precision, AUDIO_PREFIX + "audio_projection.speech."),
            spec.decoder.width,
        )
        self.projection = Projection(
            linear(source, "0", width, spec.encoder.width), linear(source, "2", width, width)
        )
        self.log_mel = LogMel(spec.encoder.mels, precision.device)

    def encode(self, windows: Sequence[Window], samples: Sequence[Tensor]) -> Tensor:
        rows = [window.rows for window in windows]
        result = self.decoder.first_norm.new_empty(sum(rows), self.decoder.config.width)
        self.encoder.encode(windows, samples, self.log_mel, self.projection, result.split(rows))
        return result

    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        return self.decoder(batch, cache)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.head(hidden)
