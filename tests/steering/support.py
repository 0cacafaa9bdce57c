"""Steering as forward hooks on transformers' model."""

import contextlib

import numpy as np

from jaxllm import SamplingParams, SteeringVector
from tests.support import random_prompts, reference_logprobs, run


def direction(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape or 96).astype(np.float32)


@contextlib.contextmanager
def hooked(model, vectors, prompt_length):
    import torch

    def hook(steering):
        def change(module, args):
            x, vector = args[0].clone(), torch.tensor(steering.vector.copy())
            at = {
                "all": slice(None),
                "prompt": slice(prompt_length),
                "generated": slice(prompt_length, None),
            }.get(steering.positions) or [p + prompt_length * (p < 0) for p in steering.positions]
            if steering.mode == "add":
                x[0, at] += steering.scale * vector
            elif steering.mode == "replace":
                x[0, at] = steering.scale * vector
            else:
                unit = vector / vector.norm(dim=-1, keepdim=True)
                x[0, at] -= steering.scale * (x[0, at] * unit).sum(-1, keepdim=True) * unit
            return x, *args[1:]

        return change

    readers = [*model.model.layers, model.model.norm]  # Each reads the residual of its index.
    handles = [readers[each.layer].register_forward_pre_hook(hook(each)) for each in vectors or ()]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def mixed_batch(width=96, depth=2):
    """Returns prompts that share a prefix, and a list of steering vectors or None for each."""

    def vector(layer, seed, rows=(), **options):
        return SteeringVector(layer, direction(seed, *rows, width), **options)

    settings = [
        None,
        [vector(1, 0, scale=2.0)],
        [vector(1, 0, scale=-1.0)],
        [vector(0, 1, positions="prompt", scale=0.2), vector(-1, 2, positions="generated")],
        [vector(n, 3, mode="ablate") for n in range(depth + 1)],
        [vector(1, 4, (3,), mode="replace", positions=[-1, 17, 0], scale=0.5)],
        [
            vector(1, 5, scale=3),
            vector(1, 6, mode="ablate", scale=0.5),
            vector(1, 7, positions=[41]),
        ],
        [vector(1, 0, scale=2.0, positions="generated")],
        None,
    ]
    return random_prompts([2, 2, 9, 30, 1, 5, 4, 2, 7], shared=35), settings


def assert_hooks_agree(llm, model, prompts, settings, tokens=12, **options):
    params = [
        SamplingParams(temperature=0, max_tokens=tokens, logprobs=3, steering_vectors=each)
        for each in settings
    ]
    outputs = run(llm, prompts, params, **options)
    for prompt, vectors, output in zip(prompts, settings, outputs, strict=True):
        [sample] = output.outputs
        with hooked(model, vectors, len(prompt)):
            rows = reference_logprobs(model, prompt + sample.token_ids)[len(prompt) - 1 : -1]
        for position, row in zip(sample.logprobs, rows, strict=True):
            found = [score.logprob for score in position.values()]
            np.testing.assert_allclose(found, row[list(position)], atol=5e-4)
    return outputs
