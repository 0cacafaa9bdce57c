"""Made the folder `0.1.0`, with the code of the first release, which is commit b6627ec.

    mkdir /tmp/release && git archive b6627ec | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release python tests/release/make_fixtures.py NEW_FOLDER

The files stand for what users already have, so never edit them to make a test pass.
"""

import contextlib
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import interface
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxllm
from jaxllm.cli import main

RELEASE = Path(jaxllm.__file__).parents[1]
WORDS = ["<unk>", "</s>", *"abcdefghijklmnopqrstuvwxyz", "user", "assistant"]
TURN = [{"role": "user", "content": "h i"}]
REQUESTS = [
    {"id": "first", "prompt": "a b c"},
    {"prompt": "d", "top_p": 3},
    {"prompt": "e f", "temperature": 1},
    {"id": "cut", "prompt_token_ids": [9, 8, 7], "metadata": {"row": 4}},
    {"messages": TURN, "max_tokens": 3},
    {"prompt": "e f", "temperature": 1, "n": 2},
    {"custom_id": "openai", "url": "/v1/chat/completions", "body": {"messages": TURN}},
]
FLAGS = "--temperature 0 --max-tokens 6 --seed 5 --dtype float32 --max-model-len 32"


def described(path, value):
    """Returns `path(parameters)`, with `...` for each default, or only the path."""
    if (signature := interface.signature(value)) is None:
        return path
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in signature.parameters.values()
    ]
    return path + str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def names():
    """Yields a line for each name and each member. A second path to a class points to the first."""
    first_paths = {}
    for file in sorted(RELEASE.glob("jaxllm/**/*.py"), key=lambda f: (len(f.parts), f)):
        if "__all__" not in file.read_text():
            continue
        dotted = ".".join(file.relative_to(RELEASE).with_suffix("").parts)
        module = interface.load(dotted.removesuffix(".__init__"))
        for name in module.__all__:
            path, value = f"{module.__name__}:{name}", getattr(module, name)
            if not inspect.isclass(value):
                yield described(path, value)
            elif first_paths.setdefault(value, path) != path:
                yield f"{path} is {first_paths[value]}"
            else:
                yield described(path, value)
                for member in sorted(interface.members(value)):
                    yield described(f"    .{member}", getattr(value, member, None))


def flags():
    """Yields a line for each usage, behind the commands that have it."""
    commands = {}
    for command, usage in interface.flags():
        commands.setdefault(usage, []).append(command)
    return (f"{' '.join(having)}: {usage}" for usage, having in commands.items())


def save_checkpoint(folder):
    """Saves a tiny Llama with its tokenizer, and what transformers computes with it."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), hidden_size=16, intermediate_size=16, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=1, initializer_range=0.3, eos_token_id=1,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).eval()
    for tensor in model.parameters():
        if tensor.ndim == 1:
            tensor.data.normal_(1, 0.3)
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = "user {{ messages[0].content }} assistant"
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        tokenizer.save_pretrained(source)
        jaxllm.LLM(source, dtype="float32", max_model_len=32).save(folder / "checkpoint")
    [marker] = folder.glob("checkpoint/*/orbax/commit_success.txt")
    marker.write_text("")  # Orbax puts this machine's path there, and never reads it.
    prompt = " ".join(WORDS[2:10])
    logits = model(torch.tensor([tokenizer.encode(prompt)])).logits[0, -1].tolist()
    expected = {"prompt": prompt, "last_logits": [round(logit, 6) for logit in logits]}
    (folder / "checkpoint-logits.json").write_text(json.dumps(expected) + "\n")


def begin_job():
    """Runs a job to its end, then cuts its output within the fourth line, as a kill would."""
    Path("job").mkdir()
    Path("job/in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in REQUESTS))
    command = f"batch checkpoint job/in.jsonl job/out.jsonl {FLAGS}"
    Path("job/command.txt").write_text(f"jaxllm {command}\n")
    assert main(command.split()) == 0
    lines = Path("job/out.jsonl").read_text().splitlines(keepends=True)
    Path("job/finished.jsonl").write_text("".join(lines))
    Path("job/out.jsonl").write_text("".join(lines[:3]) + lines[3][:20])


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir()
    (folder / "names.txt").write_text("\n".join(names()) + "\n")
    (folder / "flags.txt").write_text("\n".join(flags()) + "\n")
    manual = (RELEASE / "docs/models.md").read_text()
    (folder / "olmo2.txt").write_text(re.search(r"```python\n(.*?)```", manual, re.S)[1])
    save_checkpoint(folder)
    with contextlib.chdir(folder):
        begin_job()
