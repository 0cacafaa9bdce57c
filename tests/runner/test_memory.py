"""The memory plan: its sizes, its refusals, and that it bounds what runs."""

import ctypes
import gc
import re
import subprocess
import time

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.lora import random_adapter
from benchmarks.shapes import write_config
from benchmarks.soak import Watch, device_bytes
from jaxllm import LLM, EngineArgs, SamplingParams
from jaxllm.cli import main
from jaxllm.engine.startup import build
from jaxllm.engine.startup.model_config import describe_model
from jaxllm.engine.startup.refusal import plan_or_refuse
from jaxllm.engine.startup.sizing import Sizing
from jaxllm.runner import model_runner
from jaxllm.runner.devices import driver, free_memory
from jaxllm.runner.devices.hardware import CARDS, Hardware
from jaxllm.runner.kv_cache import page_counts
from jaxllm.sampling_params import BeamSearchParams
from tests.support import (
    finish_precompiling,
    greedy,
    needs_compiler,
    random_prompts,
    run,
    slow_case,
    token_ids,
)

GIB = 2**30


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_config("llama-3.1-8b", tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def usual_share(monkeypatch):
    """JAX's allocator takes 75% of a card, on every version."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for name in "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION":
        monkeypatch.delenv(name, raising=False)


def test_llama_8b_plans_onto_a_t4_in_int8(llama, capsys):
    assert main(["plan", llama, "--gpu", "T4", "--quantization", "int8"]) == 0
    tokens = re.search(r"holds ([\d,]+) tokens", capsys.readouterr().out)[1]
    plan = build.plan_memory(EngineArgs(llama, quantization="int8"), "t4")
    assert int(tokens.replace(",", "")) == plan.cached_tokens >= 8192
    assert plan.weights == pytest.approx(8.03e9, rel=0.005)
    assert plan.cache == pytest.approx(plan.cached_tokens * 2 * 32 * 8 * 128 * 2, rel=0.005)
    assert 0.98 * plan.limit < plan.total <= plan.limit < 0.75 * 15 * GIB


@pytest.mark.parametrize(("card", "size"), [("b200", 179), ("rtx-pro-6000", 95), ("rtx-5090", 32)])
def test_llama_8b_plans_onto_blackwell_cards(llama, card, size):
    plan = build.plan_memory(EngineArgs(llama), card)
    assert plan.weights == pytest.approx(2 * 8.03e9, rel=0.005)
    assert 0.65 * size * GIB < plan.total <= plan.limit < 0.75 * size * GIB


@pytest.mark.parametrize(
    ("card", "settings", "way_out"),
    [
        ("t4", {}, {"quantization": "int8"}),
        ("t4", {}, {"tensor_parallel_size": 2}),
        (
            "l4",
            {"quantization": "int8", "enable_lora": True, "max_lora_rank": 256},
            {"max_loras": 1},
        ),
        (
            "t4",
            {"quantization": "int8", "batch_invariant": True, "max_model_len": 8192},
            {"max_num_seqs": 32},
        ),
        ("a100", {"dtype": "float32"}, {"dtype": "bfloat16"}),
        ("a100", {"max_model_len": 131072}, {"max_model_len": int}),
        ("h100", {"kv_cache_memory_bytes": 70 * GIB}, {"kv_cache_memory_bytes": None}),
        ("h100", {"gpu_memory_utilization": 0.1}, {"gpu_memory_utilization": None}),
        ("t4", {"max_model_len": 131072}, {"max_model_len": None, "quantization": "int8"}),
    ],
)
def test_a_refusal_gives_the_numbers_and_settings_that_do_fit(llama, card, settings, way_out):
    with pytest.raises(ValueError, match=r"weights need \d+\.\d+ GiB") as refusal:
        build.plan_memory(EngineArgs(llama, **settings), card)
    advice = str(refusal.value).split("would fit:")[1]
    for name, value in way_out.items():
        value = int(re.search(rf"{name}=(\d+)", advice)[1]) if value is int else value
        assert (f"{name} left unset" if value is None else f"{name}={value!r}") in advice
        settings = settings | {name: value}
    plan = build.plan_memory(EngineArgs(llama, **settings), card)
    assert plan.total <= plan.limit


def test_a_refusal_offers_more_cards_together_with_int8(tmp_path):
    folder = write_config("llama-3.1-70b", tmp_path)
    advice = "the smallest cache.*tensor_parallel_size=8 with quantization='int8'"
    with pytest.raises(ValueError, match=advice):
        build.plan_memory(EngineArgs(folder), "l4")


def test_a_cache_of_less_than_a_page_is_refused_with_a_pages_size(llama):
    with pytest.raises(ValueError, match=f"a page takes {16 * 2 * 32 * 8 * 128 * 2:,} bytes"):
        build.plan_memory(EngineArgs(llama, kv_cache_memory_bytes=20), "h100")


def test_a_plan_counts_on_no_more_than_the_whole_card(llama, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "95")
    with pytest.raises(ValueError, match=r"XLA_PYTHON_CLIENT_MEM_FRACTION.*\(0, 1\]"):
        build.plan_memory(EngineArgs(llama), "t4")


def test_a_model_that_cannot_fit_fails_before_its_weights_are_looked_for(llama, monkeypatch):
    monkeypatch.setattr(build, "free_bytes", lambda device: GIB)
    with pytest.raises(ValueError, match=r"does not fit .* smaller model"):
        LLM(llama, skip_tokenizer_init=True)


class Card:
    platform, local_hardware_id = "gpu", 3

    def __init__(self, **stats):
        self.memory_stats = lambda: stats


def test_a_card_offers_what_neither_the_process_holds_nor_another_engine_has_planned(monkeypatch):
    monkeypatch.setattr(free_memory, "free_on_card", lambda ordinal: 4 * GIB)
    card, other = Card(bytes_limit=12 * GIB, pool_bytes=12 * GIB, bytes_in_use=2 * GIB), Card()
    free_memory.promise(other, [card], 3 * GIB)
    assert free_memory.free_bytes([card]) == 7 * GIB
    del other
    assert free_memory.free_bytes([card]) == 10 * GIB


@pytest.mark.parametrize(
    ("limit", "pool", "used", "unheld", "offered"),
    [
        (80, 60, 2, 19, 76),  # The pool may grow, up to the reserve.
        (80, 60, 2, 0.5, 58),  # Another process has the rest.
        (60, 0, 0, 30, 29),  # With no preallocation, another process came first.
        (60, None, 10, 30, 29),  # An allocator without a pool.
        (80, 60, 2, None, 58),  # The driver does not answer.
    ],
)
def test_a_card_offers_no_more_than_it_has(monkeypatch, limit, pool, used, unheld, offered):
    monkeypatch.setattr(free_memory, "free_on_card", lambda ordinal: unheld and int(unheld * GIB))
    stats = {"bytes_limit": limit, "pool_bytes": pool, "bytes_in_use": used}
    card = Card(**{name: size * GIB for name, size in stats.items() if size is not None})
    assert free_memory.free_bytes([card]) == offered * GIB


@pytest.mark.parametrize(
    ("version", "variables", "share"),
    [
        ((0, 11, 2), {}, 0.75),
        ((0, 12, 1), {}, 1),
        ((0, 12, 1), {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, 0.75),
        ((0, 12, 1), {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}, 0.9),
        ((0, 10, 2), {"XLA_CLIENT_MEM_FRACTION": "0.99"}, 0.99),
    ],
)
def test_the_plan_for_a_card_is_what_an_engine_finds_on_it(
    llama, monkeypatch, version, variables, share
):
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    size = int(CARDS["a100"][1] * GIB)
    pool = int(size * 0.75)
    monkeypatch.setattr(free_memory, "free_on_card", lambda ordinal: size - pool)
    card = Card(bytes_limit=int(size * share), pool_bytes=pool, bytes_in_use=0)
    limit = build.plan_memory(EngineArgs(llama), "a100").limit
    assert limit == int(0.95 * free_memory.free_bytes([card]))
    assert limit == pytest.approx(0.95 * min(size * share, size - GIB))


_DRIVER = """
#include <cstddef>
static int depth, holds;
extern "C" {
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return ordinal > 3; }
int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = reinterpret_cast<void*>((size_t{1} << 40) + device);
  return holds++;
}
int cuCtxPushCurrent_v2(void* context) { return depth++ || size_t(context) != (1ul << 40) + 3; }
int cuMemGetInfo_v2(size_t* free, size_t* total) { *free = size_t{5} << 32; return depth != 1; }
int cuCtxPopCurrent_v2(void**) { return --depth; }
int cuDevicePrimaryCtxRelease_v2(int) { return --holds; }
}
"""


@needs_compiler
def test_the_driver_is_asked_within_the_cards_context_and_left_as_it_was(tmp_path, monkeypatch):
    (source := tmp_path / "driver.cc").write_text(_DRIVER)
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", tmp_path / "driver.so"], check=True)
    library = ctypes.CDLL(str(tmp_path / "driver.so"))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    assert [driver.free_on_card(n) for n in (3, 3, 4)] == [20 * GIB, 20 * GIB, None]


@pytest.mark.gpu
@pytest.mark.any_card
def test_a_card_can_allocate_what_it_offers():
    device = jax.devices()[0]
    assert driver.free_on_card(device.local_hardware_id)
    piece = int(0.95 * free_memory.free_bytes([device])) // 32
    arrays = [jax.numpy.ones((piece // 4096, 1024), "float32") for _ in range(32)]
    assert all(array[-1, -1] == 1 for array in arrays)


@given(st.integers(1, 10**6), st.integers(2**10, 2**23), st.floats(-1, 1))
def test_the_page_count_wastes_little_and_outlasts_a_small_change(most, page, change):
    count = page_counts.steady_count(most, page, None)
    assert 0.93 * most <= count <= most
    later = most + int(change * min(most // 32, 2**27 // page))
    assert page_counts.steady_count(later, page, count) == count
    assert page_counts.steady_count(count - 1, page, count) < count


def test_a_restart_with_slightly_different_free_memory_compiles_nothing(dummy, monkeypatch):
    """Where memory limits the cache, and with it the context."""
    # The tests' compilation cache outlasts a run, so each run needs programs that are new to it.
    new = {"max_position_embeddings": 10**6, "rms_norm_eps": 1e-5 * (1 + time.time() % 1000 / 1000)}
    settings, events = {"max_model_len": None, "hf_overrides": new}, []
    jax.monitoring.register_event_listener(listen := lambda event, **_: events.append(event))

    def start(free):
        monkeypatch.setattr(build, "free_bytes", lambda devices: free)
        events.clear()
        llm = dummy(**settings)
        run(llm, [[5, 6]], greedy(2))
        finish_precompiling()
        return llm.memory_plan.cached_tokens, sum("cache_misses" in event for event in events)

    tokens, compiled = start(2**26)
    assert compiled and [start(int(2**26 * n)) for n in (0.99, 1.04)] == [(tokens, 0)] * 2
    assert start(2**25)[0] < tokens
    jax.monitoring.unregister_event_listener(listen)


def test_bfloat16_on_a_card_without_it_is_warned_of(dummy, monkeypatch, caplog):
    assert [CARDS[card][0].widens("bfloat16") for card in ("t4", "a100")] == [True, False]
    monkeypatch.setattr(Hardware, "widens", lambda self, dtype: True)
    dummy(dtype="bfloat16")
    assert "dtype='float16' is faster" in caplog.text


def test_an_allocator_that_reports_nothing_asks_for_a_size(llama):
    args, (hardware, _) = EngineArgs(llama), CARDS["l4"]
    sizing = Sizing(
        args, *describe_model(args, hardware), 1, hardware, free_memory.free_bytes([Card()])
    )
    with pytest.raises(ValueError, match="kv_cache_memory_bytes"):
        plan_or_refuse(sizing)


@pytest.mark.parametrize(
    ("membership", "files", "left"),
    [
        ("0::/", {"memory.max": "max", "memory.current": 1, "memory.stat": ""}, 8192),
        (
            "0::/a/b",
            {
                "a/memory.max": 5000,
                "a/memory.current": 3000,
                "a/memory.stat": "anon 9\ninactive_file 700",
            },
            2700,
        ),
        (
            "4:memory:/unseen",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 500,
                "memory/memory.stat": "total_active_file 20",
            },
            420,
        ),
    ],
)
def test_the_cpu_offers_the_least_of_the_machine_and_the_container(
    tmp_path, membership, files, left
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (
        files | {"proc/self/cgroup": membership, "proc/meminfo": "MemAvailable: 8 kB"}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert free_memory.host_bytes(tmp_path) == left


def _ban_history(history, logits):
    return logits.at[history.tokens].add(-1.0)


_WIDE_VOCABULARY = {"vocab_size": 30011}
_WIDE_LAYERS = {"hidden_size": 512, "intermediate_size": 4096, "num_attention_heads": 16}
_EXPERTS = {"architectures": ["MixtralForCausalLM"], "hidden_size": 256, "intermediate_size": 512}
_EXPERTS |= {"num_local_experts": 64, "num_experts_per_tok": 6}
_FOR_ROLLOUTS = {"enable_lora": True, "max_expert_lora_rank": 8}
_FOR_ROLLOUTS |= {"enable_return_routed_experts": True}
_RECURRENT = {"architectures": ["Qwen3_5ForCausalLM"], "num_hidden_layers": 4}
_MAMBA = {"architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h"}
_MAMBA |= {"hybrid_override_pattern": "M-*M", "num_hidden_layers": 4, "mamba_num_heads": 32}
_OWN_INPUTS = {"architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4_text"}
_OWN_INPUTS |= {"num_hidden_layers": 12, "vocab_size_per_layer_input": 512}
_SINKS = _EXPERTS | {"architectures": ["GptOssForCausalLM"]}
_DEEP = {"hidden_size": 1024, "num_hidden_layers": 12}


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        (_WIDE_VOCABULARY, {"max_logprobs": -1}),
        slow_case(_WIDE_LAYERS, {"enable_lora": True}),
        slow_case(_WIDE_LAYERS | _WIDE_VOCABULARY, {"quantization": "int8"}),
        slow_case(_WIDE_LAYERS, {"quantization": "int8", "dtype": "bfloat16"}),
        slow_case(_WIDE_LAYERS, {"dtype": "bfloat16", "enable_lora": True, "max_lora_rank": 64}),
        slow_case(_WIDE_LAYERS | _WIDE_VOCABULARY, {"dtype": "float16"}),
        slow_case(_DEEP, {}),
        slow_case(_EXPERTS, {}),
        slow_case(_EXPERTS, _FOR_ROLLOUTS),
        slow_case(_EXPERTS, _FOR_ROLLOUTS | {"dtype": "bfloat16", "attention_backend": "xla"}),
        slow_case(_RECURRENT, {}),
        slow_case(_RECURRENT, {"attention_backend": "xla"}),
        slow_case(_MAMBA, {}),
        slow_case(_MAMBA, {"attention_backend": "xla", "quantization": "int8"}),
        slow_case(_OWN_INPUTS, {}),
        slow_case(_SINKS, {}),
        slow_case(_EXPERTS, {"dtype": "bfloat16", "attention_backend": "xla"}),
        slow_case({"num_attention_heads": 32, "num_key_value_heads": 32}, {}),
        slow_case({"num_attention_heads": 32, "num_key_value_heads": 8}, {"batch_invariant": True}),
    ],
)
def test_the_plan_bounds_every_program_and_every_array(tmp_path, monkeypatch, shape, settings):
    # The programs that exist after the start are not measured, so none of a step's may be there.
    monkeypatch.setattr(
        "jaxllm.runner.compilation.blueprint.Blueprint.lowerings", lambda *_, every: []
    )
    gc.collect()
    client, before = jax.devices()[0].client, device_bytes()
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 256, "max_model_len": 300}
    dummy = {"dtype": "float32", "load_format": "dummy", "skip_tokenizer_init": True}
    llm = LLM(write_config("tiny", tmp_path, **shape), **sizes | dummy | settings)
    older, plan = client.live_executables(), llm.memory_plan
    known = {id(program) for program in older}
    top, depth = settings.get("max_logprobs", 20), shape.get("num_hidden_layers", 1)
    costly = SamplingParams(
        max_tokens=3, top_k=9, top_p=0.9, logprobs=top, prompt_logprobs=min(max(top, 20), 20),
        repetition_penalty=1.1, logit_bias={5: 1.0}, min_tokens=2, stop_token_ids=[7],
        logits_processors=[_ban_history], hidden_states=list(range(depth + 1)),
        prompt_hidden_states=list(range(depth + 1)),
    )  # fmt: skip
    adapter = random_adapter(llm, 1) if settings.get("enable_lora") else None
    with Watch(llm, before) as watch:
        run(llm, random_prompts([290, *[2] * 7], seed=1), greedy(2), lora_request=adapter)
        run(llm, random_prompts([2] * 7 + [256]), costly, lora_request=adapter)
        llm.beam_search(random_prompts([20]), BeamSearchParams(8, 2))
    assert plan.weights + plan.cache <= watch.peak <= plan.total - plan.temporaries
    programs = [
        p.get_compiled_memory_stats() for p in client.live_executables() if id(p) not in known
    ]
    temporaries = max(program.temp_size_in_bytes for program in programs)
    assert plan.temporaries / 16 < temporaries <= plan.temporaries


def test_the_kv_cache_holds_no_more_than_the_limits_can_use(dummy):
    assert dummy(
        max_num_seqs=2, max_model_len=64
    )._core.model_runner.limits.pages_per_group == 2 * (4 + 1)


def test_whatever_an_unused_kv_cache_holds_changes_nothing(dummy, monkeypatch):
    prompts = random_prompts([3, 40, 17]) + random_prompts([5, 9], shared=70)
    expected = token_ids(run(dummy(), prompts, greedy(9)))

    def not_a_number(pool, device, native):
        return ~jax.device_put(np.zeros(pool.shape, pool.dtype), device)

    monkeypatch.setattr(model_runner, "allocate_kv_cache", not_a_number)
    for backend in "auto", "xla":
        assert token_ids(run(dummy(attention_backend=backend), prompts, greedy(9))) == expected


def test_an_unset_context_shrinks_to_the_cache_and_a_set_one_fails(dummy, caplog):
    assert dummy(max_model_len=None, num_gpu_blocks_override=5).model_config.max_model_len == 80
    assert "max_model_len is 80" in caplog.text
    with pytest.raises(ValueError, match="at most 80"):
        dummy(max_model_len=81, num_gpu_blocks_override=5)
