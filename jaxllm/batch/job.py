"""Runs a file's requests through an engine, and writes their results in order."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxllm.batch import identity
from jaxllm.batch.formats import Ask, Json, OwnFormat, format_of
from jaxllm.batch.lines import Line, read_lines, survey
from jaxllm.batch.results import Results, state_of
from jaxllm.engine import chat
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.engine.progress import open_bar
from jaxllm.engine.startup import plan_memory
from jaxllm.errors import unsupported
from jaxllm.pooling_params import PoolingParams
from jaxllm.sampling_params import (
    RepetitionDetectionParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

logger = logging.getLogger(__name__)

# In batches: how many requests are queued, and how far past an unfinished one reading may go.
_QUEUED, _AHEAD = 2, 64
_OTHER_DTYPE = "The job began in %s, and goes on in %s. To keep it, stop and pass --dtype %s."
_NESTED = {
    "structured_outputs": StructuredOutputsParams,
    "repetition_detection": RepetitionDetectionParams,
}
# A file can neither hold these nor take what they return.
_PYTHON_ONLY = {
    *("output_kind", "logits_processors", "guided_decoding", "flat_logprobs"),
    *("hidden_states", "prompt_hidden_states"),
}
_OPTIONS = {field.name for field in dataclasses.fields(SamplingParams)} - _PYTHON_ONLY


def run_batch(
    args: EngineArgs, source: Path, target: Path, sampling: Mapping[str, Any], use_tqdm: bool
) -> Results:
    """`sampling` has defaults for the lines."""
    SamplingParams(**sampling)
    for written in target, state_of(target):
        if written.exists() and written.samefile(source):
            raise ValueError(f"{written} is the input. Name another file for the output.")
    total, digest = survey(source)
    job = {
        "input": digest,
        "model": identity.model_identity(args),
        "settings": identity.settings_of(args, sampling),
    }
    with Results(target) as results:
        results.resume(job, (_read(line)[0].head["id"] for line in read_lines(source)))
        if results.count:
            logger.warning("%s has %d of %d results already.", target, results.count, total)
        if results.count < total:
            args = _as_begun(args, results.max_model_len) if results.count else args
            lines = itertools.islice(read_lines(source), results.count, None)
            with (
                LLMEngine(args) as engine,
                open_bar(use_tqdm, total, "Requests", results.count) as bar,
            ):
                config = engine.model_config
                if not results.count:
                    results.begin(job, config.max_model_len, config.dtype)
                elif results.dtype not in (None, config.dtype):
                    logger.warning(_OTHER_DTYPE, results.dtype, config.dtype, results.dtype)
                for ready in _Run(engine, sampling, results.count).results(lines):
                    results.append(ready)
                    bar.update(len(ready))
        results.sync()
    return results


def _as_begun(args: EngineArgs, length: int | None) -> EngineArgs:
    """An unset `max_model_len` follows the memory, and decides where outputs are cut."""
    if length is None or (now := plan_memory(args, None).max_model_len) == length:
        return args
    if now > length:
        return dataclasses.replace(args, max_model_len=length)
    logger.warning("The job began with max_model_len=%d, and only %d fits now.", length, now)
    return args


def _read(line: Line) -> tuple[OwnFormat, Json | ValueError]:
    try:
        fields = line.fields()
    except ValueError as error:
        return OwnFormat({}, line.index), error
    return format_of(fields, line.index), fields


class _Run:
    def __init__(self, engine: LLMEngine, sampling: Mapping[str, Any], first: int) -> None:
        self._engine, self._args = engine, engine._core.args
        self._defaults = {**engine._core.generation.sampling, **sampling}
        self._running: dict[int, tuple[OwnFormat, int]] = {}  # By index, with the line's number.
        self._finished: dict[int, Json] = {}
        self._next = first  # To be written.
        self._other_models = False

    def results(self, lines: Iterator[Line]) -> Iterator[list[Json]]:
        batch = self._engine.memory_plan.max_num_seqs
        while True:
            room = min(_QUEUED * batch, _AHEAD * batch - len(self._finished)) - len(self._running)
            for line in itertools.islice(lines, max(room, 0)):
                self._submit(line)
            if not (self._running or self._finished):
                return
            for output in self._engine.step():
                form, number = self._running.pop(index := int(output.request_id))
                self._finished[index] = (
                    form.failure(output.error, number)
                    if output.error
                    else form.result(output, self._args.model)
                )
            ready = []
            while self._next in self._finished:
                ready.append(self._finished.pop(self._next))
                self._next += 1
            if ready:
                yield ready

    def _submit(self, line: Line) -> None:
        form, fields = _read(line)
        try:
            if isinstance(fields, ValueError):
                raise fields
            ask = form.ask(fields)
            self._note_model((fields.get("body") or {}).get("model"))
            params, prompt, tokenization = self._params(ask, line.index), ask.prompt, None
            if ask.messages is not None:
                prompt, tokenization = self._rendered(ask), chat.tokenization(None)
            self._engine.add_request(
                str(line.index), prompt, params, tokenization_kwargs=tokenization
            )
            self._running[line.index] = form, line.number
        except (ValueError, TypeError, RecursionError) as error:
            message = str(error).split("at index 0: ", 1)[-1]
            self._finished[line.index] = form.failure(message, line.number)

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
        for name, kind in _NESTED.items():
            if isinstance(options.get(name), dict):
                options[name] = kind(**options[name])
        return SamplingParams(**options, output_kind=RequestOutputKind.FINAL_ONLY)

    def _rendered(self, ask: Ask) -> str | Exception:
        options = {"add_generation_prompt": True, "continue_final_message": False, **ask.template}
        tokenizer, template = self._engine.get_tokenizer(), self._args.chat_template
        [prompt] = chat.render(tokenizer, [ask.messages], template, "auto", options)
        return prompt

    def _note_model(self, name: Any) -> None:
        if name not in (None, self._args.model) and not self._other_models:
            logger.warning("Lines name the model %r. All run on %r.", name, self._args.model)
            self._other_models = True
