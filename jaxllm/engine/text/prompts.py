"""Parses a prompt in any of its forms, and turns it into checked token ids."""

import dataclasses
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm._utils import request_limits
from jaxllm._utils.checks import as_list, check_length, check_size, is_integer
from jaxllm.errors import VLLMValidationError, invalid, unsupported
from jaxllm.scheduler.images import PromptImages
from jaxllm.scheduler.sequence import Ints

_KEYS = (
    "prompt",
    "prompt_token_ids",
    "cache_salt",
    "token_type_ids",
    "prompt_embeds",
    "prompt_is_token_ids",
    "multi_modal_data",
    "mm_processor_kwargs",
)
_IDLE_KEYS = "type", "multi_modal_uuids"  # A picture is always known by its content.
_OPTIONS = (
    "add_special_tokens",
    "truncate_prompt_tokens",
    "truncation_side",
    "truncation",
    "max_length",
)
_LONG_TEXT = 2**18  # In characters. A tokenizer takes about 250 bytes of memory for each.
_TOKENS_AT_A_CUT = 1024  # Cutting a text short adds fewer tokens than this.


@dataclasses.dataclass(frozen=True)
class Media:
    """Holds a prompt's pictures on their way through `PictureIntake`."""

    data: Any  # The unchecked `multi_modal_data`,
    options: Any = None  # and the unchecked `mm_processor_kwargs`.
    # Once their checks have begun: each one's future and name, the given text, and the processor.
    checks: list[tuple[Any, str]] | None = None
    text: str | None = None
    processor: Any = None
    planned: list[Any] | None = None  # Once the prompt has room for them: each with its layout.


@dataclasses.dataclass(slots=True)
class Prompt:
    """Holds the fields of one prompt, whichever form the caller gave it in."""

    text: str | None
    ids: Any  # The unchecked token ids, or None until the text is tokenised.
    cache_salt: str | None = None
    segments: Any = None  # The unchecked token types.
    second_text: str | None = None  # The second text of a pair, for a cross-encoder.
    embeds: Any = None  # The unchecked embeddings,
    is_token: Any = None  # and the unchecked mask of where the ids count in their place.
    media: Media | None = None
    images: PromptImages | None = None  # Where its pictures lie, once the ids are final.
    pair_template: str | None = None  # The chat template that joins the two texts, if one is given.

    @classmethod
    def parse(cls, prompt: Any) -> "Prompt":
        """Returns the prompt for a string, a list of token ids or one of vLLM's prompt dicts."""
        if isinstance(prompt, Prompt):
            return prompt
        first = prompt[0] if isinstance(prompt, list | tuple) and prompt else prompt
        if isinstance(first, Mapping) and "role" in first:
            raise VLLMValidationError(
                "This is a conversation, and not a prompt. Pass it to chat(), or render it with "
                "llm.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True, "
                "return_dict=False).",
                parameter="prompt",
                in_json="This is a conversation, and not a prompt. Send it as 'messages'.",
            )
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        elif isinstance(prompt, list | tuple) or getattr(prompt, "ndim", 0) == 1:
            prompt = {"prompt_token_ids": prompt}
        elif not isinstance(prompt, Mapping):
            kind = type(prompt).__name__
            raise TypeError(f"A prompt is a string, a list of token ids or a dict, not {kind}.")
        for key, value in prompt.items():
            if key not in _KEYS and key not in _IDLE_KEYS and value is not None:
                raise unsupported(key, value, f"A prompt's keys are {', '.join(_KEYS)}.")
        text, ids, salt, segments, embeds, is_token, data, options = map(prompt.get, _KEYS)
        if text is None and ids is None and embeds is None:
            raise TypeError("A prompt dict needs 'prompt', 'prompt_token_ids' or 'prompt_embeds'.")
        if embeds is None and is_token is not None:
            raise TypeError("'prompt_is_token_ids' needs 'prompt_embeds'.")
        if not (isinstance(text, str | None) and isinstance(salt, str | None)):
            raise TypeError("'prompt' and 'cache_salt' must be strings.")
        if ids is None and text:
            _check_text(text)
        if isinstance(ids, Sized) and getattr(ids, "ndim", None) != 0:
            check_size("prompt", len(ids), request_limits.PROMPT_TOKENS, "tokens")
        if ids is None and segments is not None:
            raise TypeError("'token_type_ids' needs 'prompt_token_ids'.")
        media = None if data is None else Media(data, options)
        return cls(text, ids, salt, segments, None, embeds, is_token, media)

    def refuse_embeds(self, method: str) -> None:
        if self.embeds is not None:
            raise unsupported("prompt_embeds", "…", f"{method}() takes text or token ids.")

    def refuse_pictures(self, what: str) -> None:
        if self.media:
            raise unsupported("multi_modal_data", "…", f"{what} takes text or token ids.")


