"""Times a grid of patches, and harvesting a middle layer, against transformers with hooks.

    python -m benchmarks.interpretability
    python -m benchmarks.interpretability grid --model openai-community/gpt2 --tokens 40

For the grid, transformers runs all of a layer's positions as one batch, and computes only the last
logits. For harvesting it has no head, and batches texts that are sorted by length. It is timed both
as it is and with a hook that ends the pass. The first pass checks that the results agree.
"""

import argparse
import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import race
from benchmarks.jobs.texts import Texts
from benchmarks.lora import compare
from jaxllm import LLM, SamplingParams

_LABELS, _BATCH = [" the", " a"], 16
Job = Callable[[list[list[int]]], Any]  # It maps prompts to an array of results.


class _Enough(Exception):
    """Ends transformers' pass at the layer that is read."""


def grid_with_hooks(model: Any, labels: list[int], prompts: list[list[int]]) -> Any:
    import torch

    source, target = torch.tensor(prompts)
    at, rows = torch.arange(len(target)), []
    with torch.inference_mode():
        states = model.base_model(source[None], output_hidden_states=True).hidden_states
        for layer, own in zip(_layers(model), states, strict=False):

            def patch(_: Any, args: Any, own: Any = own) -> None:
                args[0][at, at] = own[0]

            with layer.register_forward_pre_hook(patch):
                logits = model(target.repeat(len(at), 1), logits_to_keep=1, use_cache=False).logits
            rows.append(logits[:, -1].float().log_softmax(-1)[:, labels])
    return torch.stack(rows).numpy()


def harvest_with_hooks(model: Any, layer: int, stops: bool, prompts: list[list[int]]) -> Any:
    import torch

    found: dict[int, Any] = {}
    order = sorted(range(len(prompts)), key=lambda n: len(prompts[n]))

    def keep(_: Any, args: Any) -> None:
        found.update({n: args[0][row, : len(prompts[n])].float() for row, n in enumerate(some)})
        if stops:
            raise _Enough

    with torch.inference_mode(), _layers(model)[layer].register_forward_pre_hook(keep):
        for start in range(0, len(order), _BATCH):
            some = order[start : start + _BATCH]
            # Padding on the right needs no mask, which would only slow attention down.
            ids = [torch.tensor(prompts[n]) for n in some]
            with contextlib.suppress(_Enough):
                model.base_model(torch.nn.utils.rnn.pad_sequence(ids, True), use_cache=False)
    return np.concatenate([found[n] for n in range(len(prompts))])


def _layers(model: Any) -> Any:
    return getattr(model.base_model, "layers", None) or model.base_model.h


def race_jobs(
    label: str, ours: Job, peers: dict[str, Job], prompts: Callable[[int], Any], rounds: int
) -> None:
    """Checks each peer's results against jaxllm's, and then prints the ratio of their rates."""

    def rate(job: Job, seed: int) -> float:
        given, begun = prompts(seed), time.perf_counter()
        job(given)
        return sum(map(len, given)) / (time.perf_counter() - begun)

    found = ours(prompts(0))
    for name, peer in peers.items():
        expected = peer(prompts(0))
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        print(f"The results differ by {error:.1e} of their size.")
        rates = (functools.partial(rate, job) for job in (ours, peer))
        compare(f"{label} / {name}", next(rates), next(rates), rounds)


def main() -> None:
    import torch
    from transformers import AutoModelForCausalLM

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["grid", "harvest"], help="grid or harvest")
    parser.add_argument("--model", default=race.MODEL)
    parser.add_argument("--tokens", type=int, default=20, help="the length of the grid's prompts")
    parser.add_argument("--texts", type=int, default=48, help="each has 10 to 80 words")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    llm = LLM(args.model, dtype=race.DTYPE, max_model_len=512)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, race.DTYPE))
    tokenizer, middle = llm.get_tokenizer(), len(_layers(model)) // 2

    def pair(seed: int) -> list[list[int]]:
        """The two differ in their first token, so that no cell of the grid is idle."""
        ids = tokenizer.encode(Texts("reference", seed).passage(args.tokens))[: args.tokens]
        return [[ids[0] + 1, *ids[1:]], ids]

    def texts(seed: int) -> list[list[int]]:
        drawn = Texts("library", seed)
        return [tokenizer.encode(drawn.passage(drawn.randint(10, 80))) for _ in range(args.texts)]

    def grid(prompts: list[list[int]]) -> Any:
        llm.reset_prefix_cache()
        return llm.patch(prompts[0], prompts[1], _LABELS, use_tqdm=False).logprobs

    def harvest(prompts: list[list[int]]) -> Any:
        llm.reset_prefix_cache()
        params = SamplingParams(max_tokens=0, prompt_hidden_states=[middle])
        outputs: Any = llm.generate(prompts, params, use_tqdm=False)
        return np.concatenate([each.prompt_hidden_states[middle] for each in outputs])

    if "grid" in args.jobs:
        labels = [tokenizer.encode(label, add_special_tokens=False)[0] for label in _LABELS]
        peer = functools.partial(grid_with_hooks, model, labels)
        race_jobs("grid", grid, {"hooks": peer}, pair, args.rounds)
    if "harvest" in args.jobs:
        names = {"hooks": False, "hooks that end the pass": True}
        hooked = functools.partial(functools.partial, harvest_with_hooks, model, middle)
        peers: dict[str, Job] = {name: hooked(stops) for name, stops in names.items()}
        race_jobs("harvest", harvest, peers, texts, args.rounds)


if __name__ == "__main__":
    main()
