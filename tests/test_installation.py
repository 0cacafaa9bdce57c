"""The package as users install it: outside the checkout, and without torch."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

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


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_generates_and_chats(form, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def output(*command):
        options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(command, check=True, **options).stdout

    source = f"git+file://{ROOT}"
    if form == "wheel":
        output(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        [source] = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    # The notebooks' first cell, beside a folder with the package's name, as after a clone.
    (tmp_path / "jaxllm").mkdir()
    notebook = json.loads((ROOT / "notebooks/quick_start.ipynb").read_text())
    cell = "".join(notebook["cells"][1]["source"])
    output(programs / "python", "-c", cell.replace('SOURCE = ""', f"SOURCE = {str(source)!r}"))
    (tmp_path / "jaxllm").rmdir()
    assert (tmp_path / "env/share/jaxllm/benchmarks/gpu/__main__.py").is_file()
    counted, *_, answer = output(programs / "python", "-c", _SCRIPT, support.SMOL).splitlines()
    assert counted.startswith(" four, five")
    assert "Paris" in answer
    question = "What is the capital of Italy?"
    assert "Rome" in output(programs / "jaxllm", "generate", support.SMOL, "--chat", question)