def _check_text(text: str) -> None:
    """Refuses a text that is too large, or that cannot be encoded as UTF-8."""
    try:
        size = len(text[: request_limits.PROMPT_BYTES + 1].encode())
    except UnicodeEncodeError as error:
        message = f"The prompt has a lone surrogate at character {error.start}. Remove it."
        raise VLLMValidationError(message, parameter="prompt") from None
    check_size("prompt", size, request_limits.PROMPT_BYTES, "bytes")


@dataclasses.dataclass(frozen=True)
class Tokenization:
    """Says how prompts are tokenised and truncated, following vLLM's `tokenization_kwargs`."""

    add_special_tokens: bool = True
    keep: int | None = None  # The most tokens to keep, or -1 for as many as the model takes.
    side: str | None = None  # The side that truncation cuts.
    spares_special: bool = False  # If true, truncating a text keeps its special tokens.

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None) -> "Tokenization":
        if not isinstance(options, Mapping | None):
            raise invalid("tokenization_kwargs", options, "be a dict")
        options = {key: value for key, value in (options or {}).items() if value is not None}
        for key in options.keys() - _OPTIONS:
            raise unsupported(
                key, options[key], f"tokenization_kwargs takes {', '.join(_OPTIONS)}."
            )
        for key in ("truncate_prompt_tokens", "max_length"):
            check_length(key, options.get(key), 1)
        keep, side = options.get("truncate_prompt_tokens"), options.get("truncation_side")
        if keep is None and options.get("truncation") not in (None, False, "do_not_truncate"):
            keep = options.get("max_length", -1)
        elif keep is None and "max_length" in options:
            raise invalid("truncation", options.get("truncation"), "be True to use max_length")
        if side not in (None, "left", "right"):
            raise invalid("truncation_side", side, "be 'left' or 'right'")
        return cls(bool(options.get("add_special_tokens", True)), keep, side)

    def settled(self, keep: int | None, longest: int, *, pools: bool) -> "Tokenization":
        """Returns a copy with its length and its side decided for one kind of request.

        `keep` overrides `self.keep`, and a length of -1 becomes `longest`. By default, pooling cuts
        on the right and everything else on the left. Only pooling spares the special tokens.
        """
        keep = self.keep if keep is None else keep
        side = self.side or ("right" if pools else "left")
        keep = longest if keep == -1 else keep and min(keep, request_limits.PROMPT_TOKENS)
        return Tokenization(self.add_special_tokens, keep, side, pools)

    def cut(self, ids: NDArray[Any]) -> NDArray[Any]:
        """Truncates an array [tokens, ...] to at most `keep` entries."""
        if self.keep is None:
            return ids
        return ids[-self.keep :] if self.side == "left" else ids[: self.keep]


