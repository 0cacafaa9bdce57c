"""Decides which of a file's requests have yet to run, and writes their results."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxllm.batch import identity
from jaxllm.batch.adapters import Adapters, name_in
from jaxllm.batch.early import EarlyResults, early_of
from jaxllm.batch.inputs import Input, Source
from jaxllm.batch.kinds import output_kind
from jaxllm.batch.lines import Surveyed, survey
from jaxllm.batch.results import Results
from jaxllm.batch.run import Run, check_some_can_run, read
from jaxllm.batch.state import State, refusal, state_of, tables_written
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.llm_engine import LLMEngine
from jaxllm.engine.progress import open_bar
from jaxllm.engine.requests.outcomes import Outcome, warn_of
from jaxllm.engine.startup.build import plan_memory
from jaxllm.engine.startup.model_config import model_source
from jaxllm.entrypoints.asks import sampling_params

if TYPE_CHECKING:
    from jaxllm.batch.export import Export

logger = logging.getLogger(__name__)


def run_batch(
    args: EngineArgs,
    source: Source,
    output: Path,
    sampling: Mapping[str, Any],
    use_tqdm: bool,
    *,
    retry_failed: bool = False,
    lora_modules: Iterable[str] = (),
    accept_shorter_context: bool = False,
) -> Results:
    """Runs the requests of `source` that have no result in `output` yet, and writes those.

    `sampling` holds the default sampling options for the lines.
    """
    sampling_params(sampling)
    export = _export_to(output)
    target = export.journal if export else output
    for written in output, target, state_of(target), early_of(target):
        if written.exists() and written.samefile(source.path):
            raise ValueError(f"{written} is the input. Name another file for the output.")
    tables = export.check_replaceable() if export else tables_written(target)
    requests = Input(source, repeats_rows=not export)
    requests.warn()
    lines = Surveyed(source.path, requests, digests := survey(requests))
    adapters = Adapters(lora_modules, requests)
    args = dataclasses.replace(args, enable_lora=args.enable_lora or bool(adapters.requests))
    state = State(
        identity.model_identity(args),
        identity.settings_of(args, sampling) | source.prompting.settings,
        digests,
        adapters.identities(model_source(args)),
        files=identity.files_of(args),
        tables=tables,
    )
    if not _has_results(target):
        check_some_can_run(requests, args, adapters.requests)
    with Results(target) as results:
        if target.stat().st_size:
            _resume(results, state, source.path, requests, retry_failed)
        first, again = results.count, set(results.failed if retry_failed else ())

        def is_pending(index: int) -> bool:
            return index >= first or index in again

        if first:
            logger.warning("%s has %d of %d results already.", target, first, lines.total)
        if first == lines.total and not again:
            results.begin(state)
        else:
            with LLMEngine(_as_begun(args, state, accept_shorter_context)) as engine:
                for name in adapters.declared:
                    engine.add_lora(adapters.requests[name])
                config = engine.model_config
                state.dtype, state.max_model_len = config.dtype, config.max_model_len
                results.begin(state)
                pending = (line for line in lines if is_pending(line.index))
                run = Run(engine, sampling, adapters.requests, state.began)
                with open_bar(use_tqdm, lines.total, "Requests", first - len(again)) as bar:
                    for ready in run.results(pending, EarlyResults(target, state, is_pending)):
                        results.append(ready)
                        bar.update(len(ready))
                outcomes = engine.output_processor.outcomes
                del outcomes[Outcome.FORCE_CLOSED]  # The command's summary counts those.
                warn_of(outcomes)
            results.sync()
            lines.check()
        early_of(target).unlink(missing_ok=True)
        if export:
            export.write(source, state, sampling)
    return results


def _has_results(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _export_to(output: Path) -> "Export | None":
    """Returns what writes the output as a table, or None if the output holds JSON lines."""
    # Earlier releases wrote JSON lines under any name, and such a job goes on as it began.
    if (_has_results(output) and state_of(output).exists()) or output_kind(output) == "json":
        return None
    from jaxllm.batch.export import Export  # Late, as it needs the extra.

    return Export(output)


def _resume(results: Results, state: State, source: Path, requests: Input, retry: bool) -> None:
    """Counts the results that are there, and refuses them unless they are this job's."""
    output = results.path
    then = State.read(output, source, state.lines)
    then.check_same_engine(state, output, retry=retry)
    changed, users = then.changed_lines(state, output), dict[str, list[int]]()

    def ids() -> Iterator[Any]:
        for line in requests:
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
        state.began = then.began


def _as_begun(args: EngineArgs, state: State, accept_shorter: bool) -> EngineArgs:
    """Returns the arguments with the dtype and the `max_model_len` that the job began with.

    Unset, they depend on the machine, and they decide how outputs are rounded and where they end.
    """
    args = dataclasses.replace(args, dtype=state.dtype or args.dtype)
    if (length := state.max_model_len) is None:
        return args
    if (now := plan_memory(args, None).max_model_len) < length and not accept_shorter:
        raise ValueError(
            f"The job began with a context of {length} tokens, and only {now} fit now. Give the "
            "KV cache more memory, or pass --accept-shorter-context."
        )
    return dataclasses.replace(args, max_model_len=length) if now > length else args
