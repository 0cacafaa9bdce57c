"""Runs a grid of activation patches, for `LLM.patch`.

Each cell is a request of its own. It takes the tokens before its patch from the prefix cache, and
the layers before its patch from the target's plain run. So it does about a quarter of a pass.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxllm._utils import request_limits
from jaxllm._utils.checks import check_size, is_one_of
from jaxllm.engine.progress import BarOption, open_bar
from jaxllm.engine.requests.base import RequestInput
from jaxllm.engine.requests.selection import PatchParams, SelectionFactory
from jaxllm.engine.text.prompts import Prompt
from jaxllm.entrypoints.offline import Call
from jaxllm.errors import VLLMValidationError, invalid
from jaxllm.outputs import HiddenStates, PatchingOutput
from jaxllm.sampling_params import SamplingParams
from jaxllm.scheduler.sequence import Ints
from jaxllm.sites import HEADS, PARTS, RESIDUAL, Site, Sites
from jaxllm.steering import SteeringVector


def patch(call: Call, part: str, use_tqdm: BarOption) -> PatchingOutput:
    """Patches the first of a call's two prompts into the second. Its params hold the labels."""
    if not is_one_of(part, PARTS):
        raise invalid("part", part, f"be one of {PARTS}")
    if isinstance(call.params, list):
        raise invalid("labels", "…", "be one list of strings")
    core, sites = call.core, call.core.input_processor.sites.sites
    core.check_awake()
    checked: Any = core.lock.run(
        core.input_processor.request_inputs, [*call.raw_requests()], call.tokenization_kwargs
    )
    (factory, source), (_, target) = checked
    length, other = factory.spelled(target.ids)[0], factory.spelled(source.ids)[0]
    if length != other:
        raise VLLMValidationError(
            f"The source has {other} tokens and the target {length}. A patch goes to the position "
            "that it came from, so give prompts of one length.",
            parameter="target",
        )
    if part == HEADS:
        check_size("target", length, request_limits.STEERING_ROWS, "tokens, to patch heads")
    grid = _Grid(call, factory, target, sites)
    plain = grid.run([_prompt(source, source.ids), _prompt(target, target.ids)], call.params)
    patches = grid.read(source, source.ids, part)
    columns = max(count for count, _ in sites.heads) if part == HEADS else length
    logprobs = np.tile(plain[1].logprobs, (sites.depth, columns, 1))
    # Where the two prompts begin alike their activations are equal, and a patch changes nothing.
    differs = np.append(source.ids[:length] != target.ids[:length], True)
    first = 0 if source.images or target.images else int(differs.argmax())
    with open_bar(use_tqdm, sites.depth, "Patched layers") as bar:
        for layer in range(sites.depth):
            if (site := Site(layer, part)) in sites.absent:
                cells, logprobs[layer] = {}, np.nan
            else:
                cells = dict(_cells(sites, site, patches[layer, part][:length], first))
            if part == HEADS:
                logprobs[layer, sites.heads[layer][0] :] = np.nan
            if cells:
                logprobs[layer, [*cells]] = grid.score(layer, [*cells.values()])
            bar.update()
    unpatched = (np.array(each.logprobs) for each in plain)
    return PatchingOutput(plain[1].labels, target.ids[:length].tolist(), logprobs, *unpatched)


def _cells(sites: Sites, site: Site, rows: Any, first: int) -> Iterator[tuple[int, SteeringVector]]:
    """Yields each column of a layer with its patch, given the source's rows [length, width]."""
    positions = range(first, len(rows))
    if site.part != HEADS:
        for at in positions:
            yield at, SteeringVector(tuple(site), rows[at], positions=[at], mode="replace")  # type: ignore[arg-type]
        return
    for head in range(sites.heads[site.layer][0]) if positions else ():
        own = sites.locate("part", name := (site.layer, HEADS, head)).of(rows[first:])
        yield head, SteeringVector(name, own, positions=positions, mode="replace")


def _prompt(origin: RequestInput, ids: Ints) -> Prompt:
    return Prompt(None, ids, origin.cache_salt, images=origin.images)


class _Grid:
    """Runs the requests of one grid, and holds the target's residuals."""

    def __init__(
        self, call: Call, factory: SelectionFactory, target: RequestInput, sites: Sites
    ) -> None:
        self._call, self._target, self._sites = call, target, sites
        # A label of several tokens lengthens the sequence, so each such sequence has its own.
        runs = {ids.tobytes(): ids for ids, _ in factory.inputs(target.ids)}
        self._residuals = {key: self.read(target, ids, RESIDUAL) for key, ids in runs.items()}
        specs = call.core.model_runner.store.skeleton.cache_specs()
        self._sources = [getattr(spec, "kv_from", None) for spec in specs]

    def run(self, prompts: list[Prompt], params: Any) -> list[Any]:
        call = Call(self._call.caller, prompts, params, self._call.lora_request)
        outputs = call.outputs(False, continuing=True)
        if error := next((each.error for each in outputs if each.error), None):
            raise RuntimeError(f"A request of the grid failed. {error}")
        return outputs

    def read(self, origin: RequestInput, ids: Ints, part: str) -> HiddenStates:
        """Returns one part's activations wherever it exists, in as few requests as fit a step."""
        every = (Site(layer, part) for layer in range(self._sites.depth))
        names = [site for site in every if site not in self._sites.absent]
        room = self._call.core.input_processor.sites.most_captured(origin.images)
        size = max(room // max(map(self._sites.cost, names), default=1), 1)
        params = [
            SamplingParams(max_tokens=0, prompt_hidden_states=names[start : start + size])  # type: ignore[arg-type]
            for start in range(0, len(names), size)
        ]
        outputs = self.run([_prompt(origin, ids)] * len(params), params)
        return dict(itertools.chain(*(each.prompt_hidden_states.items() for each in outputs)))

    def score(self, layer: int, patches: list[SteeringVector]) -> list[list[float]]:
        """Returns the labels' logprobs under each patch of one layer."""
        # A layer that reads an earlier one's keys and values needs that one to run too.
        entry = layer
        while earlier := [n for n in self._sources[entry:] if n is not None and n < entry]:
            entry = min(earlier)
        residuals = {key: each[entry, RESIDUAL] for key, each in self._residuals.items()}
        shared = PatchParams(self._call.params.labels, None, entry, residuals)
        params = [dataclasses.replace(shared, steering_vectors=[each]) for each in patches]
        outputs = self.run([_prompt(self._target, self._target.ids)] * len(params), params)
        return [each.logprobs for each in outputs]
