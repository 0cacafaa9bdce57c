"""Defines `LoRARequest`, which selects a request's adapter as in vLLM."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from jaxllm._utils.checks import check_integer, check_switch
from jaxllm.errors import invalid

__all__ = ["LoRARequest"]


@dataclasses.dataclass(frozen=True)
class LoRARequest:
    """Names an adapter in PEFT's format: in a folder, on the Hub, or in memory.

    With neither a path nor tensors, it means the adapter that the engine has under its name and id.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None  # If set, the adapter's base model is not checked.
    load_inplace: bool = False  # Reloads the adapter, replacing any that has this id.
    _: dataclasses.KW_ONLY
    lora_tensors: Mapping[str, Any] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )
    peft_config: Any = dataclasses.field(default=None, repr=False, compare=False)
    lora_local_path: dataclasses.InitVar[str | None] = None  # The older name of `lora_path`.

    def __post_init__(self, lora_local_path: str | None) -> None:
        if not isinstance(path := self.lora_path or lora_local_path or "", str | os.PathLike):
            raise invalid("lora_path", path, "be a folder or a Hugging Face name")
        object.__setattr__(self, "lora_path", os.fspath(path))

    def check(self) -> None:
        """Validates the fields. They may give a path, or tensors and their config, but not both."""
        check_integer("lora_int_id", self.lora_int_id, 1)
        check_switch("load_inplace", self.load_inplace)
        if self.lora_path and self.lora_tensors is not None:
            raise invalid("lora_path", self.lora_path, "be unset with lora_tensors")
        if (self.peft_config is None) != (self.lora_tensors is None):
            raise invalid(
                "peft_config", self.peft_config, "be given with lora_tensors, and only so"
            )

    def without_arrays(self) -> "LoRARequest":
        """Returns an equal request for outputs to hold, which keeps no weights alive."""
        if self.lora_tensors is None:
            return self
        return dataclasses.replace(self, lora_tensors=None, peft_config=None)

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path
