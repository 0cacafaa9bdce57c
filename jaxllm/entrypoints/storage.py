"""Writes an engine's model as a snapshot or for transformers, and adapters for PEFT."""

import contextlib
import copy
import dataclasses
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from jaxllm._utils.files import flush
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.core import EngineCore
from jaxllm.engine.startup.model_config import SAVED_SETTINGS
from jaxllm.engine.text.tokenizer import template_text
from jaxllm.entrypoints.carried import Carried
from jaxllm.errors import VLLMValidationError
from jaxllm.lora import files
from jaxllm.lora.request import LoRARequest
from jaxllm.models.formats import Int8
from jaxllm.models.loader import label_tokens, pooling, snapshots
from jaxllm.models.loader.config import SETTINGS_FIELD
from jaxllm.models.loader.orbax_weights import write_weights
from jaxllm.models.loader.quantisation import saved
from jaxllm.models.loader.quantisation.methods import CONFIG_FIELDS
from jaxllm.models.loader.source import NotFetched
from jaxllm.models.multimodal import WRAPPERS
from jaxllm.models.registry import architecture_of

logger = logging.getLogger(__name__)

Folder = str | os.PathLike[str]

_BYTES_A_SHARD = 2**31
_CONFIGS = "config.json", "adapter_config.json"


def save(core: EngineCore, folder: Folder) -> None:
    """Writes the model as a snapshot, which replaces any earlier one once it is complete."""
    folder, store = Path(folder).expanduser().resolve(), core.model_runner.store
    with _naming_failures(folder), snapshots.replacing(folder) as snapshot:
        carried = Carried(core)
        if formats := store.quantised_formats():
            method = core.config._method
            int8_tables = isinstance(store.skeleton.head.table.format, Int8)
            names = method.names if method else [str(core.args.quantization)]
            layout = saved.config_of(formats, names, int8_tables=int8_tables)
            _write_description(core, carried, snapshot, layout)
            tensors = saved.tensors_of(store.tensors(packed=True))
            _write_safetensors(carried.with_others(tensors), snapshot)
            for path in snapshot.glob("*.safetensors"):
                shutil.copymode(snapshot / "config.json", path)
        else:
            write_weights(snapshot, dict(carried.with_others(store.tensors())))
            _write_description(core, carried, snapshot)
    if Path(core.origin.model).parent == folder:
        core.origin = dataclasses.replace(core.origin, model=str(snapshots.current(folder)))
        core.tower.follow(core.origin)


def export(core: EngineCore, folder: Folder) -> None:
    """Writes the model as safetensors, with its configuration and tokenizer, for transformers."""
    with _creating(folder) as draft:
        carried = Carried(core)
        tensors = carried.with_others(core.model_runner.store.tensors(stacked=carried.stacks))
        _write_safetensors(((carried.in_transformers(n), each) for n, each in tensors), draft)
        _write_description(core, carried, draft)


def export_lora(core: EngineCore, lora_request: LoRARequest, folder: Folder) -> None:
    """Writes an adapter in PEFT's format, with the task type that suits the base model."""
    adapter = core.input_processor.library().get(lora_request)
    model = core.model_runner.store.skeleton
    name = architecture_of(model, core.config.hf_config.architectures)
    bare = name.endswith("Model") and not name.endswith("LMHeadModel")
    if model.classifier:
        task = "TOKEN_CLS" if model.classifier.per_token else "SEQ_CLS"
    else:
        task = "FEATURE_EXTRACTION" if bare else "CAUSAL_LM"
    wrapper = core.config._wrapper
    prefix = wrapper.text_prefix if wrapper else "" if bare else model.base_prefix
    loader: dict[str, Any] = {}
    if wrapper and task == "CAUSAL_LM":
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        # For that task, PEFT builds the whole model, only its text model, or fails.
        if (built := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(wrapper.model_type)) is None:
            whole = next(name for name, each in WRAPPERS.items() if each == wrapper)
            loader["auto_mapping"] = {"base_model_class": whole, "parent_library": "transformers"}
            loader["task_type"] = None
        elif built.endswith("ForCausalLM"):
            prefix = model.base_prefix
    base = core.config.model
    base = str(Path(base).resolve()) if Path(base).is_dir() else base
    with _creating(folder, replaces=files.NAMES) as draft:
        origin = {"base_model_name_or_path": base, "task_type": task, **loader}
        files.write(adapter, draft, (model.base_prefix, prefix), origin)


