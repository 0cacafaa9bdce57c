"""Each encoder with each feature that depends on its layers, against transformers."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from jaxllm import LLM, PoolingParams, SteeringVector
from jaxllm.lora.request import LoRARequest
from jaxllm.runner.model_runner import ModelRunner
from tests.lora.support import random_adapter
from tests.pooling.test_transformers import assert_close, encoded, forward
from tests.support import random_checkpoint, random_prompts, slow_case, tiny_llm

OTHERS = "distilbert", "electra", "modernbert-biased", "embeddinggemma"
FAMILIES = ["mpnet", "modernbert", *map(slow_case, OTHERS)]
# The longest has keys beyond the reach of MPNet's biases. 1 is MPNet's padding token.
PROMPTS = [*random_prompts([1, 190, 17, 60]), [5, 1, 1, 9, 7]]
SIZES = {"max_model_len": 192, "max_num_batched_tokens": 256}


def states(llm, prompts=PROMPTS, **options):
    return encoded(llm, "token_embed", prompts, use_activation=False, **options)


@pytest.fixture(scope="module", params=FAMILIES)
def encoder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = random_checkpoint(request.param, folder, "")
    with tiny_llm(folder, **SIZES) as llm:
        yield llm, model, folder


def test_every_tokens_state(encoder):
    llm, model, _ = encoder
    assert_close(states(llm), [forward(model, prompt) for prompt in PROMPTS])
    with pytest.raises(RuntimeError, match="generat"):
        llm.generate([PROMPTS[0]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"attention_backend": "xla"},
        {"batch_invariant": True},
        # Only the first tokens of a step this large are read, so its last layer may be smaller.
        {"max_num_batched_tokens": 1024, "max_num_seqs": 16},
    ],
    ids=str,
)
def test_the_first_tokens_state_in_other_engines(encoder, options):
    _, model, folder = encoder
    llm = tiny_llm(folder, pooler_config={"pooling_type": "CLS"}, **SIZES | options)
    prompts = PROMPTS + random_prompts([150] * 4, seed=1)
    found = encoded(llm, "embed", prompts, use_activation=False)
    assert_close(found, [forward(model, prompt)[0] for prompt in prompts])


@pytest.mark.slow
def test_an_adapter_and_a_steered_head(encoder, tmp_path):
    import torch

    _, base, folder = encoder
    names = [n for n, m in base.named_modules() if isinstance(m, torch.nn.Linear) and "layer" in n]
    model = random_adapter(base, tmp_path, target_modules=names)
    llm = tiny_llm(folder, enable_lora=True, **SIZES)
    options = {"pooling_task": "token_embed", "lora_request": LoRARequest("a", 1, tmp_path)}
    outputs = llm.encode(PROMPTS, PoolingParams(use_activation=False), use_tqdm=False, **options)
    assert_close([o.outputs.data for o in outputs], [forward(model, p) for p in PROMPTS])

    projections = "attn.o", "attn.Wo", "out_lin", "o_proj", "attention.output.dense"
    output = base.get_submodule(next(n for n in names if n.endswith(projections)))
    vector = np.random.default_rng(0).normal(size=output.in_features).astype(np.float32)
    with output.register_forward_pre_hook(lambda _, inputs: inputs[0] + torch.tensor(vector)):
        expected = [forward(base, prompt) for prompt in PROMPTS]
    assert_close(states(llm, steering_vectors=[SteeringVector((0, "heads"), vector)]), expected)


@pytest.mark.slow
def test_a_step_of_gradient_descent_is_saved_and_exported(encoder, tmp_path):
    import torch
    from transformers import AutoModel

    _, base, folder = encoder
    llm, expected = tiny_llm(folder, **SIZES), copy.deepcopy(base)
    # torch gives a padding token's embedding no gradient, so those ids are left out.
    tokens, mask = np.array(random_prompts([150] * 2)).clip(2), np.ones((2, 150), int)
    mask[0, :7] = mask[1, 30:] = 0
    for row, real in zip(tokens, mask, strict=True):
        (expected(torch.tensor(row[real == 1][None]))[0].sin().sum() / 1e4).backward()
    torch.optim.SGD(expected.parameters(), lr=1).step()

    def loss(model):
        return (jnp.sin(model.hidden_states(tokens, mask)) * mask[..., None]).sum() / 1e4

    llm.update_weights(jax.tree.map(np.subtract, llm.model, jax.jit(jax.grad(loss))(llm.model)))
    llm.save(tmp_path / "saved")
    llm.export(tmp_path / "exported")
    exported = AutoModel.from_pretrained(tmp_path / "exported")
    for name, tensor in expected.state_dict().items():
        if "pooler" not in name:
            torch.testing.assert_close(exported.state_dict()[name], tensor, atol=2e-5, rtol=1e-4)
    trained = [forward(exported, prompt) for prompt in PROMPTS[1:3]]
    np.testing.assert_allclose(trained[0], forward(expected, PROMPTS[1]), atol=5e-3)
    assert_close(states(tiny_llm(tmp_path / "saved", **SIZES), PROMPTS[1:3]), trained)


@pytest.mark.parametrize("unit", ["Sequence", slow_case("Token")])
@pytest.mark.parametrize(
    "name", ["modernbert-biased", *map(slow_case, ("modernbert", "mpnet", *OTHERS[:2]))]
)
def test_classifiers(tmp_path, name, unit):
    model = random_checkpoint(name, tmp_path, f"For{unit}Classification", num_labels=3)
    task = "classify" if unit == "Sequence" else "token_classify"
    found = encoded(tiny_llm(tmp_path, **SIZES), task, PROMPTS)
    assert_close(found, [softmax(forward(model, prompt), axis=-1) for prompt in PROMPTS])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head"),
    [
        *((name, "ForMaskedLM") for name in ("mpnet", "distilbert", "electra", "modernbert")),
        ("electra", "ForPreTraining"),
    ],
)
def test_heads_for_pretraining_pass_in_silence(tmp_path, name, head, caplog):
    model = random_checkpoint(name, tmp_path, head)
    assert_close(
        states(tiny_llm(tmp_path, **SIZES)), [forward(model.base_model, p) for p in PROMPTS]
    )
    assert not [each for each in caplog.records if each.name.startswith("jaxllm")]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mpnet", {"relative_attention_num_buckets": 16}),
        ("modernbert", {"classifier_activation": "mish"}),
        ("modernbert", {"global_rope_theta": 10.0}),
        ("modernbert", {"global_attn_every_n_layers": 2}),
        ("electra", {"is_decoder": True}),
    ],
)
def test_a_field_that_cannot_be_followed_is_named(tmp_path, name, changes):
    random_checkpoint(name, tmp_path, "ForSequenceClassification")
    with pytest.raises(ValueError, match=next(iter(changes))):
        tiny_llm(tmp_path, hf_overrides=changes)


def test_an_unknown_architecture_gets_the_nearest_families(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["Qwen2MoeForCausalLM"]}))
    with pytest.raises(ValueError, match=r"Qwen3MoeForCausalLM.*Adding a family") as raised:
        tiny_llm(tmp_path)
    assert "Llama" not in str(raised.value)


TEXTS = ["Berlin has 3.7 million people.", "", "Ein Vogel flog über 東京.", "A long text. " * 90]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/all-mpnet-base-v2", "ibm-granite/granite-embedding-small-english-r2"],
)
def test_published_embedders(name, caplog):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": "float32"})
    with LLM(name, dtype="float32") as llm:
        found = llm.embed(TEXTS, use_tqdm=False).embeddings
    np.testing.assert_allclose(found, model.encode(TEXTS), atol=2e-5, rtol=1e-4)
    assert not [each for each in caplog.records if each.name.startswith("jaxllm")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head", "task"),
    [
        ("answerdotai/ModernBERT-base", "", "token_embed"),
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "ForSequenceClassification",
            "classify",
        ),
    ],
)
def test_published_encoders(name, head, task, caplog):
    import transformers

    model = getattr(transformers, f"AutoModel{head}").from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with LLM(name, dtype="float32") as llm:
        found = encoded(llm, task, TEXTS, use_activation=False)
    for text, ours in zip(TEXTS, found, strict=True):
        np.testing.assert_allclose(ours, forward(model, tokenizer(text).input_ids), atol=2e-3)
    assert not [each for each in caplog.records if each.name.startswith("jaxllm")]


def test_short_texts_do_not_fill_the_step_that_the_longest_would_need(tmp_path, monkeypatch):
    model, sizes = random_checkpoint("modernbert", tmp_path, ""), []
    execute = ModelRunner.execute_model

    def noting(runner, scheduled):
        sizes.append(len(scheduled.rows))
        return execute(runner, scheduled)

    monkeypatch.setattr(ModelRunner, "execute_model", noting)
    prompts = random_prompts([190, 30, 30, 30, 30])
    found = states(tiny_llm(tmp_path, max_model_len=192, max_num_batched_tokens=64), prompts)
    assert_close(found, [forward(model, prompt) for prompt in prompts])
    assert sizes == [190, 60, 60]
