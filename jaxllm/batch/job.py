"""Decides which of a file's requests have yet to run, and writes their results."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxllm.batch import identity
from jaxllm.batch.adapters import Adapters, name_in
from jaxllm.batch.lines import Surveyed, read_lines, survey
from jaxllm.batch.results import Results
from jaxllm.batch.run import Run, read
from jaxllm.batch.state import State, refusal, state_of
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.engine.progress import open_bar
from jaxllm.engine.startup.build import plan_memory
from jaxllm.engine.startup.model_config import model_source
from jaxllm.entrypoints.asks import sampling_params

logger = logging.getLogger(__name__)

_OTHER_DTYPE = "The job began in %s, and goes on in %s. To keep it, stop and pass --dtype %s."


def run_batch(
    args: EngineArgs,
    source: Path,
    target: Path,
    sampling: Mapping[str, Any],
    use_tqdm: bool,
    *,
    retry_failed: bool = False,
    lora_modules: Iterable[str] = (),
) -> Results:
    """Runs the requests of `source` that have no result in `target` yet, and writes those.

    `sampling` holds the default sampling options for the lines.
    """
    sampling_params(sampling)
    for written in target, state_of(target):
        if written.exists() and written.samefile(source):
            raise ValueError(f"{written} is the input. Name another file for the output.")
    lines = Surveyed(source, digests := survey(source))
    adapters = Adapters(lora_modules, read_lines(source))
    args = dataclasses.replace(args, enable_lora=args.enable_lora or bool(adapters.requests))
    state = State(
        identity.model_identity(args),
        identity.settings_of(args, sampling),
        digests,
        adapters.identities(model_source(args)),
    )
    with Results(target) as results:
        if target.stat().st_size:
            _resume(results, state, source, retry_failed)
        first, again = results.count, set(results.failed if retry_failed else ())
        if first:
            logger.warning("%s has %d of %d results already.", target, first, lines.total)
        if first == lines.total and not again:
            results.begin(state)
        else:
            with LLMEngine(_as_begun(args, state.max_model_len)) as engine:
                for name in adapters.declared:
                    engine.add_lora(adapters.requests[name])
                _note_engine(state, engine)
                results.begin(state)
                pending = (line for line in lines if line.index >= first or line.index in again)
                with open_bar(use_tqdm, lines.total, "Requests", first - len(again)) as bar:
                    for ready in Run(engine, sampling, adapters.requests).results(pending):
                        results.append(ready)
                        bar.update(len(ready))
            results.sync()
            lines.check()
    return results


def _resume(results: Results, state: State, source: Path, retry: bool) -> None:
    """Counts the results that are there, and refuses them unless they are this job's."""
    output = results.path
    then = State.read(output, source, state.lines)
    then.check_same_engine(state, output, retry=retry)
    changed, users = then.changed_lines(state, output), dict[str, list[int]]()

    def ids() -> Iterator[Any]:
        for line in read_lines(source):
            form, fields = read(line)
            name = None if isinstance(fields, ValueError) else name_in(fields)
            if isinstance(name, str) and (name in then.adapters or name in state.adapters):
                users.setdefault(name, []).append(line.index)
            yield form.head["id"]

    results.scan(ids(), {*changed, *then.mended})
    good = range(results.count)
    if done := [index for index in changed if index in good and index not in results.failed]:
        raise refusal(output, f"holds results for another input: request {done[0] + 1} differs.")
    if changed and not retry:
        problem = f"holds results for another input: request {changed[0] + 1} differs."
        raise refusal(output, f"{problem} If you have mended it, add --retry-failed.")
    used = [
        n for n, its in users.items() if any(i in good and i not in results.failed for i in its)
    ]
    then.check_same_adapters(state, used, output)
    state.mended = sorted({*changed, *then.mended} & results.failed)
    if results.count:
        if "dtype" not in then.settings:  # Later runs need not name the dtype again.
            state.settings.pop("dtype", None)
        raised = state.settings.get("max_model_len") != then.settings.get("max_model_len")
        state.max_model_len, state.dtype = None if raised else then.max_model_len, then.dtype


def _note_engine(state: State, engine: LLMEngine) -> None:
    """Records the first engine's dtype and `max_model_len`, and warns if the dtype changed."""
    config = engine.model_config
    if state.dtype not in (None, config.dtype):
        logger.warning(_OTHER_DTYPE, state.dtype, config.dtype, state.dtype)
    state.dtype = state.dtype or config.dtype
    state.max_model_len = state.max_model_len or config.max_model_len


def _as_begun(args: EngineArgs, length: int | None) -> EngineArgs:
    """Returns the arguments with the `max_model_len` that the job began with, if it still fits.

    An unset `max_model_len` depends on the memory available, and decides where outputs are cut.
    """
    if length is None or (now := plan_memory(args, None).max_model_len) == length:
        return args
    if now > length:
        return dataclasses.replace(args, max_model_len=length)
    logger.warning("The job began with max_model_len=%d, and only %d fits now.", length, now)
    return args
