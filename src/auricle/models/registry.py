"""Which models Auricle runs."""

from auricle.errors import SetupError
from auricle.models.checkpoint import Checkpoint
from auricle.models.phi4.spec import Phi4Spec
from auricle.models.spec import Spec
from auricle.models.whisper.spec import WhisperSpec
from auricle.options import EngineOptions

DEFAULT_CPU_MODEL = "openai/whisper-small"
DEFAULT_GPU_MODEL = "openai/whisper-large-v3-turbo"
DEFAULT_CHAT_MODEL = "microsoft/Phi-4-multimodal-instruct"


def read_spec(checkpoint: Checkpoint, options: EngineOptions) -> Spec:
    model_type = checkpoint.read_json("config.json").get("model_type")
    with checkpoint.parsing("config.json"):
        if model_type == "whisper":
            return WhisperSpec.read(checkpoint, options)
        if model_type == "phi4mm":
            return Phi4Spec.read(checkpoint, options)
    raise SetupError(
        f"The model {checkpoint.name!r} has the model_type {model_type!r}; "
        "Auricle runs 'whisper' and 'phi4mm' (Phi-4-multimodal as Microsoft publishes it)."
    )
