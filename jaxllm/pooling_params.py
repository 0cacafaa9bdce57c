"""Options for pooling requests, under vLLM's name."""

import dataclasses

__all__ = ["PoolingParams"]


@dataclasses.dataclass(kw_only=True)
class PoolingParams:
    """How to read a prompt's hidden states. Requests that carry this are refused."""

    use_activation: bool | None = None
    dimensions: int | None = None
    task: str | None = None
    step_tag_id: int | None = None
    returned_token_ids: list[int] | None = None
