"""Reads a checkpoint's pooling settings: sentence-transformers' modules, and its activation."""

import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm.errors import unsupported
from jaxllm.models.loader.checkpoints import Checkpoint
from jaxllm.models.loader.sentence_transformers import (
    GENERAL_FILE,
    TEXT_FILES,
    TextSettings,
    refuse_unknown_keys,
)
from jaxllm.models.loader.source import Source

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
    """Holds one Dense module of sentence-transformers, which is applied on the host."""

    weight: Floats  # [out, in]
    bias: Floats | None  # [out]
    tanh: bool

    def __call__(self, x: Floats) -> Floats:
        """Maps x [..., in] to [..., out]."""
        y = x @ self.weight.T + (0 if self.bias is None else self.bias)
        return np.asarray(np.tanh(y) if self.tanh else y, np.float32)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Holds the modules that follow the transformer in modules.json, and their settings."""

    modes: tuple[str, ...] = ()  # The modes of the Pooling module.
    dense: tuple[Dense, ...] = ()
    normalises: bool = True
    general: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # From GENERAL_FILE.
    text: TextSettings = dataclasses.field(default_factory=TextSettings)
    pools_prompt: bool = True  # Whether the tokens of a saved prompt count in the pooling.
    label_ids: tuple[int, ...] = ()  # As `read_label_ids` gives them.

    @classmethod
    def read(cls, source: Source) -> "Pipeline":
        """Reads and checks a model's pipeline. A model without modules.json gets the defaults."""
        if not (modules := _modules(source)):
            return cls()
        general, text = source.read_json(GENERAL_FILE), TextSettings.read(source)
        refuse_unknown_keys("general", GENERAL_FILE, general)
        text.check()
        pipeline = cls(general=general, text=text)
        if (kinds := [kind for kind, _ in modules]) == ["Transformer"]:
            return pipeline
        if label_ids := read_label_ids(source):
            return dataclasses.replace(pipeline, label_ids=label_ids)
        if text.fields.get("transformer_task") == "text-generation":
            raise unsupported("modules.json", kinds, "A LogitScore must follow a language model.")
        normalises = kinds[-1:] == ["Normalize"]
        dense = modules[2 : len(modules) - normalises]
        if kinds[:2] != ["Transformer", "Pooling"] or any(kind != "Dense" for kind, _ in dense):
            rule = "They can be Transformer, Pooling, any number of Dense, then Normalize."
            raise unsupported("modules.json", kinds, rule)
        if normalises and source.is_at_hand(_within(modules[-1][1], "config.json")):
            _module_config(source, *modules[-1])
        pooling = _module_config(source, *modules[1])
        flags = [k.removeprefix("pooling_mode_") for k, v in pooling.items() if _is_flag(k, v)]
        modes = pooling.get("pooling_mode") or flags
        modes = (modes,) if isinstance(modes, str) else tuple(modes)
        layers = tuple(_dense(source, folder) for _, folder in dense)
        pools_prompt = bool(pooling.get("include_prompt", True))
        return cls(modes, layers, normalises, general, text, pools_prompt)

    @property
    def default_prompt(self) -> str | None:
        return (self.general.get("prompts") or {}).get(self.general.get("default_prompt_name"))

    @property
    def scores_pairs(self) -> bool:
        """Returns whether this is a cross-encoder scored by Dense modules, not by a classifier."""
        return self.general.get("model_type") == "CrossEncoder" and bool(self.modes)

    def pooling_type(self) -> str | None:
        """Returns vLLM's name for the pooling mode, or None if there is no Pooling module."""
        if self.modes[1:] or not _MODES.keys() >= set(self.modes):
            way_out = "It can be one of cls, mean and lasttoken. pooler_config overrides it."
            raise unsupported("pooling_mode", list(self.modes), way_out)
        return _MODES[self.modes[0]] if self.modes else None


def read_label_ids(source: Source) -> tuple[int, ...]:
    """Returns the tokens of a reranker's LogitScore module: any for "no", then that for "yes"."""
    modules = _modules(source)
    if [kind for kind, _ in modules] != ["Transformer", "LogitScore"]:
        return ()
    config = source.read_json(name := _within(modules[1][1], "config.json"), required=True)
    refuse_unknown_keys("LogitScore", name, config)
    no = config.get("false_token_id")
    yes: Any = config.get("true_token_id")
    return (yes,) if no is None else (no, yes)


