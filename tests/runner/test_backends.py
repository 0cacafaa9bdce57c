"""How kernels are chosen, tried on first use, and replaced when they are wrong."""

import dataclasses
import functools
import math
import sys
import types

import jax
import pytest

from benchmarks.shapes import write_config
from jaxllm import LLM, EngineArgs, SamplingParams
from jaxllm.engine.startup.model_config import describe_model
from jaxllm.engine.startup.refusal import plan_or_refuse
from jaxllm.engine.startup.sizing import Sizing
from jaxllm.models.formats import Quantised
from jaxllm.runner.devices.hardware import Hardware
from jaxllm.runner.kernels import autotune, backends, checks, selection
from jaxllm.runner.kernels.attention_check import AttentionCheck
from jaxllm.runner.kernels.autotune import Verdict
from pallas_kernels.attention import AttentionSpec
from pallas_kernels.attention.phased import PhasedAttention
from pallas_kernels.attention.reference import TOLERANCE, Case
from pallas_kernels.attention.triton import TritonAttention
from pallas_kernels.attention.xla import XlaAttention
from pallas_kernels.cutoff.mosaic import MosaicCutoff
from pallas_kernels.delta_net import DeltaNetSpec
from pallas_kernels.delta_net.xla import XlaDeltaNet
from pallas_kernels.lora.mosaic import MosaicProduct
from pallas_kernels.lora.xla import XlaProduct
from pallas_kernels.quantised import Code
from tests import support
from tests.runner.faulty import Faulty, FirstExpertOnly, IdleCutoff, IdleProduct, WithoutZeros
from tests.support import greedy, needs_mosaic, random_prompts, run, slow_case, token_ids

SPEC = AttentionSpec(1, 2, 64, 16, 4, "float16", 0.125)
HAS_MOSAIC = jax.__version_info__ >= (0, 11, 2)


@pytest.fixture
def offer(monkeypatch):
    """Makes the CPU offer kernels as a card does. Each is a function of the spec."""
    small = functools.partial(AttentionCheck, kv_cache_bytes=2**16)
    monkeypatch.setattr(selection, "AttentionCheck", small)

    def install(**kernels):
        makers = kernels | {"xla": XlaAttention}
        monkeypatch.setattr(
            backends, "candidates", lambda spec, _: {n: make(spec) for n, make in makers.items()}
        )

    return install


def faulty(fault="none", *others):
    return functools.partial(Faulty, fault=fault, others=others)


def choose(name, folder, spec=SPEC, layout=None, delta_net=None, experts=(), formats=()):
    limits = types.SimpleNamespace(token_buckets=(4, 16))
    head = types.SimpleNamespace(format=types.SimpleNamespace(dtype=jax.numpy.dtype(spec.dtype)))
    model = types.SimpleNamespace(experts=experts, formats=formats, head=head)
    footprint = types.SimpleNamespace(
        hardware=Hardware(), layout=layout, limits=limits, model=model, spec=spec
    )
    footprint.plain_delta_net = delta_net
    device, passes = jax.devices("cpu")[0], lambda _: types.SimpleNamespace(run=list)
    return selection.choose_kernels(name, {None: spec}, footprint, device, folder, passes)


def forbid_children(monkeypatch):
    monkeypatch.setattr(autotune, "_in_a_child", lambda *_: pytest.fail("checked again"))


@pytest.mark.parametrize(
    ("capability", "mosaic", "others"),
    [
        (None, [], ["xla"]),
        (70, [], ["xla"]),
        (75, ["mosaic"], ["xla"]),
        (80, ["mosaic"], ["triton", "xla"]),
        (89, ["mosaic"], ["triton", "xla"]),
        (90, ["mosaic", "wgmma"], ["triton", "xla"]),
        (100, ["mosaic"], ["xla"] if HAS_MOSAIC else ["triton", "xla"]),
        (120, ["mosaic"], ["triton", "xla"]),
    ],
)
def test_the_candidates_follow_the_card(capability, mosaic, others):
    assert list(backends.candidates(SPEC, Hardware(capability))) == mosaic * HAS_MOSAIC + others


