"""Steering in scores, labels, embeddings and beams, and grids of patches, against hooks."""

import types

import numpy as np
import pytest

from jaxllm import LLM, PoolingParams, SteeringVector
from jaxllm.sampling_params import BeamSearchParams
from tests.steering.support import direction, hooked, inner_batch
from tests.support import (
    TIGHT,
    assert_idle,
    random_checkpoint,
    random_prompts,
    reference_logprobs,
    slow_case,
    tiny_llm,
)

LABELS = ["t7", "t8", "t7 t9 t10", "t20 t21"]


def with_words(folder, **options):
    """Builds an engine whose token n is the word "tn"."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"t{n}": n for n in range(301)}, "t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(f"{folder}-words")
    return LLM(folder, tokenizer=f"{folder}-words", **{"dtype": "float32"} | TIGHT | options)


def label_logprob(model, prompt, label, vectors=None):
    ids = [int(word[1:]) for word in label.split()]
    with hooked(model, vectors, len(prompt)):
        rows = reference_logprobs(model, prompt + ids[:-1])[len(prompt) - 1 :]
    return rows[np.arange(len(ids)), ids].sum()


@pytest.fixture(scope="module")
def worded(checkpoint):
    folder, model = checkpoint("qwen2")
    return with_words(folder, num_gpu_blocks_override=11), model


def test_loglikelihood_and_select(worded):
    (llm, model), labels = worded, [f" {label}" for label in LABELS]
    prompts, settings = inner_batch(model)
    prompts, settings = prompts + prompts[:1], settings + settings[1:2]  # These two are no twins.
    expected = [
        [label_logprob(model, prompt, label, vectors) for label in labels]
        for prompt, vectors in zip(prompts, settings, strict=True)
    ]
    found = llm.select(prompts, labels, steering_vectors=settings, use_tqdm=False)
    np.testing.assert_allclose(found.logprobs, expected, atol=1e-3)
    pairs = [(prompt, [7, 9, 10]) for prompt in prompts]
    scores = llm.loglikelihood(pairs, steering_vectors=settings, use_tqdm=False)
    np.testing.assert_allclose([s.logprob for s in scores], np.array(expected)[:, 2], atol=1e-3)
    [shared] = llm.loglikelihood(pairs[2:3], steering_vectors=settings[2], use_tqdm=False)
    assert shared.logprob == pytest.approx(expected[2][2], abs=1e-3)
    options = {"steering_vectors": [None, [SteeringVector(9, direction(0))]], "on_error": "skip"}
    good, bad = llm.loglikelihood(pairs[:2], use_tqdm=False, **options)
    assert not good.error and bad.error.startswith("Pair at index 1: layer must")
    assert_idle(llm)


def test_beams(worded):
    llm, model = worded
    prompts, settings = inner_batch(model)
    vectors = settings[2] + settings[3]
    params = BeamSearchParams(3, 4, ignore_eos=True, steering_vectors=vectors)
    for prompt, output in zip(prompts[:2], llm.beam_search(prompts[:2], params), strict=True):
        beams = [(0.0, prompt)]
        for _ in range(4):
            with hooked(model, vectors, len(prompt)):
                rows = [reference_logprobs(model, tokens)[-1] for _, tokens in beams]
            more = zip(beams, rows, strict=True)
            grown = [(s + x, [*ids, t]) for (s, ids), row in more for t, x in enumerate(row)]
            beams = sorted(grown, reverse=True)[:3]
        assert [beam.tokens for beam in output.sequences] == [tokens for _, tokens in beams]
        assert output.sequences[0].cum_logprob == pytest.approx(beams[0][0], abs=1e-3)


@pytest.mark.parametrize("name", ["qwen2", slow_case("bert")])
def test_embeddings(paired, tmp_path, name):
    import torch

    llm, model = paired
    if name == "bert":
        model = random_checkpoint(name, tmp_path, head="")
        llm = tiny_llm(str(tmp_path), max_num_batched_tokens=128)
    width, prompts = model.config.hidden_size, random_prompts([20, 20, 7])
    sites = 1, (0, "heads"), (0, "attention"), (1, "mlp")
    vectors = [SteeringVector(site, direction(n, width), 0.3) for n, site in enumerate(sites)]
    prompts, settings = [*prompts, prompts[0]], [vectors, None, vectors[1:], vectors[:1]]
    params = [PoolingParams(steering_vectors=each, use_activation=False) for each in settings]
    found = llm.embed(prompts, params, use_tqdm=False).embeddings
    for prompt, own, row in zip(prompts, settings, found, strict=True):
        with hooked(model, own, len(prompt)), torch.no_grad():
            states = model.base_model(torch.tensor([prompt])).last_hidden_state[0]
        np.testing.assert_allclose(row, states[0 if name == "bert" else -1], atol=5e-4)


def assert_grid_agrees(llm, model, part, length=21, atol=1e-3):
    source, target = random_prompts([length - 2] * 2, seed=2, shared=2)
    labels = [f" {label}" for label in LABELS[:3]]
    grid = llm.patch(source, target, labels, part=part, use_tqdm=False)
    for prompt, found in (source, grid.source_logprobs), (target, grid.target_logprobs):
        expected = [label_logprob(model, prompt, label) for label in labels]
        np.testing.assert_allclose(found, expected, atol=atol)
    layers, heads = model.config.num_hidden_layers, model.config.num_attention_heads
    assert grid.logprobs.shape == (layers, heads if part == "heads" else length, 3)
    cells = [*np.ndindex(grid.logprobs.shape[:2])]
    for layer, column in cells if len(cells) < 30 else cells[1::2]:
        name = (layer, part, column) if part == "heads" else (layer, part)
        with hooked(model, [], 0, [name]) as states:
            reference_logprobs(model, source)
        at = [*range(length)] if part == "heads" else [column]
        patch = types.SimpleNamespace(
            layer=name, vector=states[name][at], scale=1, positions=tuple(at), mode="replace"
        )
        expected = [label_logprob(model, target, label, [patch]) for label in labels]
        np.testing.assert_allclose(grid.logprobs[layer, column], expected, atol=atol)
    assert_idle(llm)
    # What the grid left in the prefix cache serves a plain request.
    [after] = llm.select([[*target, 5]], labels[:1], use_tqdm=False)
    assert after.logprobs[0] == pytest.approx(label_logprob(model, [*target, 5], "t7"), abs=atol)


@pytest.mark.parametrize("part", ["residual", "heads", slow_case("attention"), slow_case("mlp")])
def test_a_grid_of_patches(worded, part):
    assert_grid_agrees(*worded, part)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["residual", "heads", "mlp"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_moe", {"max_num_batched_tokens": 512, "max_num_seqs": 32}),
        ("qwen3_5", {}),
        ("gemma4", {}),
        ("gpt_oss", {"enable_prefix_caching": False, "attention_backend": "xla"}),
    ],
)
def test_grids_of_other_families(checkpoint, name, options, part):
    folder, model = checkpoint(name)
    assert_grid_agrees(with_words(folder, **options), model, part, length=37)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "part"), [(62, "heads"), (63, "residual"), (65, "heads")])
def test_grids_around_longropes_short_context(checkpoint, length, part):
    folder, model = checkpoint("phi3-longrope")  # Its short context is 64.
    assert_grid_agrees(with_words(folder), model, part, length=length)


def test_a_grid_needs_prompts_of_one_length_and_a_known_part(worded):
    with pytest.raises(ValueError, match="source has 2 tokens and the target 3"):
        worded[0].patch("t1 t2", "t1 t2 t3", [" t4"])
    with pytest.raises(ValueError, match="part must be one of"):
        worded[0].patch("t1", "t2", [" t4"], part="ffn")


def test_a_family_that_offers_no_such_site_is_refused(checkpoint, monkeypatch):
    from jaxllm import ModelRegistry
    from jaxllm.models import registry
    from jaxllm.models.llama import LlamaLayer
    from jaxllm.models.qwen import Qwen2

    class OwnLayer(LlamaLayer):
        def mlp(self, x):
            return self.down(self.gate_up.gated(x, self.activation), wide=True)

    class Own(Qwen2):
        layer_class = OwnLayer

    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
    ModelRegistry.register_model("OwnForCausalLM", Own)
    folder, _ = checkpoint("qwen2")
    llm = tiny_llm(folder, hf_overrides={"architectures": ["OwnForCausalLM"]})
    with pytest.raises(ValueError, match="OwnLayer does not offer it"):
        llm.loglikelihood([([1], [2])], steering_vectors=SteeringVector((0, "mlp"), direction(0)))
    llm._core.input_processor.sites.steering([SteeringVector((0, "heads"), direction(0))])
