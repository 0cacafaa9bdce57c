"""The `jaxllm` command."""

import shlex
import shutil
import subprocess
import sys

import pytest

import jaxllm
from jaxllm import cli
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
        (["--top-p", "2"], "--top-p must"),
        (["--quantization", "quark"], "--quantization 'quark' is not supported"),
        (["--dtype", "int8"], "--dtype must"),
        (["--max-model-len", "1"], "--max-model-len must"),
        (["--hf-overrides", "x", "--hf-overrides.a", "1"], "--hf-overrides must be a JSON object"),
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


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("config.json", "Pass --tokenizer, or --skip-tokenizer-init."),
        ("adapter_config.json", "with --enable-lora, and pass this in --lora-modules."),
    ],
)
def test_an_errors_remedies_are_flags(dummy_folder, tmp_path, capsys, name, words):
    shutil.copy(f"{dummy_folder}/config.json", tmp_path / name)
    assert main(["generate", str(tmp_path), "Hello", "--load-format=dummy"]) == 1
    assert words in capsys.readouterr().err


def test_a_long_prompt_names_a_flag(gpt2, monkeypatch, capsys):
    monkeypatch.setattr(jaxllm.LLM, "from_engine_args", lambda _: gpt2)
    assert main(["generate", GPT2, "orbit " * 2000]) == 1
    assert capsys.readouterr().err.endswith("Shorten it, or raise --max-model-len.\n")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "m --max_model_len 96 -tp 1 --no_enable_prefix_caching",
            {"max_model_len": 96, "enable_prefix_caching": False},
        ),
        (
            "--model m --max-model-len 32k --max_num_batched_tokens=1.5K -tp=2 -dp 1 -pp 1",
            {"max_model_len": 32000, "max_num_batched_tokens": 1536, "tensor_parallel_size": 2},
        ),
        ("m -q int8_per_channel_weight_only --max-model-len auto", {"quantization": "int8"}),
        (
            """m --default-chat-template-kwargs '{"enable_thinking": false}' --port 0""",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        (
            "m --default-chat-template-kwargs.enable_thinking False --hf_overrides.a.b=x_y",
            {
                "default_chat_template_kwargs": {"enable_thinking": False},
                "hf_overrides": {"a": {"b": "x_y"}},
            },
        ),
        (
            """m -sc.num_speculative_tokens 3 --speculative-config '{"method": "ngram"}'""",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        ),
        (
            "m --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder "
            "--language-model-only --mm-encoder-tp-mode data --mm-processor-cache-type shm -O3 "
            "--limit-mm-per-prompt.image 0 --enable-expert-parallel --async-scheduling -cc.mode=0 "
            "--no-enable-log-requests --uvicorn-log-level warning --data-parallel-size-local 1 "
            "--cudagraph-capture-sizes 1 2 4 --chat-template-content-format auto --swap-space 0.5",
            {"reasoning_parser": "qwen3", "tool_call_parser": "qwen3_coder"},
        ),
    ],
)
def test_a_line_of_vllm_serve_runs_as_it_is_spelled(monkeypatch, line, expected):
    served = []
    monkeypatch.setattr(cli, "_serve", lambda _, settings: served.append(settings))
    assert main(["serve", *shlex.split(line)]) == 0
    assert served[0].model == "m"
    assert {name: getattr(served[0], name) for name in expected} == expected


def test_a_prompt_that_looks_like_a_flag_keeps_its_spelling(monkeypatch):
    prompts = []
    monkeypatch.setattr(cli, "_generate", lambda args, _: prompts.extend(args.prompts))
    assert main(["generate", "m", "--hf-overrides.a=1", "--", "--top_k.x", "-tp"]) == 0
    assert prompts == ["--top_k.x", "-tp"]


def test_vllms_file_of_flags_is_refused_by_name(capsys):
    assert main(["serve", "--config", "serve.yaml"]) == 1
    assert "--config is not supported" in capsys.readouterr().err
