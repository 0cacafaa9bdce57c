"""What is compiled, when, and what the compiled step does with the KV cache."""

import json
import os
import shutil
import subprocess
import sys

import huggingface_hub.constants
import jax
import numpy as np
import pytest

from jaxllm import SamplingParams
from jaxllm.runner.compilation.compilation_cache import cache_folder
from jaxllm.sampling_params import BeamSearchParams
from tests import support
from tests.support import compilations, greedy, random_prompts, run, token_ids

BACKENDS = [support.NATIVE, "xla", support.on_any_card("auto")]


@pytest.mark.parametrize("backend", [BACKENDS[0], support.slow_case("xla"), BACKENDS[-1]])
def test_after_warmup_a_thousand_mixed_prompts_compile_nothing_and_keep_their_order(
    dummy, backend, capsys
):
    llm, rng = (
        dummy(attention_backend=backend, num_gpu_blocks_override=30),
        np.random.default_rng(0),
    )
    with compilations() as warmed:
        llm.warmup()
    assert warmed
    assert "Compiling" in capsys.readouterr().err

    prompts = random_prompts(rng.integers(1, 120, 500)) + random_prompts([5] * 500, shared=40)
    kinds = [{"temperature": 0}, {}, {"top_p": 0.8}, {"top_k": 9}, {"min_p": 0.1, "n": 2}]
    lengths = rng.integers(1, 30, 1000).tolist()
    params = [
        SamplingParams(max_tokens=length, ignore_eos=True, **kinds[kind])
        for length, kind in zip(lengths, rng.integers(5, size=1000), strict=True)
    ]
    with compilations() as compiled:
        outputs = run(llm, prompts, params, priority=rng.integers(3, size=1000).tolist())
    assert not compiled
    assert [output.prompt_token_ids for output in outputs] == prompts
    assert [len(ids) for ids in token_ids(outputs)] == lengths
    support.assert_idle(llm)


def test_on_a_cpu_a_middle_bucket_compiles_when_first_needed(dummy):
    llm = dummy(max_model_len=200)
    for length, compiles in ((15, True), (16, False), (30, False)):
        with compilations() as compiled:
            run(llm, random_prompts([length], seed=length), greedy(3))
        assert bool(compiled) == compiles


@pytest.mark.usefixtures("no_drafts")
def test_warmup_leaves_running_requests_alone(dummy):
    llm, [prompt] = dummy(), random_prompts([40])
    [expected] = token_ids(run(llm, [prompt], greedy(9)))
    llm.llm_engine.add_request("running", prompt, greedy(9))
    for _ in range(4):
        llm.llm_engine.step()
    llm.warmup(use_tqdm=False)
    assert support.drain(llm.llm_engine)[-1].outputs[0].token_ids == expected


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", support.slow_case("float16")])
def test_the_kv_cache_is_updated_in_place(dummy, dtype):
    llm = dummy(dtype=dtype, num_gpu_blocks_override=5003)
    runner = llm._core.model_runner

    def addresses():
        kv_caches = jax.block_until_ready(runner._cache.arrays)
        return [kv_cache.unsafe_buffer_pointer() for kv_cache in kv_caches]

    before = addresses()
    run(llm, random_prompts([40, 3]), greedy(4))
    llm.beam_search(random_prompts([20]), BeamSearchParams(2, 2))
    assert addresses() == before
    nbytes = runner._cache.arrays[0].nbytes
    programs = [p.get_compiled_memory_stats() for p in jax.devices()[0].client.live_executables()]
    updaters = [p for p in programs if p.alias_size_in_bytes >= nbytes > p.alias_size_in_bytes / 3]
    assert updaters
    assert max(p.temp_size_in_bytes for p in updaters) < nbytes / 2


_SECOND_START = """
import json, sys, threading, jax
from jaxllm import LLM, SamplingParams
from jaxllm.runner.compilation.precompiler import THREAD_NAME

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
options = {"spec_method": "none", "enable_prefix_caching": False, **json.loads(sys.argv[2])}
llm = LLM(sys.argv[1], dtype="float32", max_num_seqs=8, max_model_len=64, **options)
for thread in threading.enumerate():
    if thread.name == THREAD_NAME:
        thread.join()
for temperature, top_k in (0.7, 5), (0.9, 20):
    llm.generate(sys.argv[3], SamplingParams(temperature=temperature, top_k=top_k))
    hits = events.count("cache_hits")
    print(json.dumps([events.count("compile_requests_use_cache") - hits, hits]))
    events.clear()
"""


def start(options="{}", **variables):
    """Returns (programs compiled, programs read from the cache) for two calls in a new process."""
    env = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    env |= {"HF_HUB_CACHE": huggingface_hub.constants.HF_HUB_CACHE, **variables}
    command = [sys.executable, "-c", _SECOND_START, support.GPT2, options, support.COUNT]
    lines = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout
    return [json.loads(line) for line in lines.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"])
def test_a_second_process_compiles_nothing_and_new_sampling_values_are_data(tmp_path, variable):
    # The native kernels have tests of their own, so the ones that this run has built are lent.
    folder = tmp_path / "jaxllm" if variable == "XDG_CACHE_HOME" else tmp_path
    folder.mkdir(exist_ok=True)
    for library in cache_folder().glob("cpu-kernels-*"):
        shutil.copy(library, folder)
    ([compiled, _], other_values), second = (start(**{variable: str(tmp_path)}) for _ in range(2))
    assert compiled > 0
    assert other_values == [0, 0]
    assert second == [[0, compiled], [0, 0]]


@pytest.mark.slow
def test_the_compilation_cache_can_be_declined(tmp_path):
    start('{"compilation_cache": false}', XDG_CACHE_HOME=str(tmp_path))
    assert not (tmp_path / "jaxllm").exists()


def test_a_compiled_program_that_was_cut_short_is_compiled_again_with_advice(tmp_path):
    code = (
        "import jax, pathlib\n"
        "from jaxllm.runner.compilation.compilation_cache import enable_compilation_cache\n"
        f"jax.config.update('jax_compilation_cache_dir', {str(tmp_path)!r})\n"
        "enable_compilation_cache(); enable_compilation_cache(); jax.jit(lambda: 7)()\n"
        f"[entry] = pathlib.Path({str(tmp_path)!r}).iterdir()\n"
        "entry.write_bytes(entry.read_bytes()[:99])\n"
        "jax.clear_caches(); print(jax.jit(lambda: 7)())"
    )
    result = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True)
    assert result.stdout == "7\n" and result.stderr.count(f"delete the folder {tmp_path}") == 1
