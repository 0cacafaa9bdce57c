"""Functions inside vLLM that its clients call."""

from typing import Any

from jaxllm.engine.chat import template_text
from jaxllm.errors import invalid

__all__ = ["get_tokenizer", "resolve_chat_template"]


def get_tokenizer(
    tokenizer_name: str,
    *,
    tokenizer_mode: str = "auto",
    download_dir: str | None = None,
    **options: Any,
) -> Any:
    """The other keywords go to transformers."""
    from transformers import AutoTokenizer

    if tokenizer_mode not in ("auto", "hf"):
        raise invalid("tokenizer_mode", tokenizer_mode, "be 'auto' or 'hf'")
    return AutoTokenizer.from_pretrained(tokenizer_name, **{"cache_dir": download_dir, **options})


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None, tools: Any = None, *, model_config: Any = None
) -> str | None:
    """The Jinja text that `chat` would use, or None if there is none."""
    if not (chat_template or tokenizer.chat_template):
        return None
    return str(tokenizer.get_chat_template(template_text(tokenizer, chat_template), tools))