def _modules(source: Source) -> list[tuple[str, str]]:
    """Returns the class name and the folder of each module in modules.json."""
    if not (path := source.find("modules.json")):
        return []
    try:
        return [(m["type"].split(".")[-1], m["path"]) for m in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{path} is not a list of modules. Download it again.") from error


def copy_files(source: Source, folder: Path) -> None:
    """Copies all the files that this module reads. If one cannot be fetched, it copies none."""
    names = ["modules.json", GENERAL_FILE]
    with contextlib.suppress(ValueError):  # Reading the copy reports it.
        names.append(TextSettings.read(source).filename)
        for kind, part in _modules(source)[1:]:
            own = ["config.json", *["model.safetensors"] * (kind == "Dense")]
            if kind != "Normalize" or source.is_at_hand(_within(part, own[0])):
                names += [_within(part, name) for name in own]
    for name, path in {name: source.find(name) for name in names if name}.items():
        if path:
            (folder / name).parent.mkdir(exist_ok=True, parents=True)
            shutil.copyfile(path, folder / name)


def drop_logit_score(folder: Path) -> None:
    """Rewrites the copied files of a reranker that has become a classifier, if it was one."""
    if not read_label_ids(source := Source(str(folder))):
        return
    text, path = TextSettings.read(source), folder / "modules.json"
    path.write_text(json.dumps(json.loads(path.read_bytes())[:1], indent=2))
    task = {"transformer_task": "sequence-classification", "module_output_name": "scores"}
    (folder / (text.filename or TEXT_FILES[0])).write_text(json.dumps({**text.fields, **task}))


def lasting(source: Source) -> Source:
    """Returns a source of the pooling files that stays valid if a later save prunes the folder.

    A local folder's files are copied to a temporary one, which lives as long as the result.
    """
    if not Path(source.name).is_dir():
        return source
    if not any(map(source.find, ("modules.json", GENERAL_FILE, *TEXT_FILES))):
        return _Empty(source.name)
    copy = dataclasses.replace(source, name=tempfile.mkdtemp(prefix="jaxllm-"))
    weakref.finalize(copy, _remove, copy.name, os.getpid())
    copy_files(source, Path(copy.name))
    return copy


class _Empty(Source):
    """Stands for a folder that has no pooling files, without reading it again."""

    def find(self, filename: str) -> None:
        return None


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A fork that exits must leave it to its parent.
        shutil.rmtree(folder, ignore_errors=True)


def _module_config(source: Source, kind: str, folder: str) -> dict[str, Any]:
    config = source.read_json(name := _within(folder, "config.json"), required=True)
    refuse_unknown_keys(kind, name, config)
    for key in "module_input_name", "module_output_name":
        if config.get(key) not in (None, "sentence_embedding", "scores"):
            raise unsupported(key, config[key], f"{kind} can change only the pooled vector.")
    return config


def _is_flag(key: str, value: Any) -> bool:
    return key.startswith("pooling_mode_") and bool(value)


def _within(folder: str, name: str) -> str:
    """Joins a module's folder and a file's name, and refuses a path that leaves the model."""
    path = PurePosixPath(folder, name)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"modules.json points outside the model, to {folder!r}.")
    return str(path)


def _dense(source: Source, folder: str) -> Dense:
    config = _module_config(source, "Dense", folder)
    activation = str(config.get("activation_function", "Tanh")).split(".")[-1]
    if activation not in ("Tanh", "Identity"):
        raise unsupported("activation_function", activation, "It can be Tanh or Identity.")
    if config.get("use_residual"):
        raise unsupported("use_residual", True, "Use a model without it.")
    tensors = Checkpoint([source.require(_within(folder, "model.safetensors"))], "")
    tensors.check("linear.weight", (config["out_features"], config["in_features"]))
    bias = tensors.read("linear.bias").astype(np.float32) if "linear.bias" in tensors else None
    return Dense(tensors.read("linear.weight").astype(np.float32), bias, activation == "Tanh")


def class_activation(source: Source, hf_config: Any) -> str | None:
    """Returns torch's name for the function that turns a classifier's logits into its result.

    None stands for a sigmoid of one label, or a softmax of several.
    """
    named = (
        source.read_json(GENERAL_FILE).get("activation_fn")
        or (getattr(hf_config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(hf_config, "sbert_ce_default_activation_function", None)
    )
    if named:
        if (name := str(named).split(".")[-1]) not in ("Identity", "Sigmoid", "Softmax", "Tanh"):
            raise unsupported("activation_fn", named, "It can be Identity, Sigmoid, Softmax, Tanh.")
        return name
    if hf_config.problem_type == "regression":
        return "Identity"
    return "Sigmoid" if hf_config.problem_type == "multi_label_classification" else None
