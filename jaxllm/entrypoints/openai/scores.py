"""Writes logprobs as JSON: in jaxllm's own form, and in OpenAI's two."""

import functools
from collections.abc import Sequence
from typing import Any

from jaxllm.entrypoints.asks import Json
from jaxllm.logprobs import Logprob, Position
from jaxllm.outputs import CompletionOutput, RequestOutput
from jaxllm.structured.refusal import Refusal
from jaxllm.structured.vocabulary import token_bytes

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def own_scores(positions: Sequence[Position | None]) -> list[Json | None]:
    """Converts logprobs to jaxllm's JSON form, with an object by token id for each position."""

    def entry(score: Logprob) -> Json:
        return vars(score) | {"logprob": finite(score.logprob)}

    return [
        None if position is None else {str(token): entry(s) for token, s in position.items()}
        for position in positions
    ]


class OpenAiScores:
    """Converts logprobs to OpenAI's JSON forms.

    A token that holds part of a character has no text of its own, so its bytes name it.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @functools.cached_property
    def _partial(self) -> dict[int, bytes]:
        """Returns the bytes of each token that is not valid UTF-8 by itself."""
        try:
            pieces = token_bytes(self._tokenizer.backend_tokenizer) if self._tokenizer else {}
        except Refusal:  # Other kinds of tokenizer have only whole characters.
            return {}
        return {
            t: data for t, data in pieces.items() if data.decode(errors="ignore").encode() != data
        }

    def chat(self, sample: CompletionOutput, top: int, as_ids: bool) -> Json:
        """Returns the `logprobs` of a chat completion, with `top` alternatives for each token."""

        def entry(token: int, score: Logprob) -> Json:
            text = score.decoded_token or ""
            data = self._partial.get(token) or text.encode()
            name = f"token_id:{token}" if as_ids else text
            return {"token": name, "logprob": finite(score.logprob), "bytes": list(data)}

        content = []
        for token, position in zip(sample.token_ids, sample.logprobs or (), strict=True):
            best = sorted(position.items(), key=lambda pair: -pair[1].logprob)[:top]
            others = [entry(*pair) for pair in best]
            content.append(entry(token, position[token]) | {"top_logprobs": others})
        return {"content": content}

    def count(self, text: str) -> int:
        """Returns how many tokens a text has."""
        return len(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def prompt_text(self, output: RequestOutput) -> str:
        """Returns the text that `echo` repeats."""
        return self._decoded(output.prompt_token_ids) if output.prompt is None else output.prompt

    def _decoded(self, ids: list[int]) -> str:
        return self._tokenizer.backend_tokenizer.decode(ids, False) if self._tokenizer else ""

    def text(
        self, ids: list[int], positions: Sequence[Position | None], offset: int, as_ids: bool
    ) -> tuple[Json, int]:
        """Returns the `logprobs` of tokens from character `offset` on, and where those end."""
        tokens, offsets, logprobs, tops = [], [], list[float | None](), list[Json | None]()
        for token, position in zip(ids, positions, strict=True):
            own = position[token] if position else Logprob(0, None, self._decoded([token]) or None)
            tokens.append(self._name(token, own, as_ids))
            offsets.append(offset)
            offset += len(own.decoded_token or "")
            top: Json = {}
            for other, score in (position or {}).items():  # The sampled token comes first.
                name = self._name(other, score, as_ids)
                top[f"token_id:{other}" if name in top else name] = finite(score.logprob)
            logprobs.append(finite(own.logprob) if position else None)
            tops.append(top or None)
        fields = {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops}
        return fields | {"text_offset": offsets}, offset

    def _name(self, token: int, score: Logprob, as_id: bool) -> str:
        if as_id:
            return f"token_id:{token}"
        if data := self._partial.get(token):
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return f"token_id:{token}" if score.decoded_token is None else score.decoded_token
