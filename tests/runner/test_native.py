"""An engine on the native kernels: how it gets them, does without, and stores its weights."""

import gc
import os
import subprocess
import sys
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.shapes import write_config
from jaxllm import LLM, SamplingParams
from jaxllm.models import registry
from jaxllm.models.llama import Llama, LlamaLayer
from jaxllm.runner.compilation import compilation_cache
from jaxllm.runner.kernels import native
from pallas_kernels.native import build
from pallas_kernels.native.calls import RowKernels
from tests.support import compilations, greedy, needs_compiler, random_prompts, run, token_ids

pytestmark = needs_compiler

PROMPTS = random_prompts([3, 50, 20, 1], shared=17)
PARAMS = [greedy(9, logprobs=0)] + [
    SamplingParams(seed=1, max_tokens=9, logprobs=0, **options)
    for options in ({}, {"top_p": 0.5}, {"top_k": 40, "top_p": 0.8})
]
SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 128}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint in bfloat16."""
    root = tmp_path_factory.mktemp("bfloat16")
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "bfloat16"}
    LLM(write_config("tiny", root, num_hidden_layers=2), **options, **SIZES).export(root / "model")
    return root / "model"


def engine(folder, **options):
    return LLM(folder, dtype="float32", skip_tokenizer_init=True, **SIZES | options)


def results(llm):
    llm.reset_prefix_cache()
    outputs = run(llm, PROMPTS, PARAMS)
    return token_ids(outputs), [output.outputs[0].cumulative_logprob for output in outputs]


@pytest.fixture(scope="module")
def on_xla(folder):
    tokens, logprobs = results(engine(folder, attention_backend="xla"))
    return tokens, pytest.approx(logprobs, abs=1e-4)


def matrix_types(llm):
    return {array.dtype.name for array in llm._core.model_runner.store.arrays if array.ndim == 2}


def test_the_default_is_native_says_so_and_gives_xlas_results(folder, on_xla, caplog):
    with caplog.at_level("INFO", "jaxllm"):
        llm = engine(folder)
    assert "with native kernels" in caplog.text
    assert results(llm) == on_xla


@pytest.mark.parametrize("first_use", ["model", "update"])
def test_16_bit_weights_stay_so_until_training_needs_them(folder, tmp_path, first_use):
    llm = engine(folder)
    expected, tensors = results(llm), dict(llm._core.model_runner.store.tensors())
    llm.sleep()
    llm.wake_up()
    llm.save(tmp_path)
    assert matrix_types(llm) == {"bfloat16"} and results(llm) == expected
    assert matrix_types(saved := engine(tmp_path)) == {"float32"} and results(saved) == expected

    name = "model.layers.1.mlp.up_proj.weight"
    if first_use == "model":
        assert {array.dtype.name for array in jax.tree.leaves(llm.model)} == {"float32"}
    else:
        llm.update_weights({name: tensors[name]})
    assert matrix_types(llm) == {"float32"} and results(llm) == expected
    finer = tensors[name] + np.float32(1e-5)  # bfloat16 would round most of this away.
    with compilations() as compiled:
        llm.update_weights({name: finer})
        assert results(llm) != expected
    assert not compiled
    np.testing.assert_array_equal(llm._core.model_runner.store.tensor(name), finer)


def test_a_family_may_read_a_weight_itself(folder, on_xla, monkeypatch):
    def mlp(self, x):
        gate, up = jnp.split(x @ self.gate_up.weight[...].T, 2, axis=1)
        # Twice as many rows as tokens, so the step's count of real rows does not apply.
        return self.down(jnp.tile(jax.nn.silu(gate) * up, (2, 1)), wide=True)[len(x) :]

    monkeypatch.setattr(LlamaLayer, "mlp", mlp)
    assert results(engine(folder)) == on_xla


def test_a_family_may_reorder_its_tokens_or_put_another_axis_first(folder, on_xla, monkeypatch):
    class Sorting(LlamaLayer):
        def mlp(self, x):
            order = jnp.argsort(x[:, 0] > 0)
            return super().mlp(x[order])[jnp.argsort(order)]

        def __call__(self, x, shared, attend):
            # As many copies as the bucket has tokens, so that they look like its rows.
            copies = self.attention_norm(jnp.broadcast_to(x, (len(x), *x.shape)))
            x = x + self.attention(copies[-1], shared, attend)
            return x + self.mlp(self.mlp_norm(x))

    family = type("Sorted", (Llama,), {"layer_class": Sorting})
    monkeypatch.setitem(registry._FAMILIES, "LlamaForCausalLM", family)
    assert results(engine(folder)) == on_xla


def test_the_model_may_first_be_read_inside_a_jitted_function(folder, on_xla):
    llm = engine(folder)
    assert jax.eval_shape(lambda tokens: llm.model(tokens), jnp.arange(5)).shape[0] == 5
    assert results(llm) == on_xla


def test_a_copy_of_the_model_computes_in_the_dtype_that_it_was_cast_to(folder):
    narrow = LLM(folder, dtype="bfloat16", skip_tokenizer_init=True, **SIZES).model
    copy, tokens = jax.tree.map(lambda x: x.astype(jnp.float32), narrow), jnp.arange(5)
    np.testing.assert_array_equal(copy(tokens), engine(folder).model(tokens))


def test_padding_does_not_trip_the_nan_check_of_jax(folder, on_xla, monkeypatch):
    def cos_sin(self, angles, usual=RowKernels.cos_sin):
        real = jnp.arange(len(angles))[:, None] < self.count
        return jnp.where(real, usual(self, angles), jnp.nan)

    monkeypatch.setattr(RowKernels, "cos_sin", cos_sin)
    with jax.debug_nans(True):
        assert results(engine(folder)) == on_xla


def test_the_library_stays_local_when_compiled_programs_go_to_a_bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compilation_cache, "_chosen", lambda: "gs://bucket/cache")
    assert compilation_cache.cache_folder() == tmp_path / "jaxllm"


@pytest.fixture
def unbuilt(monkeypatch):
    """Makes this process forget that it has the kernels."""
    monkeypatch.setattr(native.NativeKernels, "_shared", None)
    monkeypatch.setattr(native, "_reported", set())


def test_without_a_compiler_it_says_so_once_and_runs_on_xla(
    folder, on_xla, unbuilt, monkeypatch, caplog
):
    monkeypatch.setenv("CXX", "absent++")
    engine(folder)
    assert results(engine(folder)) == on_xla
    [record] = caplog.records
    assert "'absent++', which is not installed. Using the slower XLA path" in record.message
    with pytest.raises(RuntimeError, match=r"absent\+\+.*attention_backend='xla'"):
        engine(folder, attention_backend="native")


def test_a_build_that_fails_after_the_weights_were_read_ends_on_xla(
    folder, on_xla, unbuilt, monkeypatch, caplog
):
    awaited, wait = threading.Event(), native.NativeKernels.wait

    def load(cache):
        assert awaited.wait(60)
        raise build.BuildError("c++ failed: out of memory")

    monkeypatch.setattr(build, "load", load)
    monkeypatch.setattr(native.NativeKernels, "wait", lambda self: awaited.set() or wait(self))
    llm = engine(folder)
    assert matrix_types(llm) == {"float32"} and results(llm) == on_xla
    assert caplog.text.count("out of memory") == 1


_INTERRUPTED = """
import os, signal, sys, threading, time
from jaxllm import LLM
from jaxllm.runner import model_runner
from jaxllm.runner.kernels import native

