"""A user's script with default settings, in a process of its own and with empty caches."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest

from tests import support
from tests.support import SIMULATED, needs_mosaic

pytestmark = pytest.mark.gpu
README = Path(__file__).parents[2] / "README.md"
# These go around the README's example. They change only its sampling, and report what happened.
BEFORE = """
import collections, json, logging, sys, jax
logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
logging.getLogger("jaxllm").setLevel("INFO")
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.split("/")[-1]]))
outputs = []
print = lambda text: outputs.append([output.prompt_token_ids, output.outputs[0].token_ids])
"""
AFTER = """
json.dump({"outputs": outputs, "cache_hits": events["cache_hits"]}, sys.stdout)
"""


def readme_example(cache):
    example = re.search(r"```python\n(.*?)```", README.read_text(), re.S)[1]
    example, count = re.subn(
        r"temperature=0\.7, max_tokens=64", "temperature=0, max_tokens=4", example
    )
    assert count == 1
    unset = "XLA_PYTHON_CLIENT_PREALLOCATE", "JAX_COMPILATION_CACHE_DIR", "SIMULATOR_MIB"
    variables = {name: value for name, value in os.environ.items() if name not in unset}
    variables |= {"XDG_CACHE_HOME": str(cache), "HF_HOME": huggingface_hub.constants.HF_HOME}
    command = [sys.executable, "-c", BEFORE + example + AFTER]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout), done.stderr


@needs_mosaic
@pytest.mark.skipif(not SIMULATED, reason="a real card's other tests hold its memory")
def test_the_readmes_example_gives_transformers_tokens_through_mosaic_and_then_starts_warm(
    tmp_path,
):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(support.SMOL, dtype=torch.float32)
    (cold, log), (warm, later_log) = readme_example(tmp_path), readme_example(tmp_path)
    for prompt, tokens in cold["outputs"]:
        expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=4)
        assert prompt + tokens == expected[0].tolist()
    assert len(cold["outputs"]) == 2 and warm["outputs"] == cold["outputs"]
    for text in log, later_log:
        assert "with mosaic attention" in text
        assert not re.search(r"WARNING|Warning|^[WE]\d{4} ", text, re.M), text
    assert "kernels on" in log and "kernels on" not in later_log
    assert warm["cache_hits"] > cold["cache_hits"] + 2


_AUTOTUNED = """
import json, sys, tempfile
import jax, numpy as np
from benchmarks.shapes import write_config
from jaxllm import LLM, SamplingParams
from tests.simulator.counters import counts

with tempfile.TemporaryDirectory() as folder:
    llm = LLM(
        write_config("tiny", folder, vocab_size=4096), load_format="dummy",
        skip_tokenizer_init=True,
        attention_backend="xla", quantization="int4", max_num_seqs=16, max_num_batched_tokens=16,
        max_model_len=64, compilation_cache=False, logprobs_mode="processed_logprobs",
    )
options = {"top_p": 0.9, "presence_penalty": 1, "min_tokens": 1, "logit_bias": {3: 1}}
params = SamplingParams(max_tokens=3, logprobs=2, prompt_logprobs=2, **options)
llm.generate([[5, 6, 7]], params, use_tqdm=False)
ours = counts()
jax.block_until_ready(jax.jit(lambda x: x @ x)(np.ones((64, 64), "f2")))
print(json.dumps([ours, counts()]))
"""


@needs_mosaic
@pytest.mark.skipif(not SIMULATED, reason="only the simulator counts the driver's calls")
def test_no_program_of_an_engine_is_autotuned():
    """XLA tunes by default, which takes time, and memory beside the KV cache."""
    flags = {"XLA_FLAGS": os.environ["XLA_FLAGS"] + " --xla_gpu_autotune_level=4"}
    command = [sys.executable, "-c", _AUTOTUNED]
    done = subprocess.run(command, env=os.environ | flags, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    ours, plain = json.loads(done.stdout)
    assert plain["timed events"] > 0 and "timed events" not in ours
