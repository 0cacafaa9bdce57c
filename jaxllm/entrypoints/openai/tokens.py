"""Answers vLLM's /tokenize and /detokenize."""

import uuid
from typing import Any

from jaxllm._utils.checks import check_size, check_switch
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.engine.text.prompts import Prompt, Tokenization, checked_ids, tokenise
from jaxllm.entrypoints.asks import Ask, Json
from jaxllm.entrypoints.openai.bodies import effective
from jaxllm.entrypoints.translator import Translator
from jaxllm.errors import VLLMValidationError, invalid, unsupported

# A text may be longer than the context, since callers count tokens to find that out. But a
# tokenizer takes about 250 bytes of memory for each character.
_CHARACTERS, _CHARACTERS_A_TOKEN = 2**20, 16


class Tokens:
    """Tokenises texts and conversations as one engine would, and turns ids back into text."""

    def __init__(self, engine: LLMEngine, translator: Translator) -> None:
        self._engine, self._translator, self._config = engine, translator, engine.model_config

    def tokenize(self, fields: Json) -> Json:
        tokenizer, body, context = self._tokenizer(), effective(fields), self._config.max_model_len
        check_switch("return_token_strs", spells := body.pop("return_token_strs", False))
        check_switch("add_special_tokens", body.get("add_special_tokens", True))
        if "messages" not in body and not isinstance(body.get("prompt"), str):
            raise invalid("prompt", body.get("prompt"), "be a string, unless there are 'messages'")
        ask = Ask.of(body)
        for key in sorted(ask.options.keys() | ask.tokenization.keys() - {"add_special_tokens"}):
            raise unsupported(key, body[key])
        ids = self._ids(ask)
        strings = tokenizer.convert_ids_to_tokens(ids) if spells else None
        return {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": strings}

    def _ids(self, ask: Ask) -> list[int]:
        prompts, options = ask.prompts, ask.tokenization
        if ask.messages is not None:
            raws, options, _ = self._translator.translate(ask, uuid.uuid4().hex, None)
            prompts = [raws[0].prompt]
            if Prompt.parse(prompts[0]).media:  # Only the engine knows what each picture takes.
                [found] = self._engine.input_processor.request_inputs(raws, options)
                assert not isinstance(found, Exception)
                return found[1].ids.tolist()  # type: ignore[no-any-return]
        prompt = Prompt.parse(prompts[0])
        most = max(_CHARACTERS, _CHARACTERS_A_TOKEN * self._config.max_model_len)
        check_size("prompt", len(prompt.text or ""), most, "characters")
        tokenise(self._tokenizer(), [(prompt, Tokenization.parse(options))], segments=False)
        return list(prompt.ids)

    def detokenize(self, fields: Json) -> Json:
        tokenizer, body = self._tokenizer(), effective(fields)
        if not isinstance(ids := body.pop("tokens", None), list):
            raise invalid("tokens", ids, "be a list of token ids")
        for key in sorted(body.keys() - {"model"}):
            raise unsupported(key, body[key])
        try:
            ids = checked_ids(ids, self._config.get_vocab_size()).tolist() if ids else []
        except TypeError:
            raise invalid("tokens", ids, "be a list of token ids") from None
        return {"prompt": tokenizer.backend_tokenizer.decode(ids, False)}

    def _tokenizer(self) -> Any:
        if self._engine.tokenizer is None:
            raise VLLMValidationError("This engine has no tokenizer.")
        return self._engine.tokenizer