def test_a_backend_that_the_device_lacks_names_those_it_has():
    with pytest.raises(ValueError, match=r"attention_backend must be one of \['auto', 'xla'\]"):
        choose("triton", None)


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        slow_case("hangs when run", "did not end within 15 s"),
        slow_case("hangs", "did not end within 15 s"),
        ("aborts", "status -6: LLVM ERROR"),
        ("wrong in prefill", "off by 0.1"),
        slow_case("nan", "off by nan"),
        slow_case("does not compile", "ptxas is unhappy"),
    ],
)
def test_an_engine_with_a_faulty_kernel_ends_on_xla_with_one_warning(
    offer, dummy, tmp_path, monkeypatch, caplog, fault, symptom
):
    monkeypatch.setattr("jaxllm.engine.startup.build._cache_folder", lambda _: tmp_path)
    monkeypatch.setattr("jaxllm.engine.startup.build._wants_native", lambda _: False)
    monkeypatch.setattr(autotune, "SECONDS", 15 if "hangs" in fault else 300)
    prompts = random_prompts([3, 40])
    expected = token_ids(run(dummy(attention_backend="xla"), prompts, greedy(3)))
    offer(mosaic=faulty(fault))
    for _ in range(2):
        caplog.clear()
        with caplog.at_level("INFO", "jaxllm"):
            llm = dummy()
        [warning] = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
        [verdict] = tmp_path.glob("kernels-v2-*")
        assert symptom in warning and "slower XLA path" in warning and str(verdict) in warning
        assert "with xla attention" in caplog.text
        forbid_children(monkeypatch)
    assert token_ids(run(llm, prompts, greedy(3))) == expected
    with pytest.raises(RuntimeError, match=f"{symptom}.*attention_backend='auto'"):
        dummy(attention_backend="mosaic")


