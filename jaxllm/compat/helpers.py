"""Provides the internal functions of vLLM that its clients call."""

import argparse
import gc
import sys
from collections.abc import Sequence
from typing import Any

from jaxllm.engine.text.tokenizer import template_text
from jaxllm.errors import invalid

__all__ = [
    "FlexibleArgumentParser",
    "cleanup_dist_env_and_memory",
    "current_platform",
    "destroy_distributed_environment",
    "destroy_model_parallel",
    "get_chat_template_fallback_path",
    "get_tokenizer",
    "print_embeddings",
    "resolve_chat_template",
]


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Parses arguments, accepting `--max_model_len` for `--max-model-len`."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        def spelled(argument: str) -> str:
            flag, equals, value = argument.partition("=")
            dashed = flag.replace("_", "-")
            return dashed + equals + value if dashed in self._option_string_actions else argument

        given = sys.argv[1:] if args is None else args
        return super().parse_known_args(list(map(spelled, given)), namespace)


def cleanup_dist_env_and_memory(shutdown_ray: bool = False) -> None:
    """Frees the engines that nothing refers to any more. There is no process group to end."""
    gc.collect()
    if shutdown_ray and (ray := sys.modules.get("ray")):
        ray.shutdown()


destroy_model_parallel = destroy_distributed_environment = cleanup_dist_env_and_memory


class _Platform:
    """Answers a script that asks what it runs on."""

    def is_cuda(self) -> bool:
        import jax

        return jax.default_backend() == "gpu"

    def is_cpu(self) -> bool:
        return not self.is_cuda()

    def is_rocm(self) -> bool:
        return False


current_platform = _Platform()


def get_chat_template_fallback_path(model_type: str, tokenizer_name_or_path: str) -> None:
    """Returns None, as vLLM does for a model that it ships no template for. jaxllm ships none."""


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = [*map(str, embeds[:4]), *["..."] * (len(embeds) > 4)]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")


def get_tokenizer(
    tokenizer_name: str,
    *,
    tokenizer_mode: str = "auto",
    download_dir: str | None = None,
    **options: Any,
) -> Any:
    """Loads a tokenizer. Other keywords go to `AutoTokenizer.from_pretrained`."""
    from transformers import AutoTokenizer

    if tokenizer_mode not in ("auto", "hf"):
        raise invalid("tokenizer_mode", tokenizer_mode, "be 'auto' or 'hf'")
    return AutoTokenizer.from_pretrained(tokenizer_name, **{"cache_dir": download_dir, **options})


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None, tools: Any = None, *, model_config: Any = None
) -> str | None:
    """Returns the Jinja template that `chat` would use, or None if there is none."""
    if not (chat_template or tokenizer.chat_template):
        return None
    return str(tokenizer.get_chat_template(template_text(tokenizer, chat_template), tools))
