"""The `jaxllm` command."""

import contextlib
import io
import shlex
import shutil
import subprocess
import sys

import pytest

import jaxllm
from jaxllm import cli
from jaxllm.cli import main
from jaxllm.engine import llm_engine
from jaxllm.entrypoints.chat_processor import ChatProcessor
from tests.support import COUNT, GPT2, random_checkpoint, reference_logits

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
        ("adapter_config.json", "with --enable-lora, and pass this as --adapter."),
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
    monkeypatch.setattr(cli.serve, "run", lambda _, settings: served.append(settings))
    assert main(["serve", *shlex.split(line)]) == 0
    assert served[0].model == "m"
    assert {name: getattr(served[0], name) for name in expected} == expected


def test_a_prompt_that_looks_like_a_flag_keeps_its_spelling(monkeypatch):
    prompts = []
    monkeypatch.setattr(cli.generate, "run", lambda args, _: prompts.extend(args.prompts))
    assert main(["generate", "m", "--hf-overrides.a=1", "--", "--top_k.x", "-tp"]) == 0
    assert prompts == ["--top_k.x", "-tp"]


def test_vllms_file_of_flags_is_refused_by_name(capsys):
    assert main(["serve", "--config", "serve.yaml"]) == 1
    assert "--config is not supported" in capsys.readouterr().err


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.fixture
def shared(gpt2, monkeypatch):
    """Makes the commands use the shared engine, and lists the conversations that they render."""
    seen, prepare = [], ChatProcessor.prepare
    monkeypatch.setattr(jaxllm.LLM, "from_engine_args", lambda _: gpt2)
    monkeypatch.setattr(llm_engine, "LLMEngine", lambda _: contextlib.nullcontext(gpt2.llm_engine))
    template = "{% for each in messages %}{{ each.content }}{% endfor %}"
    monkeypatch.setattr(gpt2._core.args, "chat_template", template)

    def noting(self, messages, *args, **options):
        seen.append([(each["role"], each["content"]) for each in messages[0]])
        return prepare(self, messages, *args, **options)

    monkeypatch.setattr(ChatProcessor, "prepare", noting)
    yield seen
    assert not gpt2.llm_engine.has_unfinished_requests()


@pytest.mark.parametrize("dash", [[], ["-"]])
def test_each_line_of_standard_input_is_a_prompt(shared, monkeypatch, capsys, dash):
    pipe(monkeypatch, f"\ufeff{COUNT}\r\n\r\n{COUNT} four,".encode())
    assert main(["generate", GPT2, "--max-tokens", "1", *dash]) == 0
    assert capsys.readouterr().out == f"> {COUNT}\n four\n\n> {COUNT} four,\n five\n\n"


@pytest.mark.parametrize(("data", "cause"), [(b"\n", "no prompt"), (b"caf\xe9", "not UTF-8")])
def test_bad_standard_input_is_refused_before_the_model_loads(monkeypatch, capsys, data, cause):
    pipe(monkeypatch, data)
    assert main(["generate", "no-such-model"]) == 1 and cause in capsys.readouterr().err


def test_several_samples_differ(shared, capsys):
    assert main(["generate", GPT2, "Once", "--n", "3", "--max-tokens", "8"]) == 0
    assert len(set(capsys.readouterr().out.split("> Once\n")[1:])) == 3


@pytest.mark.slow
@pytest.mark.parametrize("command", [["generate"], ["chat", "-q"]], ids=lambda words: words[0])
def test_an_adapter_gives_pefts_token(tmp_path, capsys, command):
    from tests.lora.support import random_adapter

    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    tokenizer.save_pretrained(folder := tmp_path / "model")
    base = random_checkpoint("qwen2", folder, vocab_size=len(tokenizer))
    tuned = random_adapter(base, tmp_path / "adapter", 0, lora_alpha=99)
    plain, expected = (
        tokenizer.decode(reference_logits(model, tokenizer.encode("a b"))[-1].argmax())
        for model in (base, tuned)
    )
    flags = ["--max-tokens=1", "--temperature=0", "--max-model-len=32", "--dtype=float32"]
    flags += "--adapter", str(tmp_path / "adapter"), "--chat-template", "{{ messages[0].content }}"
    assert main([command[0], str(folder), *command[1:], "a b", *flags]) == 0
    assert capsys.readouterr().out == expected + "\n" != plain + "\n"


CHAT = ["chat", GPT2, "--temperature", "0", "--max-tokens", "2"]


def test_a_chat_remembers_until_it_is_cleared(shared, monkeypatch, capsys):
    pipe(monkeypatch, b" three,\n\n five,\n/clear\n three,\n")
    assert main([*CHAT, "--system-prompt", "One, two,"]) == 0
    assert capsys.readouterr().out == " four,\n six,\n four,\n"
    first = [("system", "One, two,"), ("user", " three,")]
    assert shared[-2:] == [[*first, ("assistant", " four,"), ("user", " five,")], first]


def test_a_quick_chat_answers_once(shared, capsys):
    assert main([*CHAT, "-q", COUNT]) == 0
    shown = capsys.readouterr()
    assert shown.out == " four,\n" and "--max-tokens" in shown.err


def test_ctrl_c_ends_only_the_reply_which_was_streamed(shared, gpt2, monkeypatch, capsys):
    engine, printed = gpt2.llm_engine, []

    def step(step=engine.step, **options):
        if not printed and (text := capsys.readouterr().out.removeprefix("> ")):
            printed.append(text)
            raise KeyboardInterrupt
        return step(**options)

    monkeypatch.setattr(engine, "step", step)
    pipe(monkeypatch, f"{COUNT}\nmore\n".encode())
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setitem(sys.modules, "readline", None)
    assert main([*CHAT, "--stop", " ten", "--max-tokens", "20"]) == 0
    assert printed[0].startswith(" f") and "nine" not in printed[0]
    assert shared[-1] == [("user", COUNT), ("assistant", printed[0]), ("user", "more")]


def test_a_full_context_is_explained_and_the_chat_goes_on(shared, monkeypatch, capsys):
    pipe(monkeypatch, f"{' orbit' * 2000}\n{COUNT}\n".encode())
    assert main(CHAT) == 0
    shown = capsys.readouterr()
    assert shown.out == " four,\n" and "1024 tokens is full, so this message was not" in shown.err


@pytest.mark.slow
def test_a_reply_that_fills_the_context_says_so(shared, capsys):
    assert main(["chat", GPT2, "--temperature", "0", "-q", " orbit" * 1022]) == 0
    assert "is full, so the reply was cut short" in capsys.readouterr().err