@pytest.mark.slow
def test_a_kernel_that_passes_alone_and_fails_in_a_step_gives_way_to_the_next(
    offer, dummy, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("jaxllm.engine.startup.build._cache_folder", lambda _: tmp_path)
    monkeypatch.setattr("jaxllm.engine.startup.build._wants_native", lambda _: False)
    first_wins = [Verdict([[1], [1]]), Verdict([[2], [2]])]
    monkeypatch.setattr(autotune, "verdicts", lambda checks, *_: first_wins[: len(checks)])
    prompts = random_prompts([3, 40])
    expected = token_ids(run(dummy(attention_backend="xla"), prompts, greedy(3)))
    offer(mosaic=faulty("fails in large steps"), triton=faulty())
    for _ in range(2):
        caplog.clear()
        with caplog.at_level("INFO", "jaxllm"):
            llm = dummy()
        [warning] = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
        assert "mosaic: in a step, not aligned" in warning and "triton" not in warning
        assert "with triton attention" in caplog.text
        assert len(list(tmp_path.glob("kernels-v2-*"))) == 2  # XLA's pass, and the next kernel's.
    assert token_ids(run(llm, prompts, greedy(3))) == expected


def test_a_step_that_fails_on_xla_too_costs_no_kernel(caplog):
    assert not selection._to_blame(["mosaic"], lambda _: Verdict(problem="a family's own bug"))
    assert "could not be tried in a step (a family's own bug)" in caplog.text


def test_only_the_kernels_that_fail_in_a_step_are_dropped():
    def step_without(dropped):
        return Verdict(problem=None if {"experts", "adapter"} <= set(dropped) else "no")

    blamed = selection._to_blame(["mosaic", "experts", "triton", "adapter"], step_without)
    assert list(blamed) == ["experts", "adapter"]


def test_a_slow_device_is_not_timed_in_full(monkeypatch):
    lengths, list_work = [], XlaAttention.list_work

    def listed(self, queries, *others):
        lengths.append(int(queries.position.max()))
        return list_work(self, queries, *others)

    monkeypatch.setattr(XlaAttention, "list_work", listed)
    check = AttentionCheck(XlaAttention(SPEC), 4, 2**22)
    monkeypatch.setattr("jaxllm.runner.kernels.attention_check._SLOW_SECONDS", 0)
    assert check.run() == [[math.inf]] and max(lengths) < 1000
    monkeypatch.setattr("jaxllm.runner.kernels.attention_check._SLOW_SECONDS", math.inf)
    assert 0 < check.run()[0][0] < math.inf and max(lengths) == 4095


@pytest.mark.slow
def test_a_kernel_that_aborts_does_not_take_the_others_with_it(offer, tmp_path, caplog):
    offer(mosaic=faulty("aborts"), triton=faulty("does not compile", "none"))
    chosen = choose("auto", tmp_path)
    assert chosen.names == ("triton",) and chosen.backends[None] == Faulty(SPEC)
    [warning] = caplog.messages
    assert "mosaic" in warning and "triton" not in warning


@pytest.mark.slow
def test_a_kernel_that_hangs_is_waited_for_once(offer, monkeypatch):
    children, in_a_child = [], autotune._in_a_child

    def counted(checks, device):
        children.append([check.attention.fault for check in checks])
        return in_a_child(checks, device)

    monkeypatch.setattr(autotune, "_in_a_child", counted)
    monkeypatch.setattr(autotune, "SECONDS", 40)
    offer(mosaic=faulty("hangs when run"), wgmma=faulty("wrong"), triton=faulty())
    assert choose("auto", None).names == ("triton",)
    assert children == [["hangs when run", "wrong", "none"], ["wrong", "none"], ["none"]]


@pytest.mark.parametrize(
    ("kernel", "model", "name"),
    [
        (FirstExpertOnly(), {"experts": [None]}, "experts"),
        (WithoutZeros(), {"formats": [Quantised(None, Code.UINT4, 32, "float16")]}, "weights"),
    ],
)
def test_a_wrong_product_gives_way_to_xla(offer, monkeypatch, caplog, kernel, model, name):
    offer()
    monkeypatch.setattr(backends, "grouped_matmul_for", lambda *_: kernel)
    monkeypatch.setattr(
        autotune, "_in_a_child", lambda checks, _: list(map(autotune.run_here, checks))
    )
    assert choose("auto", None, **model).grouped_matmul is None
    [warning] = caplog.messages
    assert f"{name}: it is off by" in warning


class Forgetful(XlaDeltaNet):
    def run_singles(self, state, *rest):
        return super().run_singles(state, *rest)[0], state._replace(conv=0 * state.conv)


def test_a_wrong_kernel_for_recurrent_layers_gives_way_to_xla(offer, monkeypatch, caplog):
    offer()
    plain = XlaDeltaNet(DeltaNetSpec(1, 1, 4, 4, 4), 8)
    monkeypatch.setattr(backends, "delta_net_for", lambda *_: Forgetful(**vars(plain)))
    monkeypatch.setattr(
        autotune, "_in_a_child", lambda checks, _: list(map(autotune.run_here, checks))
    )
    assert choose("auto", None, delta_net=plain).backends[plain.spec] == plain
    [warning] = caplog.messages
    assert "recurrent layers: it is off by" in warning


@pytest.mark.slow
@needs_mosaic
def test_an_engine_decodes_recurrent_layers_with_the_mosaic_kernel(dummy):
    hybrid = {"architectures": ["Qwen3_5ForCausalLM"], "linear_num_key_heads": 1}
    hybrid |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
    llm = dummy(hf_overrides=hybrid, attention_backend="interpret", max_num_seqs=2)
    net = llm._core.model_runner._structure.backends[-1]
    assert type(net).__name__ == "MosaicDeltaNet"
    checks.delta_net(net, "float32")
    for output in run(llm, random_prompts([3, 9], shared=17), greedy(4)):
        prompt, tokens = output.prompt_token_ids, output.outputs[0].token_ids
        assert llm.model(prompt + tokens)[len(prompt) - 1 : -1].argmax(axis=1).tolist() == tokens


def test_the_cutoff_and_the_adapters_kernel_give_way_by_themselves(offer, monkeypatch, caplog):
    offer(mosaic=faulty())
    products = {"auto": IdleProduct(2), "xla": XlaProduct(2)}
    monkeypatch.setattr(backends, "cutoff_for", lambda *_: IdleCutoff())
    monkeypatch.setattr(backends, "lora_product_for", lambda name, *_: products[name])
    monkeypatch.setattr(
        autotune, "_in_a_child", lambda checks, _: list(map(autotune.run_here, checks))
    )
    chosen = choose("auto", None, layout=types.SimpleNamespace(slots=2, rank=8, dtype="float32"))
    assert (chosen.names, chosen.cutoff, chosen.lora_product) == (("mosaic",), None, XlaProduct(2))
    [warning] = caplog.messages
    assert "top-k and top-p: it is off" in warning and "adapter: it is off" in warning


@pytest.mark.slow
@support.needs_mosaic
def test_the_real_kernels_pass_in_a_child_and_a_spoilt_verdict_is_replaced(tmp_path, monkeypatch):
    tried = [
        AttentionCheck(TritonAttention(SPEC, cores=1, interpret=True), 16, 2**16),
        checks.Comparison(checks.cutoff, backends.cutoff_for("interpret", Hardware())),
        checks.Comparison(
            checks.adapters,
            backends.lora_product_for("interpret", 2, Hardware(), "float16"),
            16,
            "float16",
        ),
    ]
    device = jax.devices("cpu")[0]
    found = autotune.verdicts(tried, device, tmp_path)
    assert [each.problem for each in found] == [None] * 3
    assert [[seconds > 0 for seconds in each] for each in found[0].timings] == [[True] * 3] * 2
    found[1].file.write_text("")  # As a full disk leaves it.
    assert autotune.verdicts(tried, device, tmp_path) == found
    forbid_children(monkeypatch)
    assert autotune.verdicts(tried, device, tmp_path) == found


@pytest.mark.parametrize("lack", ["device", slow_case("memory"), slow_case("status -15")])
def test_a_child_that_lacks_the_device_or_memory_or_is_stopped_leaves_no_verdict(
    offer, tmp_path, monkeypatch, caplog, lack
):
    offer(mosaic=faulty({"memory": "lacks memory", "status -15": "is stopped"}.get(lack, "none")))
    if lack == "device":
        monkeypatch.setattr(sys, "executable", "false")
    assert choose("auto", tmp_path).names == ("xla",)
    assert len(caplog.messages) == 1 and lack in caplog.text and not list(tmp_path.iterdir())
    if lack == "device":  # A kernel that was asked for by name is then checked in this process.
        assert choose("mosaic", tmp_path).names == ("mosaic",)
        offer(mosaic=faulty("wrong"))
        with pytest.raises(RuntimeError, match=r"off by 0\.1"):
            choose("mosaic", tmp_path)


def test_timings_pick_for_decode_and_for_prefill(offer, monkeypatch):
    def picked(first, second, spec=SPEC):
        found = [Verdict(first), Verdict(second)]
        monkeypatch.setattr(autotune, "verdicts", lambda *_: found)
        return choose("auto", None, spec).backends[None]

    offer(mosaic=faulty("a", "b"), triton=faulty("c"))
    a, b, c = Faulty(SPEC, fault="a", others=("b",)), Faulty(SPEC, fault="b"), faulty("c")(SPEC)
    assert picked([[1, 0.5], [1, None]], [[0.6], [0.7]]) == PhasedAttention(SPEC, b, c)
    assert picked([[1, 0.97], [1, 2]], [[0.99], [0.96]]) == a  # That much is noise.
    assert picked([[math.inf] * 2] * 2, [[math.inf]] * 2) == a
    fixed = dataclasses.replace(SPEC, fixed_order=True)
    assert picked([[1, 0.1]], [[0.1]], fixed).fault == "a"


@pytest.mark.parametrize(("seqs", "bucket"), [(1, 16), (8, 16), (64, 64), (100, 128)])
def test_a_full_batch_of_single_tokens_counts_as_decoding_on_a_card(tmp_path, seqs, bucket):
    args, t4 = EngineArgs(write_config("qwen2.5-0.5b", tmp_path), max_num_seqs=seqs), Hardware(75)
    footprint, _ = plan_or_refuse(Sizing(args, *describe_model(args, t4), 1, t4, 2**33))
    assert footprint.spec.may_be_decode(bucket) and not footprint.spec.may_be_decode(bucket + 1)


def test_the_check_times_no_more_sequences_than_the_engine_has():
    spec = dataclasses.replace(SPEC, decode_bucket=16)
    check = AttentionCheck(Faulty(spec), budget=64, kv_cache_bytes=2**16)
    assert [(step._tokens, step._timed.length.tolist()) for step in check._steps] == [
        (16, [1, 1, 1, 1]),
        (64, [64]),
    ]


class WithoutSinks(XlaAttention):
    def attend(self, q, kv_cache, tables, work, sinks=None, bias=None):
        return super().attend(q, kv_cache, tables, work)


def test_the_check_notices_a_kernel_that_ignores_its_sinks():
    spec = dataclasses.replace(SPEC, max_seqs=1, sinks=True)
    [[seconds]] = AttentionCheck(XlaAttention(spec), 1, 2**16).run()
    assert seconds > 0
    with pytest.raises(ArithmeticError, match="off by"):
        AttentionCheck(WithoutSinks(spec), 1, 2**16).run()


def test_each_bucket_gets_its_own_kernel():
    spec = dataclasses.replace(SPEC, sinks=True)
    right, wrong = TritonAttention(spec, cores=1, interpret=True), Faulty(spec, fault="nan")
    for tokens, kernels in (4, (right, wrong)), (5, (wrong, right)):
        error = Case.random(spec, [(3, 40)], tokens).error(PhasedAttention(spec, *kernels))
        assert error < TOLERANCE[SPEC.dtype]


@pytest.mark.parametrize("capability", [80, 90])
def test_a_card_needs_no_triton(without_triton, capability):
    card, mosaic = Hardware(capability), ["mosaic", "wgmma"][: HAS_MOSAIC * (1 + capability // 90)]
    assert list(backends.candidates(SPEC, card)) == [*mosaic, "xla"]
    for name in "auto", "xla", "mosaic":
        cutoff = MosaicCutoff(capability) if HAS_MOSAIC and name != "xla" else None
        assert backends.cutoff_for(name, card) == cutoff
        assert backends.lora_product_for(name, 2, card, "float32") == XlaProduct(2, on_gpu=True)
        product = backends.lora_product_for(name, 2, card, "bfloat16")
        assert isinstance(product, MosaicProduct) == bool(cutoff)
    with pytest.raises(ValueError, match=f"attention_backend must.*JAX {jax.__version__}"):
        choose("interpret", None, dataclasses.replace(SPEC, dtype="float32"))


MIXED_PARAMS = [greedy(12)] + [
    SamplingParams(seed=1, max_tokens=12, **options)
    for options in ({"top_p": 0.5}, {"top_k": 5}, {"top_k": 40, "top_p": 0.8})
]


@pytest.mark.parametrize(
    "name", ["interpret", pytest.param("triton", marks=[pytest.mark.gpu, pytest.mark.triton])]
)
def test_the_engine_gives_the_same_tokens_through_the_kernels(dummy, name, caplog):
    prompts = random_prompts([3, 50, 20, 1], shared=17)
    expected = token_ids(run(dummy(attention_backend="xla"), prompts, MIXED_PARAMS))
    with caplog.at_level("INFO", "jaxllm"):
        llm = dummy(attention_backend=name)
    assert f"with {name} attention" in caplog.text
    assert token_ids(run(llm, prompts, MIXED_PARAMS)) == expected


@pytest.mark.slow
@support.needs_mosaic
def test_a_real_checkpoint_gives_transformers_tokens_through_the_mosaic_kernel(without_triton):
    # These are transformers' greedy tokens in float32.
    expected = {
        "The capital of France is": [7042, 30, 7042, 314],
        "Water freezes at zero degrees Celsius, and at sea level it boils at one hundred degrees":
            [20590, 30, 198, 198],
    }  # fmt: skip
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 64}
    llm = LLM(support.SMOL, dtype="float16", attention_backend="interpret", **limits)
    [attention] = llm._core.model_runner._structure.backends
    assert type(attention).__name__ == "MmaAttention"
    assert token_ids(run(llm, list(expected), greedy(4))) == list(expected.values())