def _write_safetensors(tensors: Iterable[tuple[str, Any]], folder: Path) -> None:
    names: dict[str, str] = {}
    for number, shard in enumerate(_shards(tensors), 1):
        name = f"model-{number:05}.safetensors"
        save_file(shard, folder / name, metadata={"format": "pt"})
        names |= dict.fromkeys(shard, name)
    if number == 1:
        (folder / name).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {}, "weight_map": names}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards(tensors: Iterable[tuple[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yields the tensors by name, in groups that each fill one safetensors file."""
    shard: dict[str, Any] = {}
    size = 0
    for name, tensor in tensors:
        if size and size + tensor.nbytes > _BYTES_A_SHARD:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor, size + tensor.nbytes
    yield shard


@contextlib.contextmanager
def _creating(given: Folder, replaces: Iterable[str] = ()) -> Iterator[Path]:
    """Yields a draft folder, whose files move into the given folder once all are written.

    The given folder must be new, or hold no files but those that `replaces` names. The
    configuration moves last.
    """
    folder = Path(given).expanduser()
    if folder.exists() and (folder.is_file() or {p.name for p in folder.iterdir()} - {*replaces}):
        raise FileExistsError(f"{folder} is not empty. Export to a new or an empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with _naming_failures(folder), tempfile.TemporaryDirectory(prefix="draft-", dir=folder) as name:
        yield Path(name)
        flush(*Path(name).rglob("*"))
        paths = sorted(Path(name).iterdir(), key=lambda path: path.name in _CONFIGS)
        for path in paths:
            if path.is_file():
                shutil.copymode(paths[-1], path)  # safetensors makes its files private.
            path.rename(folder / path.name)


@contextlib.contextmanager
def _naming_failures(folder: Path) -> Iterator[None]:
    """Returns a context that turns a failed write into an `OSError` that names the folder.

    Orbax, safetensors and tokenizers report the system's errors in types of their own.
    """
    try:
        yield
    except (VLLMValidationError, FileExistsError, NotFetched, RuntimeError):  # These say enough.
        raise
    except Exception as error:
        problem = f"Could not write {folder} ({error})"
        raise OSError(f"{problem}. Mend that, or choose another folder.") from error


def _write_description(
    core: EngineCore, carried: Carried, folder: Path, quantization_config: Any = None
) -> None:
    """Writes every file of the model but the weights, with the engine's overrides applied."""
    model, config = core.model_runner.store.skeleton, copy.deepcopy(core.config.hf_config)
    config.dtype = core.config.dtype
    for field in CONFIG_FIELDS:  # The tensors are no longer in the checkpoint's own layout.
        vars(config).pop(field, None)
    label_tokens.forget(config)
    if quantization_config:
        config.quantization_config = quantization_config
    config.architectures = [architecture_of(model, config.architectures)]
    if model.generates:
        config.tie_word_embeddings = model.lm_head is None
    usual, own = EngineArgs(core.args.model), {}
    for name in SAVED_SETTINGS:
        if (value := getattr(core.args, name)) != getattr(usual, name):
            fields = value if isinstance(value, Mapping) else vars(value)
            own[name] = {key: its for key, its in fields.items() if its is not None}
    vars(config).update({SETTINGS_FIELD: own} if own else {})
    described = carried.config(json.loads(config.to_json_string()))
    (folder / "config.json").write_text(json.dumps(described, indent=2))
    carried.copy_processors(folder)
    if core.generation.fields:
        (folder / "generation_config.json").write_text(json.dumps(core.generation.fields, indent=2))
    if (tokenizer := carried.tokenizer(folder)) is not None:
        tokenizer.save_pretrained(folder)
        if core.args.chat_template:
            text = tokenizer.get_chat_template(template_text(tokenizer, core.args.chat_template))
            (folder / "chat_template.jinja").write_text(text, encoding="utf-8")
            shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    try:
        pooling.copy_files(core.input_processor.source, folder)
        if model.classifier:
            pooling.drop_logit_score(folder)
    except NotFetched as error:  # The weights may be hours of training, so they are kept.
        logger.warning("Any files of sentence-transformers are missing from the copy: %s", error)
