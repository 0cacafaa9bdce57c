"""`jaxllm.compat`, in processes of its own. `real.py` has the clients themselves."""

import subprocess
import sys

import pytest

PROGRAM = """
import importlib.metadata, importlib.util, pickle, sys
import jaxllm.lora.request, vllm.lora.request
from vllm import SamplingParams, __version__
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.sampling_params import StructuredOutputsParams

assert vllm.lora.request.LoRARequest is jaxllm.lora.request.LoRARequest
assert pickle.loads(pickle.dumps(SamplingParams(n=2))) == jaxllm.SamplingParams(n=2)
assert importlib.util.find_spec("vllm") and not importlib.util.find_spec("vllm.worker")
assert jaxllm.lora.request.__name__ == "jaxllm.lora.request" and jaxllm.__version__ != __version__
print(__name__, importlib.metadata.version("vllm"), sys.argv[1:])
sys.exit(3)
"""


def python(*arguments, folder=None):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder)


@pytest.mark.parametrize("target", ["program.py", "program"])
def test_a_script_or_a_module_runs_with_its_arguments(tmp_path, target):
    (tmp_path / "program.py").write_text(PROGRAM)
    result = python("-m", "jaxllm.compat", target, "--help", "-x", folder=tmp_path)
    assert (result.stdout, result.returncode) == ("__main__ 0.35.0 ['--help', '-x']\n", 3), result


@pytest.mark.slow
def test_only_the_alias_gives_an_engine_vllms_private_path_to_its_weights(dummy_folder):
    code = f"""
import numpy as np, jaxllm, jaxllm.compat
assert not hasattr(jaxllm.LLMEngine, "model_executor")
jaxllm.compat.install()
from vllm import LLM
from vllm.distributed.weight_transfer.nccl_common import trainer_init
llm = LLM({dummy_folder!r}, load_format="dummy", skip_tokenizer_init=True, attention_backend="xla")
model = llm.llm_engine.model_executor.driver_worker.model_runner.model
model.load_weights([("model.norm.weight", np.full(64, 3.0))])
print(llm.model.norm.weight[0])
trainer_init()
"""
    result = python("-c", code)
    assert result.stdout == "3.0\n" and "vllm_mode='colocate'" in result.stderr, result


def test_a_missing_program_is_named():
    assert "neither a file nor a module" in python("-m", "jaxllm.compat", "absent.py").stderr


def test_it_is_off_until_installed_and_refuses_to_come_late():
    code = """
import sys, types, jaxllm.compat
assert not any("jaxllm" in type(finder).__module__ for finder in sys.meta_path)
sys.modules["vllm"] = types.ModuleType("vllm")
jaxllm.compat.install()
"""
    assert "RuntimeError: vllm is already imported" in python("-c", code).stderr
