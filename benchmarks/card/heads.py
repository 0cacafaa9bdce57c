"""Times the steps of an engine whose drafts come from a head, beside its plain steps."""

import contextlib
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.card.machine import Machine
from benchmarks.card.report import Result
from benchmarks.shapes import write_config
from jaxllm import LLM, SamplingParams
from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.engine.speculation.proposer import Guess, Track
from jaxllm.engine.speculation.speculator import Speculator
from jaxllm.engine.startup.model_config import describe_model
from jaxllm.runner.memory import bytes_of


def write_head_config(method: str, target: str, folder: str | Path) -> str:
    """Makes `folder` a head for load_format="dummy", with the proportions of the published ones."""
    model = describe_model(EngineArgs(target, dtype="float32"))[1]
    dims, depth = model.dimensions, len(model.layers)
    config: dict[str, Any] = {
        "vocab_size": dims.vocab,
        "hidden_size": dims.hidden,
        "intermediate_size": 3 * dims.hidden,
        "num_attention_heads": dims.heads,
        "num_key_value_heads": dims.kv_heads,
        "head_dim": dims.head_dim,
    }
    if method == "eagle3":
        config |= {"num_hidden_layers": 1, "draft_vocab_size": dims.vocab // 4}
        config["eagle_aux_hidden_state_layer_ids"] = [n * depth // 3 for n in range(3)]
    else:
        own = {"mask_token_id": 0, "target_layer_ids": [n * depth // 5 for n in range(5)]}
        config |= {"num_hidden_layers": 5, "block_size": 16, "dflash_config": own}
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)


def time_drafts(machine: Machine, method: str) -> Iterator[Result]:
    """Yields the time of a whole draft beside its roofline, and that of steps with and without one.

    Random heads are never right. So it gives the tokens that a step must gain to break even.
    """
    with tempfile.TemporaryDirectory() as folder:
        head = write_head_config(method, write_config(machine.shape, folder), f"{folder}/head")
        sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 128, "max_model_len": 512}
        options = {"dtype": machine.dtype, "load_format": "dummy", "spec_model": head, **sizes}
        llm = LLM(folder, skip_tokenizer_init=True, **options)
    with contextlib.closing(llm):
        for batch in (1,) if machine.small else (1, 8):
            yield {"method": method, "sequences": batch, **_steps(llm, machine, batch)}


def _steps(llm: LLM, machine: Machine, batch: int) -> Result:
    speculator = llm._core.loop.speculator  # type: ignore[attr-defined]
    proposer, longest = speculator.proposer, speculator.config.num_speculative_tokens
    longest = min(longest, llm._core.scheduler.config.max_draws // batch - 1)
    propose, drafting, steps = proposer.propose, list[float](), 2 if machine.small else 32

    def timed(*arguments: Any) -> Any:
        proposer.runner._cache.arrays[0].block_until_ready()  # It has followed the last step.
        begun, drafts = time.perf_counter(), propose(*arguments)
        drafting.append(time.perf_counter() - begun)
        return drafts

    def step_seconds(length: int) -> float:
        def lengths(self: Any, sequences: Any, tokens: int, room: int) -> Any:
            self._tracks = {seq: Track(Guess([])) for seq in sequences}
            return dict.fromkeys(sequences, length) if length else {}

        engine, params = llm.llm_engine, SamplingParams(max_tokens=None, ignore_eos=True)
        names = [str(n) for n in range(batch)]
        for n, name in enumerate(names):
            engine.add_request(name, [20 + n] * 12, params)
        with (
            mock.patch.object(Speculator, "draft_lengths", lengths),
            mock.patch.object(Speculator, "is_worth_waiting", lambda *_: length > 0),
        ):
            for _ in range(3):  # These compile.
                engine.step()
            while any(runner.precompiler.remaining for runner in llm._core.runners):
                time.sleep(0.1)
            begun = time.perf_counter()
            for _ in range(steps):
                engine.step()
            taken = (time.perf_counter() - begun) / steps
        engine.abort_request(names)
        return taken

    with mock.patch.object(proposer, "propose", timed):
        plain, drafted = step_seconds(0), step_seconds(longest)
    # A chain reads its layer once less than its table, since the first pass follows the step.
    model = proposer.runner.model
    layers, tables = (1, 1) if model.mask_token is not None else (longest - 1, longest)
    read = layers * bytes_of(model.layers) + tables * bytes_of(model.lm_head)
    return {
        "draft_tokens": longest,
        "draft_ms": 1e3 * min(drafting),
        "roofline_ms": 1e3 * read / machine.ceilings.bytes_per_s,
        "step_ms": 1e3 * drafted,
        "undrafted_step_ms": 1e3 * plain,
        "tokens_to_break_even": drafted / plain,
    }
