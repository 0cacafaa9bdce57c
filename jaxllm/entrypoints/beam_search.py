"""Runs beam search on top of the engine.

Each step of a beam is a request for one token. The prefix cache supplies the beam's earlier pages.
"""

import dataclasses
import heapq
from collections.abc import Iterator, Mapping
from typing import Any

from jaxllm._utils.checks import check_integer
from jaxllm.engine.progress import BarOption, open_bar
from jaxllm.engine.requests.base import RequestInput
from jaxllm.engine.requests.factory import BranchParams
from jaxllm.engine.text.prompts import Prompt
from jaxllm.entrypoints.offline import Call
from jaxllm.errors import unsupported
from jaxllm.logprobs import Position
from jaxllm.outputs import BeamSearchOutput, BeamSearchSequence
from jaxllm.sampling_params import BeamSearchParams
from jaxllm.tables import Outputs


@dataclasses.dataclass
class _Search:
    """Holds the state of the beam search for one prompt."""

    request_input: RequestInput
    lora_request: Any
    params: BeamSearchParams
    eos: Mapping[int, int | None]  # Maps each end token to its `stop_reason`.
    suppressed: frozenset[int]
    steps_left: int
    beams: list[BeamSearchSequence]
    branch: BranchParams
    ended: list[BeamSearchSequence] = dataclasses.field(default_factory=list)

    def advance(self, proposals: Iterator[Position | str]) -> None:
        """Extends the beams by one token, consuming one proposal for each beam.

        A proposal holds the logprobs of a beam's best next tokens, or an error message. An error
        ends the search.
        """
        taken = list(zip(self.beams, proposals, strict=False))
        if errors := [(beam, error) for beam, error in taken if isinstance(error, str)]:
            [(beam, error), *_] = errors
            beam.finish_reason, beam.stop_reason = "error", error
            self.beams, self.ended, self.steps_left = [beam], [], 0
            return
        going: list[Any] = []
        stopping: list[Any] = []
        for beam, position in taken:
            assert not isinstance(position, str)
            for token, score in position.items():
                if token in self.suppressed:
                    continue
                candidate = beam.cum_logprob + score.logprob, beam, token, position
                (stopping if token in self.eos else going).append(candidate)
        self.beams, stopped = self._extend_best(going), self._extend_best(stopping)
        for beam in stopped:
            beam.finish_reason, beam.stop_reason = "stop", self.eos[beam.tokens[-1]]
        self.ended = self.best(self.ended + stopped)
        self.steps_left = self.steps_left - 1 if self.beams else 0

    def _extend_best(self, candidates: list[Any]) -> list[BeamSearchSequence]:
        """Returns new beams for the best (total logprob, beam, token, position) candidates."""
        best = heapq.nlargest(self.params.beam_width, candidates, key=lambda c: c[0])
        return [
            BeamSearchSequence(
                [*beam.tokens, token],
                [*beam.logprobs, position],
                total,
                finish_reason="length",
                lora_request=self.lora_request and self.lora_request.without_arrays(),
            )
            for total, beam, token, position in best
        ]

    def output(self, tokenizer: Any) -> BeamSearchOutput:
        beams, skip = self.best(self.ended + self.beams), self.params.skip_special_tokens
        for beam in beams if tokenizer else ():
            beam.text = tokenizer.decode(beam.tokens, skip_special_tokens=skip)
        return BeamSearchOutput(beams)

    def best(self, beams: list[BeamSearchSequence]) -> list[BeamSearchSequence]:
        """Returns the `beam_width` best of these beams, with the length penalty applied."""

        def score(beam: BeamSearchSequence) -> float:
            return float(
                beam.cum_logprob / max(len(beam.logprobs), 1) ** self.params.length_penalty
            )

        return heapq.nlargest(self.params.beam_width, beams, key=score)


def beam_search(
    call: Call, use_tqdm: BarOption, concurrency_limit: int | None
) -> Outputs[BeamSearchOutput]:
    """Returns the best beams for each prompt of a call whose params are `BeamSearchParams`."""
    core, params = call.core, call.params
    if not isinstance(params, BeamSearchParams):
        raise TypeError(f"Expected jaxllm's BeamSearchParams, got {type(params)}.")
    params = dataclasses.replace(params)  # This checks fields that were assigned since.
    if processors := core.args.logits_processors:
        raise unsupported("logits_processors", processors, "Beam search needs an engine without.")
    if concurrency_limit is not None:
        check_integer("concurrency_limit", concurrency_limit, 1)
    branch = BranchParams(
        temperature=params.temperature,
        max_tokens=1,
        logprobs=2 * params.beam_width + len(core.generation.suppressed),
        detokenize=False,
    )
    searches: list[_Search] = []

    def finished() -> dict[int, BeamSearchOutput]:
        ended = ((n, search) for n, search in enumerate(searches) if not search.steps_left)
        return core.lock.run(lambda: {n: search.output(core.tokenizer) for n, search in ended})

    # If there were more beams than fit one batch, they would push one another out of the KV cache.
    # With recurrent layers, each needs a slot for its parent's state and one for its own.
    limits = core.model_runner.limits
    most = min(limits.state_slots // 2 or limits.max_seqs, limits.max_seqs)
    size = concurrency_limit or max(most // params.beam_width, 1) * core.args.data_parallel_size
    with call.caller.keeping(finished):
        searches += core.lock.run(_searches, dataclasses.replace(call, params=branch), params)
        with open_bar(use_tqdm, len(searches), "Beam search") as bar:
            for start in range(0, len(searches), size):
                group = searches[start : start + size]
                while going := [search for search in group if search.steps_left]:
                    _step(call, going)
                bar.update(len(group))
        return Outputs(finished().values())


def _searches(call: Call, params: BeamSearchParams) -> list[_Search]:
    """Checks and tokenises a call's prompts, and returns a new search for each."""
    core, raw_requests, searches = call.core, list(call.raw_requests()), []
    core.check_awake()
    eos = {} if params.ignore_eos else core.input_processor.generation.eos
    suppressed = frozenset(core.generation.suppressed)
    steering = core.input_processor.sites.steering(params.steering_vectors)
    for raw, result in zip(
        raw_requests,
        core.input_processor.request_inputs(raw_requests, None, blocks=True),
        strict=True,
    ):
        assert not isinstance(result, Exception)
        if (request_input := result[1]).embeds:
            Prompt.parse(raw.prompt).refuse_embeds("beam_search")
        steps = min(params.max_tokens, core.config.max_model_len - len(request_input.ids))
        root = BeamSearchSequence(request_input.ids.tolist(), [])
        branch = call.params
        if params.steering_vectors:
            branch = dataclasses.replace(branch, steering_vectors=params.steering_vectors)
            branch.lengths = len(root.tokens), len(root.tokens) + steps - 1
            steering.for_prompt(*branch.lengths)
        searches.append(
            _Search(request_input, raw.lora_request, params, eos, suppressed, steps, [root], branch)
        )
    return searches


def _step(call: Call, searches: list[_Search]) -> None:
    """Advances all of these searches by one token, in one batch of requests."""
    beams = [(search, beam) for search in searches for beam in search.beams]
    inputs = ((search.request_input, beam.tokens) for search, beam in beams)
    prompts = [Prompt(None, ids, its.cache_salt, images=its.images) for its, ids in inputs]
    adapters = [search.lora_request for search, _ in beams]
    branches = [search.branch for search, _ in beams]
    outputs = Call(call.caller, prompts, branches, adapters).outputs(False, continuing=True)
    proposals = (output.error or output.outputs[0].logprobs[0] for output in outputs)
    for search in searches:
        search.advance(proposals)
