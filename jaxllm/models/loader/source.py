"""A model's files, in a folder or on the Hugging Face Hub."""

import dataclasses
import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

logger = logging.getLogger(__name__)

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_COMMIT = re.compile("[0-9a-f]{40}")
_MISTRAL = (
    "is in Mistral's own format, which is not read. Use the same model in Hugging Face's format, "
    "with config.json and model.safetensors."
)
# A file that shows what a folder is, when it is not a model that can be loaded.
_OTHER_KINDS = {
    "adapter_config.json": (
        "is a PEFT adapter, not a model. Load its base model with enable_lora=True, and pass this "
        "as the lora_path of a LoRARequest."
    ),
    **dict.fromkeys(
        ("params.json", "consolidated.safetensors.index.json", "consolidated.safetensors"), _MISTRAL
    ),
}


class NotFetched(FileNotFoundError):
    """Raised when the Hub did not say whether the model has a file."""


@dataclasses.dataclass(frozen=True)
class Source:
    """Finds a model's files. `name` is a local folder, or a repository on the Hugging Face Hub."""

    name: str
    revision: str | None = None
    download_dir: str | None = None
    token: str | bool | None = dataclasses.field(default=None, repr=False)

    @property
    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "cache_dir": self.download_dir, "token": self.token}

    def find(self, filename: str) -> Path | None:
        """Returns a file's local path, after any download, or None if the model has no such file.

        A user who has turned the Hub off vouches for the cache, and gets only a warning.
        """
        try:
            return self._fetch(filename)
        except NotFetched:
            if not huggingface_hub.constants.HF_HUB_OFFLINE:
                raise
        logger.warning(
            "%s of %r is not cached, and HF_HUB_OFFLINE is set, so the model runs without it. If "
            "the model has that file, results are wrong: load it once with the Hub in reach.",
            *(filename, self.name),
        )
        return None

    def is_at_hand(self, filename: str) -> bool:
        """Returns whether a file can be had. An outage of the Hub gives False, and no error.

        Use it only for files that no result depends on.
        """
        try:
            return self._fetch(filename) is not None
        except NotFetched:
            return False

    def _fetch(self, filename: str) -> Path | None:
        """Returns a file's path, or None if it is absent. Raises `NotFetched` if in doubt."""
        if Path(self.name).is_dir():
            path = Path(self.name, filename)
            return path if path.is_file() else None
        try:
            if _COMMIT.fullmatch(self.revision or "") and self._is_known_absent(filename):
                return None
            return Path(huggingface_hub.hf_hub_download(self.name, filename, **self.hub_options))
        except hub_errors.LocalEntryNotFoundError as error:
            # A mirror may answer 404 without the header by which the library knows an absence.
            response = getattr(error.__cause__, "response", None)
            if getattr(response, "status_code", None) == 404 or self._is_known_absent(filename):
                return None
            raise NotFetched(
                f"{filename} of {self.name!r} is not cached, and could not be fetched from the "
                "Hugging Face Hub. Check the name and the connection. If the cache holds the whole "
                f"model, set HF_HUB_OFFLINE=1. ({error.__cause__ or error})"
            ) from error
        except hub_errors.EntryNotFoundError:
            return None
        except (hub_errors.HFValidationError, hub_errors.HfHubHTTPError) as error:
            raise NotFetched(
                f"{self.name!r} is no folder, and the Hugging Face Hub does not serve its "
                f"{filename}. Check the name and the revision, and pass hf_token for a gated "
                f"model. ({error})"
            ) from error

    def _cached(self, filename: str) -> Any:
        """Returns a path, None if the cache does not know, or the Hub's mark of an absence."""
        return huggingface_hub.try_to_load_from_cache(
            self.name, filename, self.download_dir, self.revision
        )

    def _is_known_absent(self, filename: str) -> bool:
        return self._cached(filename) is huggingface_hub._CACHED_NO_EXIST

    def require(self, filename: str) -> Path:
        """Returns a file's local path, and raises if the model has no such file."""
        if path := self._fetch(filename):
            return path
        if filename == "config.json":
            self._refuse_other_kinds()
        where = "the folder" if Path(self.name).is_dir() else "the name and the revision"
        raise FileNotFoundError(f"Could not find {filename} in {self.name!r}. Check {where}.")

    def _refuse_other_kinds(self) -> None:
        """Raises a specific error if the source is an adapter, or is in Mistral's own format."""
        is_folder = Path(self.name).is_dir()
        for filename, problem in _OTHER_KINDS.items():
            # Weights are too large to download only for a message.
            if (is_folder or filename.endswith(".json")) and self.is_at_hand(filename):
                raise FileNotFoundError(f"{self.name!r} {problem}")

    def commit(self) -> str | None:
        """Returns the commit that `revision` stands for on the Hub, or None for a folder."""
        return None if Path(self.name).is_dir() else self.require("config.json").parent.name

    def read_json(self, filename: str, *, required: bool = False) -> dict[str, Any]:
        """Returns the object in a JSON file. An optional file that is absent reads as empty."""
        path = self.require(filename) if required else self.find(filename)
        try:
            fields = json.loads(path.read_bytes(), object_hook=_special_float) if path else {}
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(fields, dict):
            raise ValueError(f"{path} does not hold a JSON object.")
        return fields

    def weight_files(self) -> list[Path]:
        """Returns the local paths of the model's safetensors files, after any download.

        An index is preferred to a single file, because saving in shards leaves an older single file
        where it was.
        """
        is_folder = Path(self.name).is_dir()
        try:
            index = self._fetch(_INDEX)
        except NotFetched:
            if not isinstance(self._cached(_SINGLE), str):
                raise
            index = None
        if index is None:
            if single := self._fetch(_SINGLE):
                return [single]
            self._refuse_other_kinds()
            raise FileNotFoundError(
                f"{self.name!r} has neither {_SINGLE} nor {_INDEX}. Pickled weights are never "
                "loaded: save them again with save_pretrained(), or pass load_format='dummy' for "
                "random ones."
            )
        names = self._shard_names()
        with ThreadPoolExecutor(4) as pool:
            shards = list(pool.map(self._fetch, names))
        single = self._fetch(_SINGLE) if is_folder or not any(shards) else None
        if single and not any(shards):  # Saving as one file removes the shards, and not the index.
            return [single]
        if single and single not in shards:
            message = "%r has both %s and %s. The index's shards are used: delete what is stale."
            logger.warning(message, self.name, _SINGLE, _INDEX)
        return [shard or self.require(name) for shard, name in zip(shards, names, strict=True)]

    def _shard_names(self) -> list[str]:
        files = self.read_json(_INDEX, required=True).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
            raise ValueError(
                f"{_INDEX} of {self.name!r} has no weight_map from tensors to files. Download it "
                "again."
            )
        return sorted(set(files.values()))


def _special_float(fields: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes it as {"__float__": "Infinity"}."""
    is_special = len(fields) == 1 and fields.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(fields["__float__"]) if is_special else fields