def pressing(function):
    def call(*args, **options):
        threading.Timer(0.05, os.killpg, (0, signal.SIGINT)).start()  # As a terminal sends it.
        while True:
            function(*args, **options)
    return call

def start():
    return LLM(sys.argv[1], skip_tokenizer_init=True, attention_backend="native", max_model_len=64)

for owner, name in (native.NativeKernels, "wait"), (model_runner, "allocate_kv_cache"):
    usual = getattr(owner, name)
    setattr(owner, name, pressing(usual))
    try:
        start()
    except KeyboardInterrupt:
        print("interrupted")
    setattr(owner, name, usual)
print(len(start().generate([[1, 2]], use_tqdm=False)[0].outputs[0].token_ids))
"""


@pytest.mark.slow
def test_two_processes_build_at_once_through_a_ctrl_c_in_the_build_and_one_in_allocation(
    folder, tmp_path
):
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    options = {"env": env, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    command = [sys.executable, "-c", _INTERRUPTED, folder]
    processes = [subprocess.Popen(command, **options) for _ in range(2)]
    try:
        for process in processes:
            assert process.communicate(timeout=300)[0].split() == ["interrupted"] * 2 + ["16"]
    finally:  # One that missed its Ctrl-C would spin for ever.
        for process in processes:
            process.kill()
    assert len(list(tmp_path.glob("cpu-kernels-*"))) == 1


def test_a_failed_build_keeps_no_engine_alive(dummy, monkeypatch):
    monkeypatch.setenv("CXX", "no-compiler")
    monkeypatch.setattr(native.NativeKernels, "_shared", None)
    engine = weakref.ref(dummy()._core)
    gc.collect()
    assert engine() is None
