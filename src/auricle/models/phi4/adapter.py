"""Which speech adapter applies, and where its tensors are: in the checkpoint's shards or in a PEFT folder."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open

from auricle.errors import SetupError
from auricle.models.checkpoint import Checkpoint
from auricle.models.phi4.config import DecoderConfig, Json, require, size

_PEFT_FILE = "adapter_model.safetensors"
_PEFT_NAME = re.compile(r"(?:base_model\.|model\.)*(.+)\.lora_([AB])(?:\.\w+)?\.weight")
# Each of these makes a layer something other than `Wx + scale * BAx` with one rank and one scale.
_PEFT_EXTRAS = (
    "use_dora",
    "use_qalora",
    "fan_in_fan_out",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "alora_invocation_tokens",
)


@dataclass(frozen=True)
class Adapter:
    rank: int
    scale: float
    tensors: dict[str, tuple[str, str]]
    """The names of A and B, for each projection that is adapted."""
    file: Path | None = None
    """None where the tensors lie among the checkpoint's own."""


def read_adapter(checkpoint: Checkpoint, config: Json, decoder: DecoderConfig, folder: str | None) -> Adapter:
    own = config.get("speech_lora")
    if folder is not None and not (own and _is_own_folder(Path(folder).expanduser(), checkpoint)):
        return _read_peft(folder, decoder)
    if not own:
        return Adapter(0, 0.0, {})
    tensors = {
        name: (f"model.{name}.lora_A.speech.weight", f"model.{name}.lora_B.speech.weight")
        for name in decoder.all_projections
        if _is_targeted(name, own.get("layer", ".*"))
    }
    return Adapter(size(own, "r"), own["lora_alpha"] / own["r"], tensors)


def _is_targeted(name: str, targets: str | list[str]) -> bool:
    """As PEFT reads `target_modules`: a pattern for the whole name, or a list of its endings."""
    return bool(re.fullmatch(targets, name)) if isinstance(targets, str) else name.endswith(tuple(targets))


def _is_own_folder(folder: Path, checkpoint: Checkpoint) -> bool:
    """`speech-lora` repeats what the shards hold, so it is never read and need not have been downloaded."""
    home = folder.parent.resolve()
    snapshots = ("models--" + checkpoint.name.replace("/", "--"), "snapshots")
    beside = home in (checkpoint.folder.resolve(), Path(checkpoint.name).resolve())
    return folder.name == "speech-lora" and (beside or home.parts[-3:-1] == snapshots)


def _read_peft(name: str, decoder: DecoderConfig) -> Adapter:
    path = Path(name).expanduser().resolve()
    if not ((path / "adapter_config.json").is_file() and (path / _PEFT_FILE).is_file()):
        raise SetupError(
            f"The speech adapter {name!r} is not a folder with adapter_config.json and {_PEFT_FILE}."
        )
    folder = Checkpoint(name, path, None)
    with folder.parsing("adapter_config.json"):
        config = folder.read_json("adapter_config.json")
        require(config, {"peft_type": "LORA", "bias": "none"}, "adapter_config.")
        for extra in _PEFT_EXTRAS:
            if config.get(extra):
                raise SetupError(f"The speech adapter {name!r} sets {extra}, which is not supported.")
        rank = size(config, "r")
        scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    with folder.parsing(_PEFT_FILE), safe_open(path / _PEFT_FILE, "numpy") as file:
        stored = sorted(file.keys())
    return Adapter(rank, scale, _pair_tensors(stored, decoder), path / _PEFT_FILE)


def _pair_tensors(stored: list[str], decoder: DecoderConfig) -> dict[str, tuple[str, str]]:
    projections = decoder.all_projections
    halves: dict[str, dict[str, str]] = {}
    for tensor in stored:
        match = _PEFT_NAME.fullmatch(tensor)
        if not match or match[1] not in projections or match[2] in halves.get(match[1], ()):
            raise SetupError(
                f"The speech adapter holds {tensor}; only the decoder's projections can have one."
            )
        halves.setdefault(match[1], {})[match[2]] = tensor
    if not halves or any(len(pair) < 2 for pair in halves.values()):
        raise SetupError("The speech adapter must hold both lora_A and lora_B for each layer that it adapts.")
    return {name: (pair["A"], pair["B"]) for name, pair in halves.items()}
