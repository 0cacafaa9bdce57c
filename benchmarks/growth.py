"""Times inputs whose cost could grow faster than their size, at one size and at ten times that.

    python -m benchmarks.growth

The model is a tiny random one with GPT-2's vocabulary, so that the host's work shows. Linear work
takes about ten times as long. Regexes and cumulative outputs are also compared with a simpler peer.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks.shapes import write_config
from jaxllm import LLM, SamplingParams
from jaxllm.exceptions import VLLMValidationError
from jaxllm.sampling_params import RequestOutputKind, StructuredOutputsParams

_TOKENIZER, _VOCABULARY = "openai-community/gpt2", 50257
_fresh = itertools.count()  # It makes each constraint new, so that none is already compiled.


def submit(llm: LLM, params: list[SamplingParams]) -> None:
    """Enqueues a request for each of the params and aborts it, so that no step runs."""
    llm.llm_engine.abort_request(llm.enqueue([[0]] * len(params), params))


def held_to(**constraint: Any) -> SamplingParams:
    """Returns sampling params with this structured output constraint."""
    return SamplingParams(structured_outputs=StructuredOutputsParams(**constraint), max_tokens=999)


def look_aheads(llm: LLM, count: int) -> None:
    words = (f"{next(_fresh):x}_" for _ in range(count))
    submit(llm, [held_to(regex="".join(f"(?=.*{word})" for word in words) + ".*")])


def one_of(llm: LLM, count: int) -> None:
    submit(llm, [held_to(json={"oneOf": [{"const": next(_fresh)} for _ in range(count)]})])


def own_params(llm: LLM, count: int) -> None:
    allowed = list(range(20_000))
    submit(llm, [SamplingParams(seed=seed, allowed_token_ids=allowed) for seed in range(count)])


def schemas_in_turn(llm: LLM, count: int) -> None:
    params = [held_to(json={"required": [f"key{next(_fresh)}"]}) for _ in range(count)]
    for each in params * 2:
        submit(llm, [each])


def streamed(kind: RequestOutputKind, sized: str, **options: Any) -> Callable[[LLM, int], None]:
    """Returns a case that streams one request, whose param named `sized` is set to the size."""

    def run(llm: LLM, size: int) -> None:
        params = SamplingParams(output_kind=kind, ignore_eos=True, **options, **{sized: size})  # type: ignore[arg-type]
        for _ in llm.stream([0], params):
            pass

    return run


def written(pattern: str) -> Callable[[LLM, int], None]:
    """Returns a case that generates under a regex, whose "N" becomes a new large number."""

    def run(llm: LLM, tokens: int) -> None:
        constraint = StructuredOutputsParams(regex=pattern.replace("N", str(99_999 + next(_fresh))))
        params = SamplingParams(structured_outputs=constraint, max_tokens=tokens, ignore_eos=True)
        llm.generate([0], params, use_tqdm=False)

    return run


def cases() -> dict[str, tuple[Callable[[LLM, int], None], int, Any]]:
    """Returns each case by name: its function, its smaller size, and its peer or None."""
    kinds = RequestOutputKind.CUMULATIVE, RequestOutputKind.DELTA
    samples, scores = (
        [streamed(kind, sized, **options) for kind in kinds]  # type: ignore[arg-type]
        for sized, options in (
            ("n", {"max_tokens": 8}),
            ("max_tokens", {"logprobs": 5, "flat_logprobs": True}),
        )
    )
    plain = written("[a-z ]+|N")
    return {
        "look-aheads": (look_aheads, 12, None),
        "oneOf of constants": (one_of, 400, None),
        "params with equal lists": (own_params, 200, None),
        "schemas in turn, twice": (schemas_in_turn, 65, None),
        "CUMULATIVE, samples": (samples[0], 1000, samples[1]),
        "CUMULATIVE, flat logprobs": (scores[0], 1000, scores[1]),
        "nested counts": (written("([a-z]{1,30} ?){1,N}"), 100, plain),
        "look-aheads, tokens": (written(r"(?=.*cat)(?=.*dog)(?=.*\d).{20,N}"), 100, plain),
    }


def seconds(function: Callable[[LLM, int], None], llm: LLM, size: int) -> float:
    begun = time.perf_counter()
    try:
        function(llm, size)
    except VLLMValidationError as error:
        print(f"  Refused at {size}: {error}")
    return time.perf_counter() - begun


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="beginnings of the cases' names; otherwise all")
    names = tuple(parser.parse_args().names) or ("",)
    with tempfile.TemporaryDirectory() as folder:
        write_config("tiny", folder, vocab_size=_VOCABULARY, max_position_embeddings=10_240)
        llm = LLM(folder, tokenizer=_TOKENIZER, load_format="dummy", max_num_seqs=16)
    for name, (function, size, peer) in cases().items():
        if name.startswith(names):
            seconds(function, llm, min(size, 20) // 2)  # This run compiles and imports.
            small, large = (seconds(function, llm, each) for each in (size, 10 * size))
            against = f", {large / seconds(peer, llm, 10 * size):.2f} of its peer" if peer else ""
            print(f"{name}: {small:.2f} s at {size}, {large:.2f} s at {10 * size}{against}")


if __name__ == "__main__":
    main()
