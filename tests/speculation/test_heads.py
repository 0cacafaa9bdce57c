"""EAGLE-3 and DFlash. A wrong head only drafts badly, so these tests look at its logits."""

import contextlib
import json
import random
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.card.heads import write_head_config
from benchmarks.shapes import write_config
from jaxllm import EngineArgs, SamplingParams
from jaxllm.engine.speculation.speculator import Acceptance
from jaxllm.engine.startup.build import plan_memory
from jaxllm.engine.startup.drafter import describe_speculation
from jaxllm.engine.startup.model_config import describe_model, pinned
from jaxllm.lora.request import LoRARequest
from jaxllm.models.formats import Int8
from jaxllm.runner.step import heads
from jaxllm.sampling_params import StructuredOutputsParams
from tests import support
from tests.card.support import card_checkpoint
from tests.lora.support import random_adapter
from tests.quantisation.support import quantised_pair
from tests.speculation.heads import DFlash, Eagle3
from tests.speculation.support import assert_same, counters, plainly, speculating
from tests.speculation.test_models import assert_plain_outputs, record_drafts, with_drafter
from tests.support import greedy, random_prompts, run, slow_case, tiny_llm

PROMPTS = random_prompts([3, 40, 17])  # The second is cut into chunks.
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
FEW_PAGES = {"num_gpu_blocks_override": 7, "max_model_len": 96}
FEW_LAYERS = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 1]}}


@pytest.fixture(autouse=True)
def always_draft(monkeypatch):
    monkeypatch.setattr(Acceptance, "rate", lambda self, evidence: 1.0)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return str(folder), support.random_checkpoint("qwen3", folder, num_hidden_layers=7)


@contextlib.contextmanager
def showing_logits():
    """Makes the heads that are started within return each row's logits after its token."""
    draw = heads._draw

    def with_logits(head, mode, logits, *inputs):
        tokens, last_sampled = draw(head, mode, logits, *inputs)
        return jnp.concatenate([tokens[:, None], logits], axis=1), last_sampled

    with mock.patch.object(heads, "_draw", with_logits):
        yield


def drafts_with_logits(llm, prompts, params, expected, **options):
    """Runs requests, and lists (tokens, draft, its logits) for each draft that the head makes.

    A random head is never right. So the target gets the `expected` tokens, with some spoilt.
    """
    proposer, rng, found = llm._core.loop.speculator.proposer, random.Random(0), []
    known = {tuple(each.prompt_token_ids): each.outputs[0].token_ids for each in expected}
    draft, propose, shown = proposer.runner.draft, proposer.propose, []

    def numbering(*arguments):
        """Returns each draw's number in place of its token."""
        drawn = np.asarray(draft(*arguments))
        shown[:] = drawn.reshape(-1, drawn.shape[2])
        return np.arange(len(shown)).reshape(drawn.shape[:2])

    def recording(lengths, scheduler):
        lengths = {seq: rng.choice([n, n, rng.randint(1, n)]) for seq, n in lengths.items()}
        drafts = {}
        for seq, numbers in propose(lengths, scheduler).items():
            rows = np.array([shown[n] for n in numbers])
            tokens = seq.tokens(0, len(seq)).tolist()
            found.append((tokens, rows[:, 0].astype(int).tolist(), rows[:, 1:]))
            right = known[tuple(seq.prompt.tolist())][len(seq.output) :][: len(numbers)]
            drafts[seq] = [token if rng.random() < 0.7 else 7 for token in right]
        return drafts

    with (
        mock.patch.object(proposer.runner, "draft", numbering),
        mock.patch.object(proposer, "propose", recording),
    ):
        outputs = run(llm, prompts, params, **options)
    return outputs, found


def assert_logits(llm, head, prompts=PROMPTS, tolerance=2e-3, length=14):
    """Compares every draft's logits with the reference, and then again after a prefix-cache hit."""
    params = greedy(length)
    second = [[*prompts[1][:21], *prompts[0]]]
    expected, after_hit = plainly(llm, prompts, params), plainly(llm, second, params)
    before = counters(llm)
    outputs, found = drafts_with_logits(llm, prompts, params, expected)
    _, drafted, accepted, *_ = counters(llm) - before
    assert 0 < accepted < drafted and len({len(draft) for _, draft, _ in found}) > 1
    cases = [(*each, None) for each in found]
    drafts_with_logits(llm, prompts[1:2], greedy(1), expected)  # It may have left the cache.
    [output], found = drafts_with_logits(llm, second, params, after_hit)
    cached = output.num_cached_tokens
    assert found and cached >= 16
    # The last cached position has read the token that followed it in the first prompt.
    cases += [(*each, {cached: prompts[1][cached]}) for each in found]
    for tokens, draft, logits, replaced in cases:
        np.testing.assert_allclose(logits, head.logits(tokens, draft, replaced), atol=tolerance)
        assert draft == logits.argmax(axis=1).tolist()
    return [*outputs, output], [*expected, *after_hit]


