"""Reads how a sentence-transformers model prepares its texts, and checks its files' keys."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from jaxllm.errors import unsupported
from jaxllm.models.loader.source import Source

GENERAL_FILE = "config_sentence_transformers.json"
# The Transformer module's file. Its first versions named it after the family.
TEXT_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
# For each file, the keys that are applied, checked, or known to change no result.
_UNDERSTOOD = {
    "general": """
        __version__ model_type prompts default_prompt_name similarity_fn_name truncate_dim
        activation_fn keep_in_fp32_modules
    """,
    "Transformer": """
        max_seq_length do_lower_case transformer_task modality_config module_output_name
        processing_kwargs unpad_inputs model_args model_kwargs tokenizer_args processor_kwargs
        config_args config_kwargs
    """,
    "Pooling": """
        embedding_dimension word_embedding_dimension include_prompt pooling_mode
        pooling_mode_cls_token pooling_mode_mean_tokens pooling_mode_max_tokens
        pooling_mode_mean_sqrt_len_tokens pooling_mode_weightedmean_tokens pooling_mode_lasttoken
    """,
    "Dense": """
        in_features out_features bias activation_function use_residual module_input_name
        module_output_name
    """,
    "Normalize": "module_input_name module_output_name",
    "LogitScore": "true_token_id false_token_id module_input_name",
}
_IDLE_LOADING = (
    *("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "device_map"),
    *("add_pooling_layer", "use_safetensors", "low_cpu_mem_usage", "use_cache", "unpad_inputs"),
)
_IDLE_PROCESSING = (
    *("padding", "padding_side", "pad_to_multiple_of", "truncation", "return_tensors"),
    *("return_attention_mask", "restore_suffix"),
)
_OUTPUTS = "last_hidden_state", "logits"


def refuse_unknown_keys(kind: str, filename: str, fields: Mapping[str, Any]) -> None:
    known = _UNDERSTOOD[kind].split()
    for key, value in fields.items():
        # False counts as set, since a switch such as include_prompt is on by default.
        if key not in known and value not in (None, {}, []):
            raise unsupported(key, value, f"If it changes no result, remove it from {filename}.")


@dataclasses.dataclass(frozen=True)
class TextSettings:
    """Holds the settings of the Transformer module, which say how a text is tokenised."""

    filename: str = ""
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    max_seq_length: int | None = None

    @classmethod
    def read(cls, source: Source) -> "TextSettings":
        for filename in TEXT_FILES:
            if fields := source.read_json(filename):
                settings = cls(filename, fields)
                length = (
                    settings._processing().get("max_length")
                    or fields.get("max_seq_length")
                    or settings.tokenizer_options.get("model_max_length")
                    or source.read_json("tokenizer_config.json").get("model_max_length")
                )
                return dataclasses.replace(settings, max_seq_length=length)
            if not source.find("modules.json"):
                break
        return cls()

    @property
    def lower_case(self) -> bool:
        return bool(self.fields.get("do_lower_case"))

    @property
    def tokenizer_options(self) -> dict[str, Any]:
        """Returns keywords for `AutoTokenizer`, except those on what is trusted or fetched."""
        options = self.fields.get("tokenizer_args") or self.fields.get("processor_kwargs") or {}
        own = "trust_remote_code", "token", "cache_dir", "revision", "subfolder", "local_files_only"
        return {key: value for key, value in options.items() if key not in own}

    @property
    def add_special_tokens(self) -> bool:
        return bool(self._processing().get("add_special_tokens", True))

    @property
    def message_format(self) -> str | None:
        """Returns "flat" or "structured" if texts go through the chat template, and else None."""
        message = (self.fields.get("modality_config") or {}).get("message")
        return None if message is None else str(message.get("format", "flat"))

    @property
    def template_options(self) -> dict[str, Any]:
        options = (self.fields.get("processing_kwargs") or {}).get("chat_template") or {}
        return {k: v for k, v in options.items() if k not in (*_IDLE_PROCESSING, "max_length")}

    def _processing(self) -> dict[str, Any]:
        groups = self.fields.get("processing_kwargs") or {}
        return {**(groups.get("text") or {}), **(groups.get("common") or {})}

    def check(self) -> None:
        """Refuses the settings that are understood and cannot be followed."""
        fields = self.fields
        refuse_unknown_keys("Transformer", self.filename, fields)
        self._only("processing_kwargs", self._processing(), ("add_special_tokens", "max_length"))
        for name in "model_args", "model_kwargs", "config_args", "config_kwargs":
            self._only(name, fields.get(name) or {}, _IDLE_LOADING)
        task = fields.get("transformer_task", "feature-extraction")
        if task not in ("feature-extraction", "sequence-classification", "text-generation"):
            raise unsupported("transformer_task", task, "Use an embedding model or a classifier.")
        for modality in "text", "message":
            call = (fields.get("modality_config") or {}).get(modality) or {}
            output = call.get("method_output_name", _OUTPUTS[0])
            if call.get("method", "forward") != "forward" or output not in _OUTPUTS:
                raise unsupported("modality_config", call, f"Its output can be one of {_OUTPUTS}.")

    def _only(self, name: str, options: Mapping[str, Any], allowed: Collection[str]) -> None:
        """Raises if `options` has a key that is not allowed and could change a result."""
        others = {k: v for k, v in options.items() if k not in (*allowed, *_IDLE_PROCESSING)}
        if others:
            way_out = f"Remove it from {self.filename}. hf_overrides can change the configuration."
            raise unsupported(name, others, way_out)
