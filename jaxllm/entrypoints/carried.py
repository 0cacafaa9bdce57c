"""Finds what a saved model takes over from its checkpoint, since the engine's weights lack it.

That is the vision and audio towers with their configuration, an `mtp` head for drafts, and a
tokenizer that the engine skipped. A vision tower that has been loaded comes from the engine.
"""

import dataclasses
import logging
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.engine.core import EngineCore
from jaxllm.engine.startup.checkpoint import checkpoint_of
from jaxllm.engine.startup.model_config import keeps_heads, model_source
from jaxllm.engine.text.tokenizer import load_tokenizer
from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.config import SETTINGS_FIELD, read_config
from jaxllm.models.loader.quantisation.methods import CONFIG_FIELDS
from jaxllm.models.loader.source import NotFetched
from jaxllm.models.mtp import MultiTokenPredictor
from jaxllm.models.names import NOT_TEXT, VISION, usual_name

logger = logging.getLogger(__name__)

_PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_TOKENIZER_FILES = "*token*", "tekken.json", "vocab.*", "merges.txt", "chat_template.*"
_DRAFT_HEAD = "mtp.", "model.mtp."
_OUTER_FIELDS = "dtype", "tie_word_embeddings", "quantization_config", SETTINGS_FIELD


class Carried:
    """Reads the checkpoint that the engine was loaded from, or was last saved over."""

    def __init__(self, core: EngineCore) -> None:
        self._core, self._args = core, core.origin
        self._checkpoint: Checkpoint | None = None
        self._names: list[str] = []
        self._has_towers = False
        self._loaded: dict[str, str] = {}  # The loaded tower's names, by the stored ones.
        fields, model = vars(core.config.hf_config), core.model_runner.store.skeleton
        # DeepSeek and GLM have the head as layers after the last. Qwen's config does not show it.
        self._head = (
            *_DRAFT_HEAD,
            *map(model.layer_prefix.format, getattr(model, "draft_layers", ())),
        )
        has_head = "linear_num_key_heads" in fields or fields.get("num_nextn_predict_layers")
        if self._args.load_format == "dummy" or not (core.config._wrapper or has_head):
            return
        try:
            self._checkpoint = checkpoint_of(self._args, model)
        except (OSError, ValueError) as error:  # The weights may be hours of training.
            logger.warning(
                "The checkpoint is gone, so its towers or mtp head are left out: %s", error
            )
            return
        head = [name for name in self._checkpoint.names() if name.startswith(self._head)]
        towers = [name for name in self._checkpoint.names() if NOT_TEXT.match(name)]
        if not (core.config._wrapper and keeps_heads(self._args)):
            towers = []  # They belong to an architecture that the saved model no longer has.
        towers = self._beside_the_loaded(self._checkpoint, towers)
        for what, names in ("mtp head", head), ("towers", towers):
            if all(map(self._checkpoint.is_plain, names)):
                self._names += names
                self._has_towers = bool(names or self._loaded) and names is towers
            elif not (names is head and self._drafts()):
                logger.warning("The checkpoint's quantised %s cannot be carried over.", what)

    def _beside_the_loaded(self, checkpoint: Checkpoint, towers: list[str]) -> list[str]:
        """Takes a tower that may have changed, or is quantised, from the engine. Lists the rest."""
        images, own = self._core.model_runner.images, [*filter(VISION.match, towers)]
        if not (images and own) or (not images.store and all(map(checkpoint.is_plain, own))):
            return towers
        if not self._core.tower.is_usable():
            return towers
        self._tower = images.weights()
        spellings = {usual_name(name).rpartition(".")[0]: name.rpartition(".")[0] for name in own}
        for name in self._tower.names:
            module, _, last = name.rpartition(".")
            self._loaded[f"{spellings[module]}.{last}"] = name
        # A quantised matrix has several tensors, under the name of its module.
        matrices = tuple(n.removesuffix("weight") for n in self._loaded if n.endswith(".weight"))
        return [name for name in towers if not (name in self._loaded or name.startswith(matrices))]

    def _drafts(self) -> list[Any]:
        """Returns the store of a head that drafts, which can decode its quantised weights."""
        stores = (runner.store for runner in self._core.runners[1:])
        return [store for store in stores if isinstance(store.skeleton, MultiTokenPredictor)]

    def with_others(self, tensors: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Yields the engine's tensors, and then those that are carried over."""
        yield from tensors
        if checkpoint := self._checkpoint:
            yield from ((name, checkpoint.read(name)) for name in self._names)
        for stored, name in self._loaded.items() if self._has_towers else ():
            yield stored, np.array(self._tower.tensor(name), order="C")
        if not any(name.startswith(self._head) for name in self._names):
            for store in self._drafts():
                yield from ((n, store.tensor(n)) for n in store.names if n.startswith(self._head))

    @property
    def stacks(self) -> bool:
        """Whether transformers reads the experts of the written architecture only as stacks."""
        wrapper = self._core.config._wrapper
        return bool(self._has_towers and wrapper and wrapper.model_type == "qwen3_vl_moe")

    def in_transformers(self, name: str) -> str:
        """Returns the name that a tensor has in the architecture which is written."""
        if not (self._has_towers and (wrapper := self._core.config._wrapper)):
            return name
        if name in self._names or name in self._loaded or not name.startswith("model."):
            return name
        return wrapper.text_prefix + name.removeprefix("model.")

    def config(self, text: dict[str, Any]) -> dict[str, Any]:
        """Returns the contents of config.json, given those of the text model alone."""
        if not self._has_towers:
            return text
        source = model_source(self._args)
        fields, read = source.read_json("config.json"), read_config(source, None).hf_config
        before, inner = read.to_dict(), fields.get("text_config") or fields
        for each in fields, inner:
            for name in *CONFIG_FIELDS, "torch_dtype":
                each.pop(name, None)
        for name, value in text.items():
            if name == "rope_parameters" and value != before.get(name):
                old = inner.pop("rope_scaling", None) or inner.get(name) or {}
                inner[name] = {key: its for key, its in old.items() if "mrope" in key} | value
            elif name != "architectures" and value != before.get(name):
                inner[name] = value
        for name in _OUTER_FIELDS:
            if name in text:
                fields[name] = text[name]
                inner.update({name: text[name]} if name in _OUTER_FIELDS[:2] else {})
        return fields

    def copy_processors(self, folder: Path) -> None:
        for name in _PROCESSOR_FILES if self._has_towers else ():
            if path := model_source(self._args).find(name):
                shutil.copyfile(path, folder / name)

    def tokenizer(self, folder: Path) -> Any:
        """Returns the engine's tokenizer, or the one that it skipped.

        If that does not load, any files of it are copied to the folder, and the result is None.
        """
        if self._core.tokenizer is not None:
            return self._core.tokenizer
        args = dataclasses.replace(self._args, skip_tokenizer_init=False, chat_template=None)
        try:
            return load_tokenizer(args, self._core.config)
        except NotFetched as error:
            logger.warning("The copy has no tokenizer: %s", error)
        except (OSError, ValueError):
            source = Path(args.tokenizer or args.model).expanduser()
            for path in (path for pattern in _TOKENIZER_FILES for path in source.glob(pattern)):
                if path.is_file():
                    shutil.copyfile(path, folder / path.name)
        return None