def engine_with(head, folder, build=tiny_llm, **options):
    """Starts an engine as a user would: a head in the speculators format is the only model."""
    if head.speculators:
        return with_drafter(head.folder, {}, build, **options)
    return with_drafter(folder, {"model": head.folder}, build, **options)


CASES = {
    "eagle3": (Eagle3, False, {"draft_vocab_size": 120}),
    "dflash": (DFlash, False, {}),
    "eagle3-narrow": (Eagle3, False, {"layers": {"hidden_size": 64}, "target_hidden_size": 96}),
    "eagle3-speculators": (Eagle3, True, {
        "draft_vocab_size": 120, "norm_before_residual": True, "norm_before_fc": True,
        "eagle_aux_hidden_state_layer_ids": [1, 5], "layers": {"head_dim": 24},
    }),
    "eagle3-speculators-qwen3": (Eagle3, True, {
        "fc_norm": True, "norm_output": True, "embed_requires_grad": True,
        "layers": {
            "model_type": "qwen3", "head_dim": 32, "num_hidden_layers": 2, "sliding_window": 19,
            **SLIDING,
        },
    }),
    "dflash-sliding": (DFlash, False, {"layers": {"sliding_window": 19, **SLIDING}}),
    "dflash-speculators": (DFlash, True, {"draft_vocab_size": 120}),
    "dflash-speculators-anchor": (DFlash, True, {
        "sample_from_anchor": True, "sliding_window_non_causal": True,
        "layers": {"sliding_window": 100, **SLIDING},
    }),
}  # fmt: skip


def written(case, target, folder):
    family, is_speculators, fields = CASES[case]
    return family(target[1], folder, speculators=target[0] if is_speculators else None, **fields)


