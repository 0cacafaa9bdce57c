"""Defines the forms that a prompt can take."""

import dataclasses
from typing import Any, NotRequired, TypeAlias, TypedDict

from jaxllm.lora.request import LoRARequest
from jaxllm.pooling_params import PoolingParams
from jaxllm.sampling_params import SamplingParams

__all__ = ["EmbedsPrompt", "EngineCoreRequest", "PromptType", "TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    """Holds a prompt as text."""

    prompt: str
    multi_modal_data: NotRequired[dict[str, Any]]  # {"image": a picture, or a list of them}
    mm_processor_kwargs: NotRequired[dict[str, Any]]
    cache_salt: NotRequired[str]  # Prompts share cached prefixes only under the same salt.


class TokensPrompt(TypedDict):
    """Holds a prompt as token ids."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # Text that is only echoed in the output.
    token_type_ids: NotRequired[list[int]]  # BERT's segment ids.
    multi_modal_data: NotRequired[dict[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]
    cache_salt: NotRequired[str]


class EmbedsPrompt(TypedDict):
    """Holds a prompt as embeddings, for an engine with `enable_prompt_embeds`."""

    prompt_embeds: Any  # [tokens, hidden], from NumPy, JAX or torch.
    # Given together, these put the embeddings of tokens where the mask is true.
    prompt_token_ids: NotRequired[list[int]]
    prompt_is_token_ids: NotRequired[list[bool]]
    prompt: NotRequired[str]  # Text that is only echoed in the output.
    cache_salt: NotRequired[str]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt | EmbedsPrompt


@dataclasses.dataclass(kw_only=True)
class EngineCoreRequest:
    """Holds a request that is already tokenised. It is validated like any other request."""

    request_id: str
    prompt_token_ids: list[int]
    sampling_params: SamplingParams | None = None
    pooling_params: PoolingParams | None = None
    arrival_time: float | None = None
    lora_request: LoRARequest | None = None
    cache_salt: str | None = None
    priority: int = 0
    mm_features: object = None
    data_parallel_rank: int | None = None
