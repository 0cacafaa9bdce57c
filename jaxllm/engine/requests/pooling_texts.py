"""Tokenises a pooling model's texts as its sentence-transformers files specify."""

import dataclasses
import functools
import itertools
import operator
import os
from typing import Any

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.text.prompts import Prompt, Tokenization, tokenise
from jaxllm.engine.text.tokenizer import load_tokenizer, needs_tokenizer, template_text
from jaxllm.errors import VLLMValidationError, invalid
from jaxllm.models.loader import label_tokens
from jaxllm.models.loader.config import ModelConfig
from jaxllm.models.loader.pooling import Pipeline

_ROLES = {1: ("user",), 2: ("query", "document")}


class PoolingTexts:
    """Applies a model's saved prompts, length limit, tokenizer options and chat template."""

    def __init__(
        self,
        args: EngineArgs,
        config: ModelConfig,
        pipeline: Pipeline,
        tokenizer: Any,
        *,
        causal: bool,
    ) -> None:
        self._settings = settings = pipeline.text
        self._options, self._system = settings.template_options, pipeline.default_prompt
        saved = filter(None, (pipeline.general.get("prompts") or {}).values())
        self._prompts = () if settings.message_format else tuple(sorted(saved, key=len)[::-1])
        self._pools_prompt = pipeline.pools_prompt
        self._in_parts = settings.message_format == "structured"
        self._ending = functools.lru_cache(self._find_ending)
        self._joins_pairs = not label_tokens.separates_pairs(config.hf_config)
        self._longest = None
        if settings.fields and tokenizer is not None and args.max_model_len in (None, -1):
            self._longest = settings.max_seq_length or tokenizer.model_max_length
        # A decoder may have been started with the tokenizer that it generates with.
        changed = bool(settings.lower_case or settings.tokenizer_options)
        self._has_own = changed and causal
        self._tokenizer = load_tokenizer(args, config, settings) if self._has_own else tokenizer

    def settled(self, asked: Tokenization, longest: int) -> Tokenization:
        """Returns the caller's tokenization, with the model's saved settings applied."""
        special = asked.add_special_tokens and self._settings.add_special_tokens
        asked = dataclasses.replace(asked, add_special_tokens=special)
        return asked.settled(None, min(longest, self._longest or longest), pools=True)

    def ids(self, prompt: Prompt, tokenization: Tokenization) -> list[int] | None:
        """Returns a text's token ids, or None if the engine's usual tokenising serves."""
        if self._settings.message_format or prompt.pair_template:
            return self._templated(prompt, tokenization)
        if self._joins_pairs and prompt.second_text is not None:
            prompt.text, prompt.second_text = f"{prompt.text}{prompt.second_text}", None
        if self._system and not (prompt.text or "").startswith(self._prompts):
            prompt.text = f"{self._system}{prompt.text}"
        if self._has_own:
            tokenise(self._tokenizer, [(prompt, tokenization)], segments=False)
        return prompt.ids  # type: ignore[no-any-return]

    def pair_template(self, given: Any) -> str:
        """Checks the `chat_template` of `score`, which may name a file. Returns its Jinja."""
        if not isinstance(given, str | os.PathLike):
            raise invalid("chat_template", given, "be a Jinja template or a file of one")
        if self._tokenizer is None:
            raise needs_tokenizer(
                "A chat template", "chat_template", "Pass token ids to classify()"
            )
        template = str(template_text(self._tokenizer, os.fspath(given)))
        self._ending(2, template, special=False)
        return template

    def unpooled(self, text: str | None) -> int:
        """Counts the first tokens of a text that pooling leaves out, as those of a saved prompt."""
        found = next(filter((text or "").startswith, self._prompts), None)
        if self._pools_prompt or found is None:
            return 0
        ids = self._tokenizer.encode(found, add_special_tokens=self._settings.add_special_tokens)
        return int(len(ids) - (ids[-1] in self._tokenizer.all_special_ids))

    def _templated(self, prompt: Prompt, tokenization: Tokenization) -> list[int]:
        """Returns the token ids of a text or a pair inside the model's chat template.

        Truncation on the right keeps the template's ending, because the pooling reads it.
        """
        texts = [text for text in (prompt.text, prompt.second_text) if text is not None]
        template, keep = prompt.pair_template, tokenization.keep
        # As in vLLM, a caller's template leaves tokens such as BOS to the tokenizer.
        special = bool(template) and tokenization.add_special_tokens
        ending = self._ending(len(texts), template, special=special)
        ids = self._encode(texts, template, special=special)
        if keep is None or len(ids) <= keep or tokenization.side == "left":
            return ids
        return ids[: max(keep - len(ending), 0)] + ending[-keep:]

    def _find_ending(self, count: int, template: str | None, *, special: bool) -> list[int]:
        """Returns the template's tokens after `count` texts. It raises if a text is dropped."""
        encode = functools.partial(self._encode, template=template, special=special)
        usual = encode(["1"] * count)
        varied = [encode(["1"] * n + ["a b"] + ["1"] * (count - n - 1)) for n in range(count)]
        if usual in varied:
            roles = " and ".join(_ROLES[count])
            way_out = "Write both into it." if template else "Pass token ids."
            message = f"The chat template drops the messages of {roles}. {way_out}"
            raise VLLMValidationError(message, parameter="prompt")
        same = (map(operator.eq, usual[::-1], other[::-1]) for other in varied)
        return usual[len(usual) - min(sum(itertools.takewhile(bool, each)) for each in same) :]

    def _encode(self, texts: list[str], template: str | None, *, special: bool) -> list[int]:
        """Renders one text or a pair with the chat template, and returns the token ids."""
        turns = [("system", self._system)] if self._system else []
        in_parts = self._in_parts and not template
        options = self._options | ({"chat_template": template} if template else {})
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            for role, text in (*turns, *zip(_ROLES[len(texts)], texts, strict=True))
        ]
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template can raise anything.
            message = f"The chat template failed: {error}"
            raise VLLMValidationError(message, parameter="prompt") from error
        return list(self._tokenizer.encode(text, add_special_tokens=special, verbose=False))
