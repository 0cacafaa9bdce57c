"""The `jaxllm` command."""

import subprocess
import sys

import pytest

import jaxllm
from jaxllm.cli import main
from tests.support import COUNT, GPT2

SETTINGS = ["--dtype", "float32", "--max-num-seqs", "8", "--max-num-batched-tokens", "32"]


def test_one_prompt_prints_only_its_completion(capsys):
    assert main(["generate", GPT2, COUNT, "--stop", "zzz", "--stop", ", six", *SETTINGS]) == 0
    assert capsys.readouterr().out == " four, five\n"


def test_several_prompts_are_echoed_and_chat_uses_the_template(capsys):
    chat = ["--chat", "--chat-template", "One, two, {{ messages[0].content }},"]
    prompts = ["three", "three, four"]
    assert main(["generate", GPT2, *prompts, "--max-tokens", "1", *chat, *SETTINGS]) == 0
    assert capsys.readouterr().out == "> three\n four\n\n> three, four\n five\n\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "config.json"),
        (["--top-p", "2"], "top_p must"),
        (["--quantization", "quark"], "quantization='quark' is not supported"),
        (["--model", "other"], "first argument"),
    ],
)
def test_a_mistake_is_one_line_and_status_1(capsys, tmp_path, flags, cause):
    assert main(["generate", str(tmp_path), "Hello", *flags]) == 1
    shown = capsys.readouterr()
    [line] = shown.err.splitlines()
    assert cause in line and not shown.out


def test_it_runs_as_a_module():
    printed = subprocess.check_output([sys.executable, "-m", "jaxllm", "--version"], text=True)
    assert printed == jaxllm.__version__ + "\n"
