"""A model's files, from a folder or the Hugging Face hub. Only those asked for are fetched."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from auricle.errors import SetupError


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    revision: str | None
    """The hub's commit, which holds every file to one version. None for a plain folder."""

    @classmethod
    def open(cls, name: str) -> "Checkpoint":
        folder = Path(name).expanduser()
        if folder.is_dir():
            return cls(name, folder.resolve(), None)
        if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise SetupError(f"The model {name!r} is not a folder.")
        config = _fetch(name, "config.json", None)
        if config is None:
            raise SetupError(f"The model {name!r} has no config.json.")
        return cls(name, config.parent, config.parent.name)

    def find(self, filename: str) -> Path | None:
        path = self.folder / filename
        if path.is_file():
            return path
        return _fetch(self.name, filename, self.revision) if self.revision else None

    def path(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise SetupError(f"The model {self.name!r} has no {filename}.")
        return path

    def read_json(self, filename: str) -> dict[str, Any]:
        with self.parsing(filename):
            return {**json.loads(self.path(filename).read_bytes())}

    @contextmanager
    def parsing(self, filename: str) -> Iterator[None]:
        """Turns whatever goes wrong in making sense of a file into a sentence that names it."""
        try:
            yield
        except SetupError:
            raise
        except KeyError as error:
            raise SetupError(f"The {filename} of {self.name!r} lacks {error}.") from error
        except Exception as error:
            raise SetupError(f"The {filename} of {self.name!r} cannot be read: {error}") from error

    def weight_files(self) -> list[Path]:
        index_name = "model.safetensors.index.json"
        # A cached index settles it without asking the hub for the single file that does not exist.
        single = None if (self.folder / index_name).is_file() else self.find("model.safetensors")
        if single:
            return [single]
        if not self.find(index_name):
            raise SetupError(f"The model {self.name!r} has no safetensors weights, the only kind loaded.")
        with self.parsing(index_name):
            shards = {Path(shard).name for shard in self.read_json(index_name)["weight_map"].values()}
        return [self.path(shard) for shard in sorted(shards)]


def _fetch(name: str, filename: str, revision: str | None) -> Path | None:
    """None where the repository has no such file. What is cached is used without asking the hub."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, filename, revision=revision)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(name, filename, revision=revision))
    except errors.GatedRepoError as error:
        raise SetupError(f"The model {name!r} is gated: accept its terms, then set HF_TOKEN.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise SetupError(
            f"{name!r} is neither a folder nor a model on the hub; check its spelling."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise SetupError(
            f"The {filename} of {name!r} is not cached and could not be downloaded; "
            "check the model's name and the network."
        ) from error
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # The hub's HTTP client, and so its errors, differ between releases.
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"The {filename} of {name!r} could not be downloaded: {reason}") from error
