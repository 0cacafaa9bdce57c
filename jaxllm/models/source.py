"""A model's files, in a folder or on the Hugging Face Hub."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    revision: str | None = None
    download_dir: str | None = None
    token: str | bool | None = dataclasses.field(default=None, repr=False)

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "cache_dir": self.download_dir, "token": self.token}

    def find(self, filename: str) -> Path | None:
        """The file's local path, after any download, or None if the model has no such file."""
        if Path(self.name).is_dir():
            path = Path(self.name, filename)
            return path if path.is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, filename, **self.hub_options))
        except hub_errors.EntryNotFoundError:  # Also offline, for a file that is not cached.
            return None
        except (hub_errors.HFValidationError, hub_errors.HfHubHTTPError) as error:
            raise FileNotFoundError(
                f"{self.name!r} is no folder, and the Hugging Face Hub does not serve it. Check "
                f"the name and the revision, and pass hf_token for a gated model. ({error})"
            ) from error

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        where = "the folder" if Path(self.name).is_dir() else "the name and the connection"
        raise FileNotFoundError(f"Could not find {filename} in {self.name!r}. Check {where}.")

    def commit(self) -> str | None:
        """What `revision` stands for on the Hub; None for a folder."""
        return None if Path(self.name).is_dir() else self.require("config.json").parent.name

    def read_json(self, filename: str, *, required: bool = False) -> dict[str, Any]:
        """An optional file that is absent reads as empty."""
        path = self.require(filename) if required else self.find(filename)
        try:
            fields = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(fields, dict):
            raise ValueError(f"{path} does not hold a JSON object.")
        return fields

    def weight_files(self) -> list[Path]:
        if single := self.find("model.safetensors"):
            return [single]
        if index := self.read_json("model.safetensors.index.json"):
            files = index.get("weight_map")
            if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
                raise ValueError(
                    f"model.safetensors.index.json of {self.name!r} has no weight_map from "
                    "tensors to files. Download it again."
                )
            with ThreadPoolExecutor(4) as pool:
                return list(pool.map(self.require, sorted(set(files.values()))))
        raise FileNotFoundError(
            f"{self.name!r} has neither model.safetensors nor model.safetensors.index.json. "
            "Pickled weights are never loaded: save them again with save_pretrained(), or pass "
            "load_format='dummy' for random ones."
        )
