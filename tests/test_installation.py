"""The package as users install it: outside the checkout, and without torch."""

import importlib.metadata
import itertools
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import pytest
from packaging.requirements import Requirement

from jaxllm._utils import flax
from tests import support

ROOT = Path(__file__).parents[1]

_SCRIPT = """
import importlib.util, sys
import jaxllm
from jaxllm import LLM, SamplingParams

assert importlib.util.find_spec("torch") is None
assert jaxllm.__file__.startswith(sys.prefix)
llm, params = LLM(sys.argv[1], dtype="float32"), SamplingParams(temperature=0)
print(llm.generate("One, two, three,", params)[0].outputs[0].text)
question = [{"role": "user", "content": "What is the capital of France?"}]
print(llm.chat(question, params)[0].outputs[0].text)
"""


@pytest.mark.parametrize(
    ("python", "form"),
    [
        ("3.13", "wheel"),
        *(
            pytest.param(*case, marks=pytest.mark.release)
            for case in [("3.13", "git"), *itertools.product(("3.11", "3.12"), ("wheel", "git"))]
        ),
    ],
)
def test_with_nothing_pinned_it_generates_and_chats(python, form, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # As in the Makefile, only the modules that are imported get bytecode.
    monkeypatch.setenv("PIP_COMPILE", "0")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

    def output(*command):
        options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(command, check=True, **options).stdout

    source = f"git+file://{ROOT}"
    if form == "wheel":
        output(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        [source] = tmp_path.glob("*.whl")
    output(output(ROOT / ".ci/find-python", python).strip(), "-m", "venv", tmp_path / "env")
    programs = tmp_path / "env" / "bin"
    # The notebooks' first cell, beside a folder with the package's name, as after a clone.
    (tmp_path / "jaxllm").mkdir()
    notebook = json.loads((ROOT / "notebooks/quick_start.ipynb").read_text())
    cell = "".join(notebook["cells"][1]["source"])
    output(programs / "python", "-c", cell.replace('SOURCE = ""', f"SOURCE = {str(source)!r}"))
    (tmp_path / "jaxllm").rmdir()
    assert (tmp_path / "env/share/jaxllm/benchmarks/card/__main__.py").is_file()
    counted, *_, answer = output(programs / "python", "-c", _SCRIPT, support.SMOL).splitlines()
    assert counted.startswith(" four, five")
    assert "Paris" in answer
    question = "What is the capital of Italy?"
    assert "Rome" in output(programs / "jaxllm", "generate", support.SMOL, "--chat", question)


@pytest.mark.parametrize(
    ("fault", "program"),
    [
        ("AttributeError", "from jaxllm import LLM"),
        ("ImportError", "from jaxllm.v1.engine.llm_engine import LLMEngine"),
        ("TypeError", "import jaxllm.cli; raise SystemExit(jaxllm.cli.main(['plan', '.']))"),
    ],
)
def test_a_flax_that_does_not_fit_jax_is_named_with_the_remedy(tmp_path, fault, program):
    (tmp_path / "flax.py").write_text(f"raise {fault}('no _registry')")
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {program}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    message = result.stderr.splitlines()[-1]
    assert result.returncode == 1
    assert f"Flax {importlib.metadata.version('flax')} cannot be imported" in message
    assert f"JAX {jax.__version__} (no _registry). Run pip install" in message


def test_the_remedy_installs_what_the_project_requires():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    applying = (r for r in map(Requirement, listed) if not r.marker or r.marker.evaluate())
    required = {r.name: r.specifier for r in applying}
    assert (required["jax"], required["flax"]) == (flax.JAX_VERSIONS, flax.FLAX_VERSIONS)