def too_long(
    length: int | str, context: int, spare: int = 1, max_tokens: int | None = None
) -> VLLMValidationError:
    """Returns the error for a prompt past the context, in the words that clients look for.

    A prompt must leave `spare` tokens free. The advice leaves room for `max_tokens`.
    """
    problem = f"This model's maximum context length is {context} tokens. The prompt has {length}"
    problem += " tokens, and the output needs room too." if spare > 0 else " tokens."
    keep = max(context - (max_tokens or context // 4), context // 4, 1) if spare > 0 else -1
    return VLLMValidationError(
        f"{problem} Shorten it, raise max_model_len (and the cache's capacity with it), or pass "
        f"tokenization_kwargs={{'truncate_prompt_tokens': {keep}}}.",
        parameter="prompt",
        value=length,
        code="context_length_exceeded",
        in_json=f'{problem} Shorten it, or add "truncate_prompt_tokens": {keep}.',
    )


def plainly_longer(tokenizer: Any, text: str, tokens: int) -> bool:
    """Returns whether the start of a very long text already has more than `tokens` tokens.

    This lets the engine refuse the text without tokenising all of it.
    """
    return len(_enough_of(tokenizer, text, tokens, "right")) < len(text)


def _enough_of(tokenizer: Any, text: str, tokens: int, side: str | None) -> str:
    """Cuts a very long text on one side, and leaves well over `tokens` tokens."""
    size = _LONG_TEXT
    while size < len(text):
        part = text[-size:] if side == "left" else text[:size]
        ids = tokenizer.encode(part, add_special_tokens=False, verbose=False)
        if len(ids) > tokens + _TOKENS_AT_A_CUT:
            return part
        size *= 4
    return text


def tokenise(tokenizer: Any, texts: list[tuple[Prompt, Tokenization]], *, segments: bool) -> None:
    """Tokenises texts in batches, and stores the ids in their prompts.

    With `segments`, pairs of texts also get their token types, if the tokenizer has them.
    """
    groups: dict[tuple[Tokenization, bool], list[Prompt]] = {}
    for prompt, tokenization in texts:
        groups.setdefault((tokenization, prompt.second_text is not None), []).append(prompt)
    for (tokenization, paired), prompts in groups.items():
        typed = segments and paired and "token_type_ids" in tokenizer.model_input_names
        rows = [[str(p.text), str(p.second_text)][: 1 + paired] for p in prompts]
        if keep := tokenization.keep:
            rows = [[_enough_of(tokenizer, t, keep, tokenization.side) for t in r] for r in rows]
        encoded = tokenizer(
            *map(list, zip(*rows, strict=True)),
            add_special_tokens=tokenization.add_special_tokens,
            return_attention_mask=False,
            return_token_type_ids=typed,
            verbose=False,
        )
        for number, (prompt, row) in enumerate(zip(prompts, rows, strict=True)):
            prompt.ids = encoded["input_ids"][number]
            types = encoded["token_type_ids"][number] if typed else None
            if keep and tokenization.spares_special and len(prompt.ids) > keep:
                prompt.ids, types = _cut_inside(tokenizer.backend_tokenizer, row, tokenization)
            prompt.segments = types if typed else prompt.segments


def _cut_inside(backend: Any, texts: list[str], rule: Tokenization) -> tuple[list[int], list[int]]:
    """Truncates a text or a pair, the longer text first, and then adds the special tokens.

    The tokenizer's own truncation is a setting, which would cut the texts of other threads too.
    """
    special = rule.add_special_tokens and backend.num_special_tokens_to_add(len(texts) > 1)
    room = max((rule.keep or 0) - special, 0)
    parts = backend.encode_batch(texts, add_special_tokens=False)
    for later, part in zip(range(len(parts), 0, -1), sorted(parts, key=len), strict=True):
        part.truncate(room // later, direction=rule.side)
        room -= len(part)
    whole = backend.post_process(*parts, add_special_tokens=rule.add_special_tokens)
    return whole.ids, whole.type_ids


def checked_segments(segments: Any, length: int, kinds: int) -> Ints:
    """Checks `token_type_ids` against a model with `kinds` types. Returns a copy, [tokens]."""
    if not kinds:
        raise unsupported("token_type_ids", segments, "This model has no token types.")
    listed = as_list("token_type_ids", segments)
    if len(listed) != length or not all(is_integer(kind) and 0 <= kind < kinds for kind in listed):
        raise invalid("token_type_ids", segments, f"hold an integer below {kinds} for each token")
    return np.array(listed, np.int32)


def checked_ids(ids: Any, vocab_size: int) -> Ints:
    """Checks that token ids are integers within the vocabulary. Returns a copy, [tokens]."""
    try:
        array = np.asarray(ids)
    except ValueError:  # The lists are ragged.
        array = np.array(None)
    if array.shape == (0,):
        message = "The prompt is empty. It needs at least one token."
        raise VLLMValidationError(message, parameter="prompt")
    huge = array.dtype == object and array.ndim == 1 and all(type(i) is int for i in array)
    if not huge and (array.ndim != 1 or array.dtype.kind not in "iu"):
        raise TypeError("prompt_token_ids must be a flat list of integers.")
    lowest = array.min()
    # Among integers, NumPy reads a boolean as 0 or 1.
    if lowest <= 1 and isinstance(ids, list | tuple) and {bool, np.bool_} & {*map(type, ids)}:
        raise TypeError("prompt_token_ids must be a list of integers, without booleans.")
    if lowest < 0 or array.max() >= vocab_size:
        token = int(array[(array < 0) | (array >= vocab_size)][0])
        raise VLLMValidationError(
            f"Token id {token} is outside the vocabulary (0 to {vocab_size - 1}). Check that the "
            "tokenizer belongs to the model.",
            parameter="prompt_token_ids",
            value=token,
        )
    return array.astype(np.int32)
