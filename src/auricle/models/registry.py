"""Which models Auricle runs."""

from typing import cast

from auricle.errors import SetupError
from auricle.hardware import Hardware
from auricle.models.checkpoint import Checkpoint
from auricle.models.phi4.prompt import Phi4Prompts
from auricle.models.phi4.spec import Phi4Spec
from auricle.models.spec import Spec
from auricle.models.whisper.prompt import WhisperPrompts
from auricle.models.whisper.spec import WhisperSpec
from auricle.options import EngineOptions


def default_model(hardware: Hardware) -> str:
    return "openai/whisper-large-v3-turbo" if hardware.is_cuda else "openai/whisper-small"


def read_spec(checkpoint: Checkpoint, options: EngineOptions) -> Spec:
    model_type = checkpoint.read_json("config.json").get("model_type")
    with checkpoint.parsing("config.json"):
        if model_type == "whisper":
            if options.speech_adapter:
                raise SetupError("A speech adapter is for Phi-4-multimodal; Whisper takes none.")
            return WhisperSpec.read(checkpoint, options)
        if model_type == "phi4mm":
            return Phi4Spec.read(checkpoint, options)
    raise SetupError(
        f"The model {checkpoint.name!r} has the model_type {model_type!r}; "
        "Auricle runs 'whisper' and 'phi4mm' (Phi-4-multimodal as Microsoft publishes it)."
    )


def read_prompts(checkpoint: Checkpoint, spec: Spec) -> WhisperPrompts | Phi4Prompts:
    if isinstance(spec, WhisperSpec):
        return WhisperPrompts(checkpoint, spec)
    return Phi4Prompts(checkpoint, cast(Phi4Spec, spec))
