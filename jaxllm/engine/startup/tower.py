"""Loads a vision tower's weights when the first picture comes, so that text never waits."""

from pathlib import Path
from typing import Any

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.startup.checkpoint import checkpoint_of
from jaxllm.errors import VLLMValidationError
from jaxllm.models.loader import loading
from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.config import ModelConfig
from jaxllm.models.loader.places import numbered, places_in
from jaxllm.models.loader.quantisation.base import PackedTensor
from jaxllm.models.loader.quantisation.checkpoint import QuantisedCheckpoint
from jaxllm.models.loader.sharding import Sharded
from jaxllm.models.parallel.placement import Placement
from jaxllm.models.vision import Vision
from jaxllm.runner.weights import WeightStore


class TowerSource:
    """Remembers the checkpoint that the text model came from. A quantised tower is decoded."""

    def __init__(self, args: EngineArgs, config: ModelConfig) -> None:
        self._config, self._is_loaded = config, False
        self._lasting_problem: str | None = None
        self.follow(args, config._method)

    def follow(self, args: EngineArgs, method: Any = None) -> None:
        """Takes the tower from this checkpoint, whose quantised matrices `method` reads."""
        self._args, self._method, self._is_checked = args, method, False
        self._stamps = self._files()

    def check(self) -> None:
        """Raises unless the tower could be loaded. It reads only headers, and those once."""
        if not (self._is_loaded or self._args.load_format == "dummy"):
            self._check_unchanged()
            self._is_checked = self._is_checked or bool(self._open())

    def is_usable(self) -> bool:
        """Returns whether the tower can be loaded. A no is final: the caller leaves it out."""
        try:
            self.check()
        except VLLMValidationError as error:
            self._lasting_problem = str(error)
        return not self._lasting_problem

    def load(self, placement: Placement, *, narrow: bool) -> WeightStore:
        """Puts the whole tower on each device."""
        tower = self._tower
        sharded = Sharded(tower, tower, [None] * len(numbered(tower)[0]), placement.shards)
        if self._args.load_format == "dummy":
            weights = loading.random_weights(sharded, self._args.seed, placement)
        else:
            checkpoint, packed = self._open()
            weights = loading.load_weights(sharded, checkpoint, placement, packed, narrow=narrow)
        self._is_loaded = True
        return WeightStore(sharded, weights, placement)

    @property
    def _tower(self) -> Any:
        assert isinstance(self._config._vision, Vision)
        return self._config._vision.tower

    def _open(self) -> tuple[Checkpoint, dict[str, PackedTensor]]:
        self._check_unchanged()
        try:
            checkpoint, packed = checkpoint_of(self._args, self._tower, self._method), {}
            places = places_in(self._tower, checkpoint)
            if isinstance(checkpoint, QuantisedCheckpoint):
                packed = checkpoint.open_packed(places, self._config.dtype)
            loading.check_tensors(self._tower, checkpoint, places, packed)
        except (OSError, ValueError) as error:
            message = f"The vision tower cannot be loaded: {error}"
            raise VLLMValidationError(message, parameter="model") from error
        return checkpoint, packed

    def _check_unchanged(self) -> None:
        if self._lasting_problem:
            raise VLLMValidationError(self._lasting_problem, parameter="model")
        if self._files() != self._stamps:
            raise VLLMValidationError(
                "The model's folder has changed since the engine started, so its vision tower may "
                "not belong to the text model. Start the engine again.",
                parameter="model",
            )

    def _files(self) -> dict[Path, tuple[int, int]]:
        """Describes a local checkpoint's files. Those of a commit on the Hub never change."""
        has_tower = isinstance(self._config._vision, Vision)
        paths = Path(self._args.model).glob("*.safetensors") if has_tower else ()
        stats = {path: path.stat() for path in paths if path.is_file()}
        return {path: (its.st_size, its.st_mtime_ns) for path, its in stats.items()}