@pytest.mark.parametrize("case", [*[*CASES][:2], *map(slow_case, [*CASES][2:])])
def test_draft_logits_are_the_references(target, tmp_path, case):
    head = written(case, target, tmp_path)
    with showing_logits():
        assert_same(*assert_logits(engine_with(head, target[0]), head))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "options"),
    [
        ("qwen3", Eagle3, {**FEW_PAGES, "async_scheduling": False}),
        ("qwen3", DFlash, {**FEW_PAGES, "attention_backend": "xla"}),
        (
            "qwen2",
            DFlash,
            {"batch_invariant": True, "max_num_seqs": 12},
        ),  # Its one table serves as both.
        ("qwen2-sliding", Eagle3, {}),  # It has several KV cache groups.
        ("mistral", DFlash, {}),  # Alone, it would free the pages behind its window.
        ("gemma2", DFlash, {}),  # It scales its embeddings.
        ("qwen3_5", DFlash, {}),
    ],
)
def test_draft_logits_with_other_targets_and_settings(tmp_path, name, family, options):
    kinds = {"layer_types": 2 * ["linear_attention", "full_attention"]} if "3_5" in name else {}
    model = support.random_checkpoint(name, tmp_path / "target", num_hidden_layers=4, **kinds)
    head = family(model, tmp_path / "head", **FEW_LAYERS if family is Eagle3 else {})
    # A hit needs a recurrent state, which a prompt saves only near its end.
    prompts = random_prompts([3, 22, 17]) if kinds else PROMPTS
    with showing_logits():
        llm = engine_with(head, str(tmp_path / "target"), **options)
        assert_same(*assert_logits(llm, head, prompts, length=30))
    assert bool(llm._core.scheduler.preemptions) == ("num_gpu_blocks_override" in options)
    assert (len(llm._core.scheduler.config.windows) > 1) == (name in ("qwen2-sliding", "gemma2"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize("case", ["eagle3", "dflash", "dflash-speculators-anchor"])
def test_a_head_draws_with_its_targets_noise(target, tmp_path, case, backend):
    """Where both find all tokens equally likely, only the same noise makes them agree."""
    family, is_speculators, fields = CASES[case]
    fields = {name: value for name, value in fields.items() if name != "draft_vocab_size"}
    head = family(target[1], tmp_path, speculators=is_speculators and target[0], **fields)
    head.tensors["norm.weight"][:] = 0
    head.save()
    llm = engine_with(head, target[0], attention_backend=backend)
    llm.update_weights({"model.norm.weight": np.zeros(96, np.float32)})
    params = [SamplingParams(seed=n, max_tokens=20, n=2, top_p=1 - n / 10) for n in range(3)]
    drafted, accepted = assert_plain_outputs(llm, PROMPTS, params)
    assert drafted == accepted > 50


@pytest.mark.slow
@pytest.mark.parametrize("case", ["eagle3", "dflash"])
def test_warm_up_and_sleep_beside_adapters_and_quantised_weights(target, tmp_path, case):
    head = written(case, target, tmp_path / "head")
    random_adapter(target[1], tmp_path / "adapter")
    lora = LoRARequest("a", 1, tmp_path / "adapter")
    llm = engine_with(head, target[0], quantization="int8", enable_lora=True)
    params = [greedy(12), SamplingParams(seed=1, top_k=9, max_tokens=12, n=2), greedy(3)]
    expected = plainly(llm, PROMPTS, params, lora_request=lora)
    llm.warmup(use_tqdm=False)
    with support.compilations() as compiled:
        assert_same(run(llm, PROMPTS, params, lora_request=lora), expected)
    assert not compiled and counters(llm)[1]
    drafts = record_drafts(llm, PROMPTS[2:], greedy(12))
    regrets = [
        np.diag(its.max(axis=1) - its[:, d]) for t, d in drafts for its in [head.logits(t, d)]
    ]
    assert (
        np.mean(np.concatenate(regrets)) < 0.1
    )  # The target's rounding moves the logits a little.
    llm.sleep()
    assert not any(each is not None for runner in llm._core.runners for each in runner.store.arrays)
    llm.wake_up()
    assert record_drafts(llm, PROMPTS[2:], greedy(12)) == drafts


@pytest.mark.slow
@pytest.mark.parametrize("family", [Eagle3, DFlash])
def test_draft_logits_after_text_that_a_constraint_forces(tmp_path, family):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(support.GPT2)
    head = family(model, tmp_path, draft_vocab_size=200)
    options = {"skip_tokenizer_init": False, "enable_prefix_caching": False}
    rule = StructuredOutputsParams(regex=r"( [a-z]{2,9}){3}, and after that( [a-z]{2,9}){6}\.")
    prompts, params = random_prompts([4, 19]), greedy(40, structured_outputs=rule)
    with showing_logits():
        llm = engine_with(head, support.GPT2, **options)
        expected = plainly(llm, prompts, params)
        outputs, found = drafts_with_logits(llm, prompts, params, expected)
    assert_same(outputs, expected)
    assert any("after that " in llm.get_tokenizer().decode(tokens) for tokens, *_ in found)
    for tokens, draft, logits in found:
        np.testing.assert_allclose(logits, head.logits(tokens, draft), atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", [Eagle3, DFlash])
def test_a_quantised_head_of_a_quantised_checkpoint(tmp_path, family):
    card_checkpoint("llama3", tmp_path / "source", num_hidden_layers=4)
    folder, model = quantised_pair(str(tmp_path / "source"), tmp_path, "awq")
    head = family(model, tmp_path / "head", **FEW_LAYERS if family is Eagle3 else {})
    with showing_logits():
        llm = with_drafter(folder, {"model": head.folder, "quantization": "int8"})
        assert_logits(llm, head, tolerance=0.4)  # The logits' spread is 1.5.
    assert isinstance(llm._core.runners[1].model.layers[0].down.format, Int8)


def described(model, **settings):
    args = pinned(EngineArgs(model, dtype="float32", **settings))
    return args, describe_speculation(args, *describe_model(args))


@pytest.mark.parametrize(
    ("case", "length", "borrows"),
    [
        ("eagle3", 3, (True, False)),
        ("eagle3-narrow", 3, (False, False)),
        ("eagle3-speculators-qwen3", 5, (False, False)),
        ("dflash", 5, (True, True)),
        ("dflash-speculators", 5, (True, False)),
    ],
)
def test_a_checkpoint_gives_the_method_and_the_length(target, tmp_path, case, length, borrows):
    head = written(case, target, tmp_path)
    found = described(target[0], spec_model=head.folder)[1]
    assert (found.config.method, found.config.num_speculative_tokens) == (head.method, length)
    assert found.head.borrows == borrows
    if head.speculators:
        args, found = described(head.folder, spec_tokens=2)
        assert args.model == target[0] and found.drafter[0].model == head.folder
        assert found.config.num_speculative_tokens == 2
        assert described(head.folder, spec_method="ngram")[1].head is None


def test_a_head_that_only_its_name_shows(target, tmp_path):
    head = Eagle3(target[1], tmp_path / "Tiny_EAGLE3", draft_vocab_size=301)
    fields = json.loads((path := Path(head.folder, "config.json")).read_text())
    path.write_text(json.dumps({k: v for k, v in fields.items() if k != "draft_vocab_size"}))
    assert described(target[0], spec_model=head.folder)[1].config.method == "eagle3"


@pytest.mark.parametrize(
    ("case", "changes", "config", "cause"),
    [
        ("eagle3", {"hidden_size": 64}, {}, "hidden size of 64, not 96"),
        ("eagle3", {"vocab_size": 5000}, {}, "vocabulary of 5000"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [2, 8]}, {}, "the model has 7"),
        ("eagle3", {"eagle_config": 3}, {}, "eagle_config"),
        ("eagle3", {"parallel_drafting": True}, {}, "parallel_drafting"),
        ("eagle3", {"num_attention_heads": "many"}, {}, "num_attention_heads"),
        ("eagle3", {}, {"method": "dflash"}, "be 'eagle3'"),
        ("eagle3", {}, {"quantization": "int3"}, "int3"),
        ("dflash", {"num_target_layers": 36}, {}, "depth of 36, not 7"),
        ("dflash", {"dflash_config": {}}, {}, "mask_token_id"),
        ("dflash", {"layer_types": ["sliding_attention"] * 2}, {}, "sliding_window"),
        ("dflash", {"architectures": ["Qwen3DSparkModel"]}, {}, "dspark"),
        ("dflash-speculators", {"speculators_model_type": "peagle"}, {}, "peagle"),
        ("dflash", None, {}, "Pickled weights"),
    ],
)
def test_an_unusable_head_warns(target, tmp_path, caplog, case, changes, config, cause):
    head, path = written(case, target, tmp_path), tmp_path / "config.json"
    if changes is None:
        (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    path.write_text(json.dumps(json.loads(path.read_text()) | (changes or {})))
    assert described(target[0], speculative_config={"model": head.folder, **config})[1] is None
    assert "without speculation" in caplog.text and cause in caplog.text


@pytest.mark.parametrize("case", ["eagle3", "dflash-sliding", "dflash-speculators"])
def test_no_field_of_a_heads_config_stops_the_engine(target, tmp_path, case):
    head, path, rng = written(case, target, tmp_path), tmp_path / "config.json", random.Random(0)
    args, text, refused = EngineArgs(target[0], spec_model=head.folder), path.read_text(), 0
    model = describe_model(args)
    for _ in range(25):
        fields = part = json.loads(text)
        while isinstance(part[name := rng.choice([*part])], dict) and rng.random() < 0.8:
            part = part[name]
        part[name] = rng.choice([None, 0, -1, 2.5, "x", [], [None], {"a": 1}, True])
        path.write_text(json.dumps(fields))
        refused += describe_speculation(args, *model) is None
    assert refused > 5


@pytest.mark.slow
def test_an_engine_runs_without_a_head_whose_tensors_are_wrong(target, tmp_path, caplog):
    head = written("dflash", target, tmp_path)
    head.tensors["fc.weight"] = head.tensors["fc.weight"][:, :96].copy()
    head.save()
    llm = tiny_llm(target[0], **speculating({"model": head.folder}))
    assert "without speculation" in caplog.text and "fc.weight has shape" in caplog.text
    support.assert_greedy(target[1], run(llm, PROMPTS, greedy(4)), 4, slack=1e-3)


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_cards_plan_has_a_page_of_the_heads_for_each_of_the_targets(tmp_path, caplog, method):
    model = write_config("llama-3.1-8b", tmp_path)
    head = write_head_config(method, model, tmp_path / "head")
    alone, both = (
        plan_memory(EngineArgs(model, max_model_len=8192, spec_model=each), "h100")
        for each in (None, head)
    )
    assert not caplog.text and 0.97 * both.limit < both.total <= both.limit
    # The bytes of its own weights are counted by hand. Its steps take the rest.
    weights, layers = (0.8e9, 1) if method == "eagle3" else (2.1e9, 5)
    assert weights < both.drafter - both.cache * layers / 32 < weights + 3e9
    assert both.cached_tokens > 0.75 * alone.cached_tokens


@pytest.mark.slow
def test_a_head_as_the_only_model_is_planned_and_its_target_is_the_adapters_base(target, tmp_path):
    head = written("eagle3-speculators", target, tmp_path)
    named = EngineArgs(target[0], speculative_config={"model": str(head.folder)})
    plans = [plan_memory(args, "l4") for args in (EngineArgs(str(head.folder)), named)]
    assert plans[0].drafter == plans[1].drafter > 0
    llm = engine_with(head, target[0], enable_lora=True)
    llm.export_lora(llm.create_adapter(rank=2).request(), tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert Path(config["base_model_name_or_path"]).samefile(target[0])
    assert Path(llm.model_config.model).samefile(target[0])
