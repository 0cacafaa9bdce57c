"""Drives the engine for one call of `LLM`: all prompts at once, or lazily."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from jaxllm._checks import check_integer, is_integer
from jaxllm.engine.core import EngineCore
from jaxllm.engine.intake import Submission
from jaxllm.engine.job import Outbox
from jaxllm.engine.likelihood import Likelihood
from jaxllm.engine.progress import BarOption, Progress, open_bar
from jaxllm.engine.restrictions import warn_of
from jaxllm.errors import VLLMValidationError, invalid
from jaxllm.outputs import (
    CompletionOutput,
    LoglikelihoodOutput,
    Output,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
)
from jaxllm.pooling_params import PoolingParams
from jaxllm.sampling_params import RequestOutputKind

logger = logging.getLogger(__name__)

_MISSING = object()


@dataclasses.dataclass
class Call:
    """Its params, adapter and priority are each one value, or one for each prompt."""

    core: EngineCore
    counter: Iterator[int]
    prompts: Iterable[Any]
    params: Any
    lora_request: Any = None
    priority: Any = None
    tokenization_kwargs: Mapping[str, Any] | None = None
    on_error: str = "raise"

    def __post_init__(self) -> None:
        self._skips = skips(self.on_error)
        self._columns = {
            "params": self.params,
            "lora_request": self.lora_request,
            "priority": 0 if self.priority is None else self.priority,
        }
        for name, value in self._columns.items():
            sized = isinstance(value, Sized) and isinstance(self.prompts, Sized)
            if sized and is_many(value) and len(value) != len(self.prompts):  # type: ignore[arg-type]
                raise _unequal(name, value, f"{len(value)} entries for {len(self.prompts)}")  # type: ignore[arg-type]

    def submissions(self) -> Iterator[Submission]:
        columns = {
            name: iter(value) if is_many(value) else itertools.repeat(value)
            for name, value in self._columns.items()
        }
        taken = self.core.active_ids()
        for index, prompt in enumerate(self.prompts):
            row: list[Any] = [next(column, _MISSING) for column in columns.values()]
            for name, value in zip(columns, row, strict=True):
                if value is _MISSING:
                    raise _unequal(name, self._columns[name], f"{index} entries for more")
            while (name := str(next(self.counter))) in taken or name in self.core.requests:
                pass
            params, lora_request, priority = row
            yield Submission(name, prompt, params, lora_request, priority, index=index)

    def enqueue(self) -> list[str]:
        submissions = list(self.submissions())
        kind = RequestOutputKind.FINAL_ONLY
        jobs = self.core.intake.prepare(submissions, self.tokenization_kwargs, kind)
        self.core.add(jobs, self.core.outbox)
        return [submission.request_id for submission in submissions]

    def run(self, use_tqdm: BarOption) -> list[Any]:
        """Returns a final output for each prompt, in order."""
        core, outbox, submissions = self.core, Outbox(), list(self.submissions())
        core.check_awake()
        if self._skips:
            self.check_shared()
        results = core.intake.prepare(
            submissions, self.tokenization_kwargs, RequestOutputKind.FINAL_ONLY, skip=self._skips
        )
        pairs = zip(submissions, results, strict=True)
        failures = [_failure(*pair) for pair in pairs if isinstance(pair[1], Exception)]
        _warn_of_skipped(failures)
        try:
            core.add(results, outbox)
            outputs = failures + finish(core, outbox, use_tqdm)
        finally:
            self._withdraw(outbox)
        return sorted(outputs, key=lambda output: output.prompt_index or 0)

    def stream(self) -> Iterator[Any]:
        """Keeps the queue filled, and no more. An error waits for the prompts before it."""
        core, outbox, submissions = self.core, Outbox(), self.submissions()
        window, error, more = 2 * core.runner.limits.max_seqs, None, True
        try:
            while more or outbox.open or outbox.outputs:
                if more and (room := window - len(outbox.open)) >= window // 4 and room > 0:
                    batch, error = _take(submissions, room)
                    error = self._admit(batch, outbox) or error
                    more = len(batch) == room and error is None
                if outbox.open:
                    core.step()
                yield from outbox.take()
        finally:
            self._withdraw(outbox)
        if error:
            raise error

    def check_shared(self) -> None:
        """What all prompts share is never the fault of one."""
        if not is_many(self.params):
            self.core.intake.recipe(self.params)
        if not is_many(priority := self._columns["priority"]):
            check_integer("priority", priority)
        if self.lora_request is not None and not is_many(self.lora_request):
            self.core.intake.library().get(self.lora_request)

    def _admit(self, batch: list[Submission], outbox: Outbox) -> Exception | None:
        """Returns the error that stopped it."""
        results = self.core.intake.prepare(batch, self.tokenization_kwargs, skip=True)
        bad = {n: result for n, result in enumerate(results) if isinstance(result, Exception)}
        if bad and not self._skips:
            self.core.add(results[: min(bad)], outbox)
            return bad[min(bad)]
        self.core.add(results, outbox)
        failures = [_failure(batch[number], error) for number, error in bad.items()]
        _warn_of_skipped(failures)
        outbox.outputs += failures
        return None

    def _withdraw(self, outbox: Outbox) -> None:
        if outbox.open:
            self.core.withdraw(outbox)
        warn_of(self.core.outcomes)


def finish(core: EngineCore, outbox: Outbox, use_tqdm: BarOption) -> list[Any]:
    """Steps until the outbox has no open request, and returns its final outputs."""

    def final(outputs: list[Any]) -> list[Any]:
        return [output for output in outputs if getattr(output, "finished", True)]

    seen = len(outbox.outputs)
    with open_bar(use_tqdm, len(outbox.open), "Processed prompts") as bar:
        progress = Progress(bar, core.generated_tokens)
        while outbox.open:
            core.step()
            fresh, seen = final(outbox.outputs[seen:]), len(outbox.outputs)
            progress.update(fresh, core.generated_tokens, last=not outbox.open)
    return final(outbox.take())


def skips(on_error: Any) -> bool:
    if on_error not in ("raise", "skip"):
        raise invalid("on_error", on_error, "be 'raise' or 'skip'")
    return bool(on_error == "skip")


def is_many(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def listed(prompts: Any) -> list[Any]:
    """Tells one prompt from many. A flat list of integers is one."""
    if not is_many(prompts):
        return [prompts]
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [items] if items and all(map(is_integer, items)) else items


def lazily(prompts: Any) -> Iterable[Any]:
    """Like `listed`, but it reads nothing from what may be long."""
    whole = isinstance(prompts, list | tuple) or getattr(prompts, "ndim", 0) == 1
    return listed(prompts) if whole or not is_many(prompts) else prompts  # type: ignore[no-any-return]


def _take(items: Iterator[Submission], count: int) -> tuple[list[Submission], Exception | None]:
    taken = []
    try:
        for item in itertools.islice(items, count):
            taken.append(item)
    except Exception as error:  # Whatever the caller's iterable raises.
        return taken, error
    return taken, None


def _unequal(name: str, value: Any, counts: str) -> VLLMValidationError:
    if name == "params":
        pools = isinstance(value, list) and any(isinstance(p, PoolingParams) for p in value)
        name = "pooling_params" if pools else "sampling_params"
    return VLLMValidationError(
        f"{name} has {counts} prompts. Give one, or one each.", parameter=name
    )


def _failure(submission: Submission, error: Any) -> Output:
    name, message, output = submission.request_id, str(error), Output()
    if isinstance(submission.params, PoolingParams):
        output = PoolingRequestOutput(name, PoolingOutput(np.zeros(0, np.float32)), [])
    elif isinstance(submission.params, Likelihood):
        output = LoglikelihoodOutput(name, [], [], [], math.nan, False)
    else:
        prompt = submission.prompt
        text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
        text = text if isinstance(text, str) else None
        sample = CompletionOutput(0, "", [], finish_reason="error", stop_reason=message)
        output = RequestOutput(name, text, [], None, [sample], True)
    output.error, output.prompt_index = message, submission.index
    return output


def _warn_of_skipped(failures: list[Output]) -> None:
    if failures:
        logger.warning("Skipped %d bad prompts. The first: %s", len(failures), failures[0].error)
