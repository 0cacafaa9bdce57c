"""Steering as forward hooks on transformers' model."""

import contextlib
import functools
import operator

import numpy as np

from jaxllm import SamplingParams, SteeringVector
from tests.support import random_prompts, reference_logprobs, run

_MLPS = "mlp", "block_sparse_moe", "shared_mlp", "mixer", "fc2", "output.dense"


def direction(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape or 96).astype(np.float32)


def _tap(model, name, change):
    """Registers `change` on a site's activations [batch, length, width], and returns its handle."""
    layer, part, *head = (name, "residual") if isinstance(name, int) else name
    base = getattr(model.base_model, "decoder", model.base_model)
    layers = _first(base, "layers", "h", "encoder.layer")

    def changed(x):
        size = _first(mixer, "head_v_dim", "v_head_dim", "head_dim", "head_size") if head else 0
        columns = slice(head[0] * size, (head[0] + 1) * size) if head else slice(None)
        rows = x.clone() if x.ndim == 3 else x[None].clone()
        rows[..., columns] = change(rows[..., columns].clone())
        return rows.reshape(x.shape)

    def before(module):
        return module.register_forward_pre_hook(lambda _, args: (changed(args[0]), *args[1:]))

    def after(module):
        return module.register_forward_hook(
            lambda _, __, y: (changed(y[0]), *y[1:]) if isinstance(y, tuple) else changed(y)
        )

    if part == "residual":  # Each of these reads the residual of its index.
        norm = _first(base, "norm", "norm_f", "ln_f", "final_layer_norm", "pooler")
        return before([*layers, norm][layer])
    if part == "mlp":
        return after(_first(layers[layer], *_MLPS))
    mixer = _first(layers[layer], "self_attn", "linear_attn", "mamba", "mixer", "attn", "attention")
    output = _first(mixer, "o_proj", "out_proj", "c_proj", "dense", "output.dense")
    return before(output) if part == "heads" else after(output)


def _first(module, *paths):
    for path in paths:
        with contextlib.suppress(AttributeError):
            if (found := operator.attrgetter(path)(module)) is not None:
                return found


@contextlib.contextmanager
def hooked(model, vectors, prompt_length, reads=()):
    """Applies steering vectors, or objects like them with torch's tensors, to a model.

    It yields a dict, in which each forward pass leaves [length, width] for the sites in `reads`.
    """
    import torch

    def change(steering, x):
        vector, scale = steering.vector, steering.scale
        vector = vector if torch.is_tensor(vector) else torch.tensor(vector.copy())
        at = {
            "all": slice(None),
            "prompt": slice(prompt_length),
            "generated": slice(prompt_length, None),
        }.get(steering.positions) or [p + prompt_length * (p < 0) for p in steering.positions]
        old, x = x[0, at], x.clone()
        if steering.mode == "add":
            x[0, at] = old + scale * vector
        elif steering.mode == "replace":
            x[0, at] = scale * vector
        else:
            unit = vector / vector.norm(dim=-1, keepdim=True)
            x[0, at] = old - scale * (old * unit).sum(-1, keepdim=True) * unit
        return x

    def read(name, x):
        found[name] = x[0].detach().numpy().copy()
        return x

    found = {}
    handles = [_tap(model, each.layer, functools.partial(change, each)) for each in vectors or ()]
    handles += [_tap(model, name, functools.partial(read, name)) for name in reads]
    try:
        yield found
    finally:
        for handle in handles:
            handle.remove()


def widths_of(model, names):
    with hooked(model, [], 0, names) as found:
        reference_logprobs(model, [1, 2])
    return {name: rows.shape[1] for name, rows in found.items()}


def inner_batch(model):
    """Returns prompts that share a prefix, and for each some steering inside the layers."""
    names = [(n, part) for n in (0, 1, -1) for part in ("heads", "attention", "mlp")]
    widths = widths_of(model, [*names, (0, "heads", 1), (1, "heads", 0), 1])

    def vector(name, seed, rows=(), **options):
        return SteeringVector(name, direction(seed, *rows, widths[name]), **options)

    settings = [
        None,
        [vector((0, "heads", 1), 0, mode="replace", scale=0.0), vector((1, "heads", 0), 1)],
        [vector((1, "mlp"), 2, positions="generated"), vector((0, "attention"), 3, mode="ablate")],
        [vector((-1, "heads"), 4, (2,), positions=[3, -1], mode="replace"), vector(1, 5)],
        [vector((0, "heads", 1), 6, mode="ablate", positions="prompt"), vector((0, "mlp"), 7)],
        [vector((-1, "attention"), 8, scale=0.5), vector((-1, "mlp"), 9, mode="ablate")],
        None,
    ]
    return random_prompts([2, 9, 30, 1, 5, 4, 7], shared=35), settings


def assert_readings_agree(llm, model, tokens=12, atol=1e-3):
    """Reads and steers every kind of site in one batch, beside requests that only read a prompt."""
    import torch

    prompts, settings = inner_batch(model)
    reads = [
        [(0, "heads"), (1, "mlp")],
        [(0, "heads", 1), (-1, "attention"), 1],
        [(1, "mlp"), (-1, "heads", 1)],
        [(0, "attention"), (-1, "mlp")],
    ]
    params = [
        SamplingParams(
            temperature=0,
            max_tokens=0 if n in (0, 4) else tokens,
            logprobs=3,
            steering_vectors=vectors,
            hidden_states=None if n in (0, 4) else reads[n % 4],
            prompt_hidden_states=reads[n % 4][: 1 if n == 4 else None],
            prompt_attentions=[0, -1][n % 2 :] if n in (1, 2, 6) else None,
        )
        for n, vectors in enumerate(settings)
    ]
    outputs = run(llm, prompts, params)
    for prompt, own, output in zip(prompts, params, outputs, strict=True):
        [sample], end = output.outputs, len(prompt)
        assert len(sample.token_ids) == own.max_tokens
        ids = torch.tensor([prompt + sample.token_ids])
        sites = own.hidden_states or own.prompt_hidden_states
        with hooked(model, own.steering_vectors, end, sites) as found, torch.no_grad():
            expected = model(ids, output_attentions=True)
        assert [*output.prompt_hidden_states] == own.prompt_hidden_states
        for name, rows in output.prompt_hidden_states.items():
            np.testing.assert_allclose(rows, found[name][:end], atol=atol, rtol=atol)
        for name in own.hidden_states or ():
            rows = found[name][end - 1 : -1]
            np.testing.assert_allclose(sample.hidden_states[name], rows, atol=atol, rtol=atol)
        for index in own.prompt_attentions or ():
            weights = expected.attentions[index][0, :, :end, :end]
            np.testing.assert_allclose(output.prompt_attentions[index], weights, atol=atol / 5)
        rows = expected.logits[0, end - 1 : -1].log_softmax(-1).numpy()
        for position, row in zip(sample.logprobs or (), rows, strict=True):
            scores = [score.logprob for score in position.values()]
            np.testing.assert_allclose(scores, row[list(position)], atol=atol)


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
