"""Compares the engine's greedy tokens with transformers', on a tiny random checkpoint."""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.card.machine import Machine
from benchmarks.card.report import Result
from benchmarks.shapes import write_config
from jaxllm import LLM, SamplingParams

_TOKENS = 12
# The logits of this model have a standard deviation of about 1.2, so a wrong token is about 3 below
# the best. Rounding to these types lets a token win that is at most so far below.
_SLACK = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.3}


def check(machine: Machine, backend: str) -> Iterator[Result]:
    """Generates greedily, and exits if transformers scores a token too far below its best.

    The batch limits make the engine cut prompts into chunks, and reuse a prefix.
    """
    import torch

    rng = np.random.default_rng(0)
    prefix = rng.integers(500, size=40).tolist()
    prompts = [prefix + rng.integers(500, size=n).tolist() for n in (1, 150, 17, 300, 64, 5)]
    with tempfile.TemporaryDirectory() as folder:
        reference = _saved_model(folder)
        llm = LLM(
            folder,
            dtype=machine.dtype,
            attention_backend=backend,
            skip_tokenizer_init=True,
            max_num_seqs=4,
            max_num_batched_tokens=16 if machine.small else 64,
            max_model_len=512,
            num_gpu_blocks_override=128,
        )
    params = SamplingParams(temperature=0, max_tokens=_TOKENS, ignore_eos=True)
    gaps = []
    for prompt, output in zip(prompts, llm.generate(prompts, params, use_tqdm=False), strict=True):
        tokens = list(output.outputs[0].token_ids)
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        gaps += (logits.amax(dim=1) - logits[range(_TOKENS), tokens]).tolist()
    slack = _SLACK[machine.dtype]
    yield {"tokens": len(gaps), "equal": gaps.count(0), "worst_gap": max(gaps), "slack": slack}
    if not max(gaps) <= slack:
        raise SystemExit(f"The {backend} backend chose a token that transformers would not.")


def _saved_model(folder: str) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "head_dim": 64, "num_attention_heads": 8}
    write_config("tiny", folder, **sizes, num_key_value_heads=2, initializer_range=0.15)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
    model.save_pretrained(folder)
    return model
