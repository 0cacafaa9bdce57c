"""What a checkpoint says about pooling: sentence-transformers' modules, and its activation."""

import contextlib
import dataclasses
import json
import logging
import shutil
import tempfile
import weakref
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.errors import unsupported
from jaxllm.models.checkpoints import Checkpoint
from jaxllm.models.source import Source

logger = logging.getLogger(__name__)

Floats = NDArray[np.float32]

_MODES = {
    "cls": "CLS",
    "cls_token": "CLS",
    "mean": "MEAN",
    "mean_tokens": "MEAN",
    "lasttoken": "LAST",
}


@dataclasses.dataclass(frozen=True)
class Dense:
    weight: Floats  # [out, in]
    bias: Floats | None  # [out]
    tanh: bool

    def __call__(self, x: Floats) -> Floats:
        """[..., in] to [..., out]."""
        y = x @ self.weight.T + (0 if self.bias is None else self.bias)
        return np.asarray(np.tanh(y) if self.tanh else y, np.float32)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """What follows the transformer in modules.json."""

    modes: tuple[str, ...] = ()  # Of its Pooling module.
    dense: tuple[Dense, ...] = ()
    normalises: bool = True

    @classmethod
    def read(cls, source: Source) -> "Pipeline":
        modules = _modules(source)
        if (kinds := [kind for kind, _ in modules]) in ([], ["Transformer"]):
            return cls()
        normalises = kinds[-1:] == ["Normalize"]
        dense = modules[2 : len(modules) - normalises]
        if kinds[:2] != ["Transformer", "Pooling"] or any(kind != "Dense" for kind, _ in dense):
            rule = "They can be Transformer, Pooling, any number of Dense, then Normalize."
            raise unsupported("modules.json", kinds, rule)
        general = source.read_json("config_sentence_transformers.json")
        if prompt := (general.get("prompts") or {}).get(general.get("default_prompt_name")):
            logger.warning("sentence-transformers puts %r before each text. Do so too.", prompt)
        pooling = source.read_json(_within(modules[1][1], "config.json"), required=True)
        flags = [k.removeprefix("pooling_mode_") for k, v in pooling.items() if _is_flag(k, v)]
        modes = pooling.get("pooling_mode") or flags
        return cls(
            (modes,) if isinstance(modes, str) else tuple(modes),
            tuple(_dense(source, folder) for _, folder in dense),
            normalises,
        )

    def pooling_type(self) -> str | None:
        if self.modes[1:] or not _MODES.keys() >= set(self.modes):
            way_out = "It can be one of cls, mean and lasttoken. pooler_config overrides it."
            raise unsupported("pooling_mode", list(self.modes), way_out)
        return _MODES[self.modes[0]] if self.modes else None


def _modules(source: Source) -> list[tuple[str, str]]:
    """The class and the folder of each."""
    if not (path := source.find("modules.json")):
        return []
    try:
        return [(m["type"].split(".")[-1], m["path"]) for m in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{path} is not a list of modules. Download it again.") from error


def copy_files(source: Source, folder: Path) -> None:
    """All that this module may read."""
    names = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
    with contextlib.suppress(ValueError):  # Reading the copy reports it.
        parts = [part for _, part in _modules(source) if PurePosixPath(part).parts]
        names += [_within(p, name) for p in parts for name in ("config.json", "model.safetensors")]
    for name in names:
        if path := source.find(name):
            (folder / name).parent.mkdir(exist_ok=True, parents=True)
            shutil.copyfile(path, folder / name)


def lasting(source: Source) -> Source:
    """A source of this module's files that outlives a local folder, which a later save prunes."""
    if not Path(source.name).is_dir():
        return source
    copy = dataclasses.replace(source, name=tempfile.mkdtemp(prefix="jaxllm-"))
    weakref.finalize(copy, shutil.rmtree, copy.name, ignore_errors=True)
    copy_files(source, Path(copy.name))
    return copy


def _is_flag(key: str, value: Any) -> bool:
    return key.startswith("pooling_mode_") and bool(value)


def _within(folder: str, name: str) -> str:
    path = PurePosixPath(folder, name)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"modules.json points outside the model, to {folder!r}.")
    return str(path)


def _dense(source: Source, folder: str) -> Dense:
    config = source.read_json(_within(folder, "config.json"), required=True)
    activation = str(config.get("activation_function", "Tanh")).split(".")[-1]
    if activation not in ("Tanh", "Identity"):
        raise unsupported("activation_function", activation, "It can be Tanh or Identity.")
    if config.get("use_residual"):
        raise unsupported("use_residual", True, "Use a model without it.")
    tensors = Checkpoint([source.require(_within(folder, "model.safetensors"))], "")
    tensors.check("linear.weight", (config["out_features"], config["in_features"]))
    bias = tensors.read("linear.bias").astype(np.float32) if "linear.bias" in tensors else None
    return Dense(tensors.read("linear.weight").astype(np.float32), bias, activation == "Tanh")


def text_settings(source: Source) -> dict[str, Any]:
    """sentence-transformers' `max_seq_length` and `do_lower_case`, if the model sets them."""
    settings = source.read_json("sentence_bert_config.json")
    if settings and not settings.get("max_seq_length"):  # Newer versions leave it to the tokenizer.
        settings["max_seq_length"] = source.read_json("tokenizer_config.json").get(
            "model_max_length"
        )
    return settings


def class_activation(source: Source, hf_config: Any) -> str:
    """The name in torch of what turns a classifier's logits into its result."""
    named = (
        source.read_json("config_sentence_transformers.json").get("activation_fn")
        or (getattr(hf_config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(hf_config, "sbert_ce_default_activation_function", None)
    )
    if named:
        if (name := str(named).split(".")[-1]) not in ("Identity", "Sigmoid", "Softmax", "Tanh"):
            raise unsupported("activation_fn", named, "It can be Identity, Sigmoid, Softmax, Tanh.")
        return name
    if hf_config.problem_type == "regression":
        return "Identity"
    several = hf_config.problem_type == "multi_label_classification"
    return "Sigmoid" if several or hf_config.num_labels == 1 else "Softmax"
