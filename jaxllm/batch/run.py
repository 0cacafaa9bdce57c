"""Runs lines through an engine, and gives their results in order."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from jaxllm.batch.formats import Ask, OwnFormat, format_of, sampling_params
from jaxllm.batch.lines import Line
from jaxllm.batch.scores import Json, OpenAiScores
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.entrypoints import chat
from jaxllm.errors import invalid, unsupported
from jaxllm.lora.request import LoRARequest
from jaxllm.pooling_params import PoolingParams
from jaxllm.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

# In multiples of max_num_seqs: the most requests in the engine, and the most when the finished ones
# that wait behind a slow request are counted too.
_QUEUED, _AHEAD = 2, 64
# A JSON file cannot express these options, or cannot hold their results.
_PYTHON_ONLY = {
    *("output_kind", "logits_processors", "guided_decoding", "flat_logprobs"),
    *("hidden_states", "prompt_hidden_states"),
}
_OPTIONS = {field.name for field in dataclasses.fields(SamplingParams)} - _PYTHON_ONLY


def read(line: Line) -> tuple[OwnFormat, Json | ValueError]:
    """Returns a line's format, and either its fields or the error from parsing it."""
    try:
        fields = line.fields()
    except ValueError as error:
        return OwnFormat({}, line.index), error
    return format_of(fields, line.index), fields


class Run:
    """Feeds a job's lines to an engine, and puts their results back in input order."""

    def __init__(
        self, engine: LLMEngine, sampling: Mapping[str, Any], adapters: Mapping[str, LoRARequest]
    ) -> None:
        self._engine, self._args, self._adapters = engine, engine._core.args, adapters
        self._defaults = {**engine._core.generation.sampling, **sampling}
        served = self._args.served_model_name or self._args.model
        self._names = [served] if isinstance(served, str) else list(served)
        self._scores = OpenAiScores(engine._core.tokenizer)
        self._renderer: chat.Renderer | None = None
        # Maps a running line's index to its format, its number and the name of its model.
        self._running: dict[int, tuple[OwnFormat, int, str]] = {}
        self._finished: dict[int, Json] = {}
        self._unwritten: collections.deque[int] = collections.deque()
        self._other_models = False

    def results(self, lines: Iterator[Line]) -> Iterator[list[tuple[int, Json]]]:
        """Runs the lines, and yields lists of (line index, result) pairs in input order."""
        batch = self._engine.memory_plan.max_num_seqs
        while True:
            room = min(_QUEUED * batch, _AHEAD * batch - len(self._finished)) - len(self._running)
            for line in itertools.islice(lines, max(room, 0)):
                self._submit(line)
            if not self._unwritten:
                return
            for output in self._engine.step():
                form, number, model = self._running.pop(index := int(output.request_id))
                self._finished[index] = (
                    form.failure(output.error, number)
                    if output.error
                    else form.result(output, model, self._scores)
                )
            ready = []
            while self._unwritten and self._unwritten[0] in self._finished:
                index = self._unwritten.popleft()
                ready.append((index, self._finished.pop(index)))
            if ready:
                yield ready

    def _submit(self, line: Line) -> None:
        """Adds a line's request to the engine. A bad line gets an error as its result."""
        form, fields = read(line)
        self._unwritten.append(line.index)
        try:
            if isinstance(fields, ValueError):
                raise fields
            ask = form.ask(fields)
            adapter, params = (
                self._adapter(ask, type(form) is OwnFormat),
                self._params(ask, line.index),
            )
            prompt, tokenization = ask.prompt, ask.tokenization
            if ask.messages is not None:
                prompt, tokenization = self._rendered(ask), chat.tokenization(tokenization)
            self._engine.add_request(
                str(line.index), prompt, params, None, adapter, tokenization_kwargs=tokenization
            )
            self._running[line.index] = (
                form,
                line.number,
                adapter.name if adapter else self._names[0],
            )
        except (ValueError, TypeError, RecursionError) as error:
            message = str(error).split("at index 0: ", 1)[-1]
            self._finished[line.index] = form.failure(message, line.number)

    def _adapter(self, ask: Ask, strict: bool) -> LoRARequest | None:
        """Returns the adapter that a line names, or None for the base model.

        An unknown model is an error if `strict` is set or the job has adapters. Otherwise it only
        warns, because files written for OpenAI name OpenAI's models.
        """
        name = ask.adapter or ask.model
        if isinstance(name, str) and name in self._adapters:
            return self._adapters[name]
        if ask.adapter:
            raise invalid("adapter", name, "be a folder, a Hugging Face name or a declared name")
        if name not in (None, self._args.model, *self._names):
            if strict or self._adapters:
                raise invalid("model", name, f"be one of {[*self._names, *self._adapters]}")
            if not self._other_models:
                logger.warning("Lines name the model %r. All run on %r.", name, self._args.model)
            self._other_models = True
        return None

    def _params(self, ask: Ask, index: int) -> SamplingParams | PoolingParams:
        known = {"dimensions"} if ask.embeds else _OPTIONS
        for name in sorted(ask.options.keys() - known):
            raise unsupported(name, ask.options[name], "Remove it, or check its spelling.")
        if ask.embeds:
            return PoolingParams(task="embed", **ask.options)
        if "generate" not in self._engine.get_supported_tasks():
            raise ValueError("This model only pools. Use OpenAI's lines for /v1/embeddings.")
        # A line's seed does not depend on where the job resumed.
        options: Json = {"seed": (self._args.seed << 64) + index}
        options |= {} if ask.messages is None else {"max_tokens": None}
        options |= self._defaults | {k: v for k, v in ask.options.items() if (k, v) != ("seed", -1)}
        return sampling_params(options)

    def _rendered(self, ask: Ask) -> str | Exception:
        """Applies the chat template to a line's messages, and returns the prompt or the error."""
        options = {"add_generation_prompt": True, "continue_final_message": False, **ask.template}
        if self._renderer is None:
            self._renderer = chat.Renderer(self._engine.get_tokenizer(), self._args.chat_template)
        [prompt] = self._renderer.render([ask.messages], options)
        return prompt
