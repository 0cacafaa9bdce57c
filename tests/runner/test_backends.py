"""How kernels are chosen, tried on first use, and replaced when they are wrong."""

import dataclasses
import sys

import jax
import numpy as np
import pytest

from jaxllm import SamplingParams
from jaxllm.runner import backends, trial
from jaxllm.runner.hardware import Hardware
from pallas_kernels.attention import AttentionSpec
from pallas_kernels.attention.xla import XlaAttention
from pallas_kernels.lora.xla import XlaProduct
from tests.support import greedy, random_prompts, run, token_ids

SPEC = AttentionSpec(1, 2, 64, 16, 4, "float16", 0.125)


@dataclasses.dataclass(frozen=True)
class Faulty(XlaAttention):
    fault: str = "wrong"

    def attend(self, *arrays):
        if self.fault == "crash":
            raise RuntimeError("ptxas is unhappy")
        return super().attend(*arrays) * (1.1 if self.fault == "wrong" else np.nan)


@pytest.fixture
def offer(monkeypatch):
    """Makes `change(interpreted kernels)` the default, as the Triton kernels are on a card."""
    monkeypatch.setattr(trial, "_TIMED_POOL_BYTES", 2**16)

    def install(change):
        def candidates(spec, hardware, mosaic):
            kernels = dataclasses.replace(backends.interpreted(spec), name="triton")
            return {"triton": change(kernels), "xla": backends.Backend("xla", XlaAttention(spec))}

        monkeypatch.setattr(backends, "candidates", candidates)

    return install


def choose(name, verdicts):
    return backends.choose_backend(name, SPEC, jax.devices("cpu")[0], 16, verdicts)


@pytest.mark.parametrize(
    ("capability", "default"),
    [(None, "xla"), (75, "xla"), (80, "triton"), (89, "triton"), (90, "triton")],
)
def test_the_default_follows_the_card(capability, default):
    assert next(iter(backends.candidates(SPEC, Hardware(capability)))) == default


def test_a_backend_that_the_device_lacks_names_those_it_has():
    with pytest.raises(ValueError, match=r"attention_backend must be one of \['auto', 'xla'\]"):
        choose("triton", None)


FAULTS = {
    "off by 0.1": {"attention": Faulty(SPEC)},
    "off by nan": {"attention": Faulty(SPEC, fault="nan")},
    "ptxas is unhappy": {"attention": Faulty(SPEC, fault="crash")},
}


@pytest.mark.parametrize("symptom", FAULTS)
def test_a_faulty_kernel_gives_way_to_xla_unless_it_was_forced(offer, tmp_path, caplog, symptom):
    offer(lambda kernels: dataclasses.replace(kernels, **FAULTS[symptom]))
    chosen = choose("auto", tmp_path)
    assert chosen.name == "xla"
    assert symptom in caplog.text
    with pytest.raises(RuntimeError, match="attention_backend='xla'"):
        choose("triton", tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_cutoff_is_checked_by_itself(tmp_path, monkeypatch, caplog):
    device, right = jax.devices("cpu")[0], backends.cutoff_for("interpret", Hardware())
    monkeypatch.setattr(backends, "cutoff_for", lambda *_: lambda logits, floor, *_: floor)
    assert backends.choose_cutoff("auto", device, tmp_path) is None
    assert "top-p is off" in caplog.text and not list(tmp_path.iterdir())
    monkeypatch.setattr(backends, "cutoff_for", lambda *_: right)
    assert backends.choose_cutoff("auto", device, tmp_path) == right
    monkeypatch.setattr(trial, "_require", lambda *_: pytest.fail("checked again"))
    assert backends.choose_cutoff("auto", device, tmp_path) == right


@pytest.fixture
def without_triton(monkeypatch):
    """Pallas as JAX 0.12.2 has it."""
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    for kernel in "attention", "cutoff", "lora":
        monkeypatch.setitem(sys.modules, f"pallas_kernels.{kernel}.triton", None)
    monkeypatch.setattr(backends, "has_triton", backends.has_triton.__wrapped__)


@pytest.mark.parametrize("capability", [80, 90])
def test_a_card_needs_no_triton(without_triton, capability):
    card, mosaic = Hardware(capability), capability == 90 and jax.__version_info__ >= (0, 11, 2)
    assert list(backends.candidates(SPEC, card)) == ["xla", "mosaic"][: 1 + mosaic]
    for name in "auto", "xla", "mosaic":
        assert backends.cutoff_for(name, card) is None
        assert backends.product_for(name, 2, card) == XlaProduct(2, on_gpu=True)
    with pytest.raises(ValueError, match=f"attention_backend must.*JAX {jax.__version__}"):
        choose("interpret", None)


def test_a_tiling_that_does_not_compile_loses_the_timing(offer):
    variants = [Faulty(SPEC, fault="crash"), XlaAttention(SPEC)]
    assert trial._fastest(variants, jax.devices("cpu")[0]) == 1


def test_a_pass_is_remembered_with_its_tiling(offer, tmp_path, monkeypatch):
    offer(lambda kernels: kernels)
    first = choose("auto", tmp_path)
    assert first.name == "triton"
    monkeypatch.setattr(trial, "_check", lambda *_: pytest.fail("checked again"))
    assert choose("auto", tmp_path) == first

    [verdict], checks = tmp_path.iterdir(), []
    verdict.write_text("")  # As a full disk leaves it.
    monkeypatch.setattr(trial, "_fastest", lambda *_: 2)
    monkeypatch.setattr(trial, "_check", lambda attention, *_: checks.append(attention))
    assert [choose("auto", tmp_path).attention for _ in range(2)] == checks * 2
    assert checks[0].short_tiling


@pytest.mark.parametrize("name", ["interpret", pytest.param("triton", marks=pytest.mark.gpu)])
def test_the_engine_gives_the_same_tokens_through_the_kernels(dummy, name, caplog):
    prompts = random_prompts([3, 50, 20, 1], shared=17)
    params = [greedy(12)] + [
        SamplingParams(seed=1, max_tokens=12, **options)
        for options in ({"top_p": 0.5}, {"top_k": 5}, {"top_k": 40, "top_p": 0.8})
    ]
    expected = token_ids(run(dummy(attention_backend="xla"), prompts, params))
    with caplog.at_level("INFO", "jaxllm"):
        llm = dummy(attention_backend=name)
    assert f"with {name} attention" in caplog.text
    assert token_ids(run(llm, prompts, params)) == expected
