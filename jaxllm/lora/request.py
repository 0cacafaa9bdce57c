"""Which adapter a request uses, under vLLM's name."""

import dataclasses

__all__ = ["LoRARequest"]


@dataclasses.dataclass(frozen=True)
class LoRARequest:
    """Names an adapter. Requests that carry one are refused."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False
