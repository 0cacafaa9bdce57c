"""Text to tokens, and tokens to text as they come."""

import os
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.models.source import Source
from jaxllm.sampling_params import SamplingParams

_LONGEST_CHARACTER = 4  # In bytes, and so at most in tokens.
_CONTEXT_TOKENS = 16


def load_tokenizer(args: EngineArgs, hf_config: Any) -> Any:
    """Returns transformers' tokenizer, or None with `skip_tokenizer_init`."""
    if args.skip_tokenizer_init:
        return None
    from transformers import AutoTokenizer

    name = os.path.expanduser(args.tokenizer or args.model)
    own = name == args.model
    revision = args.tokenizer_revision or (args.revision if own else None)
    options = Source(name, revision, args.download_dir, args.hf_token).hub_options
    if own:
        options["config"] = hf_config
    problem = f"{name!r} has no usable tokenizer. Pass tokenizer=, or skip_tokenizer_init=True."
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, trust_remote_code=args.trust_remote_code, **options
        )
    except (OSError, ValueError) as error:
        raise ValueError(f"{problem} ({error})") from error
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if not tokenizer.is_fast or tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise ValueError(problem)
    return tokenizer


class Detokenizer:
    """Decodes one sample's tokens as a continuation of its prompt, so a leading space survives."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], params: SamplingParams) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._skip_special = bool(params.skip_special_tokens)
        self._stream = DecodeStream(skip_special_tokens=self._skip_special)
        spaced = params.skip_special_tokens or params.spaces_between_special_tokens
        self._unspaced = {} if spaced else self._backend.get_added_tokens_decoder()
        self._last = -1
        self._prime(prompt)

    def _prime(self, prompt: Sequence[int]) -> None:
        """Reads the prompt's tail, from far enough back to hold some text."""
        tail = list(prompt[-_CONTEXT_TOKENS:])
        if not self._backend.decode(tail, self._skip_special):
            tail = list(prompt)
        # The stream holds back a chunk that ends inside a character, and would return it later.
        for edge in range(len(tail), max(len(tail) - _LONGEST_CHARACTER, 0), -1):
            if not self._backend.decode(tail[:edge], self._skip_special).endswith("\ufffd"):
                self._stream.step(self._backend, tail[:edge])
                if tail[edge:]:
                    self._stream.step(self._backend, tail[edge:])
                return

    def step(self, token: int) -> str:
        """The text that this token completes; empty in the middle of a character."""
        try:
            piece: str = self._stream.step(self._backend, token) or ""
        except Exception:  # tokenizers raises no narrower type.
            # Invalid bytes changed text that was already returned. Go on from this token.
            self._stream = DecodeStream(skip_special_tokens=self._skip_special)
            piece = self._stream.step(self._backend, token) or ""
        if token in self._unspaced and self._last in self._unspaced:
            piece = self._unspaced[token].content
        self._last = token
        return piece
