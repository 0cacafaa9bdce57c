"""What users wrote and saved with the first release keeps working. See `make_fixtures.py`."""

import functools
import inspect
import json
import shutil
from inspect import Parameter
from pathlib import Path

import numpy as np
import pytest

from jaxllm import LLM
from jaxllm.cli import main
from jaxllm.models.rope import Rope
from tests.batch.support import read
from tests.models.support import assert_adds_olmo2
from tests.release import interface
from tests.support import greedy, random_prompts, run, token_ids

RELEASE = Path(__file__).with_name("0.1.0")
RENAMED = {
    "base": {
        "Attend": "AttentionFn",
        "Dimensions": "ModelDims",
        "Layer": "TransformerLayer",
        "Stem": "InputEmbedding",
        "usual_splits": "tensor_parallel_splits",
    },
    "layers": {"Table": "Embedding"},
    "llama": {"Layout": "LlamaVariant", "RotaryStem": "RotaryInputEmbedding"},
    "rope": {"Rope": "RotaryEmbedding", "rotate": "apply_rotary"},
}
_VARIADIC = {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}


def exported(path):
    module, name = path.split(":")
    module = interface.load(module)
    assert name in module.__all__, f"{path} is not in __all__"
    return getattr(module, name)


def broken_calls(then, now):
    """Yields each way in which a call that fitted the signature `then` does not fit `now`."""
    today = list(now.parameters.values())
    successors = []
    for place, old in enumerate(then.parameters.values()):
        if old.kind in _VARIADIC:
            new = next((p for p in today if p.kind == old.kind), None)
        elif old.kind == Parameter.POSITIONAL_ONLY:
            new = today[place] if place < len(today) else None
        else:
            new = now.parameters.get(old.name)
        successors.append(new)
        if new is None or new.kind not in (old.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{old.name} can no longer be passed as {old.kind.description}"
        elif old.kind < Parameter.KEYWORD_ONLY and today.index(new) != place:
            yield f"{old.name} has moved"
        elif old.default is not Parameter.empty and new.default is Parameter.empty:
            yield f"{old.name} has lost its default"
    for new in today:
        if new not in successors and new.default is Parameter.empty and new.kind not in _VARIADIC:
            yield f"{new.name} is new and required"


def changes(parameters, value):
    """Lists how `value` fails those who use it with these parameters, or without a call."""
    if not parameters:
        return ["it has become a function"] if inspect.isfunction(value) else []
    if (now := interface.signature(value)) is None:
        return ["it can no longer be called so"]
    return list(broken_calls(inspect.signature(eval(f"lambda {parameters[1:-1]}: None")), now))


def test_every_name_member_and_parameter_remains():
    problems, members = [], functools.cache(interface.members)
    for line in (RELEASE / "names.txt").read_text().splitlines():
        name, bracket, rest = line.strip().partition("(")
        if " is " in name:
            path, first_path = name.split(" is ")
            assert exported(path) is exported(first_path), name
        elif not name.startswith("."):
            path, owner = name, exported(name)
            problems += [f"{path}: {change}" for change in changes(bracket + rest, owner)]
        elif name[1:] in members(owner):
            member = getattr(owner, name[1:], None)
            problems += [f"{path}{name}: {change}" for change in changes(bracket + rest, member)]
        else:
            problems.append(f"{path}{name} is gone")
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("now", "problems"),
    [
        (lambda a, b=0, c=0, new=0, **more: None, []),
        (lambda a, new=0, b=0, *, c=0: None, ["b has moved"]),
        (lambda a, b, *, c=0: None, ["b has lost its default"]),
        (lambda a, b=0, *, c=0, new: None, ["new is new and required"]),
        (lambda a, b=0, **more: None, ["c can no longer be passed as keyword-only"]),
        (lambda a, *, b=0, c=0: None, ["b can no longer be passed as positional or keyword"]),
    ],
)
def test_the_comparison_of_parameters_finds_what_would_break_a_call(now, problems):
    then = inspect.signature(lambda a, b=0, *, c=0: None)
    assert list(broken_calls(then, inspect.signature(now))) == problems


def test_every_flag_remains():
    lines = (line.split(": ") for line in (RELEASE / "flags.txt").read_text().splitlines())
    then = {(command, usage) for commands, usage in lines for command in commands.split()}
    assert not then - set(interface.flags())


@pytest.mark.parametrize("module", RENAMED)
def test_an_old_name_is_the_same_object_as_the_new_one(module):
    for old, new in RENAMED[module].items():
        path = f"jaxllm.models.{module}"
        assert exported(f"{path}:{old}") is exported(f"{path}:{new}")


def test_its_manuals_family_matches_transformers(tmp_path):
    assert_adds_olmo2((RELEASE / "olmo2.txt").read_text(), tmp_path)


def test_its_checkpoint_gives_transformers_logits():
    expected = json.loads((RELEASE / "checkpoint-logits.json").read_text())
    with LLM(RELEASE / "checkpoint", dtype="float32", max_model_len=32) as llm:
        logits = llm.model(np.array(llm.get_tokenizer().encode(expected["prompt"])))
    np.testing.assert_allclose(logits[-1], expected["last_logits"], atol=1e-4)


@pytest.mark.parametrize("job", [RELEASE / "job", RELEASE.with_name("job-format-2")], ids="12")
def test_a_half_finished_job_ends_as_it_would_have(tmp_path, monkeypatch, caplog, job):
    """The job in format 2 was begun at commit 42d6b8e, and its lines name another model."""
    shutil.copytree(RELEASE / "checkpoint", tmp_path / "checkpoint")
    shutil.copytree(job, tmp_path / "job")
    monkeypatch.chdir(tmp_path)
    output = Path("job/out.jsonl")
    # A line that ran again would lose this mark.
    marked = output.read_text().replace('"error": ', '"kept": true, "error": ')
    output.write_text(marked)
    assert main(Path("job/command.txt").read_text().split()[1:]) == 0
    results, expected = read(output)[3:], read(Path("job/finished.jsonl"))[3:]
    assert f"has 3 of {3 + len(expected)} results already" in caplog.text
    assert output.read_text().splitlines()[:3] == marked.splitlines()[:3]
    for each in results, expected:
        del each[-1]["response"]["body"]["created"]
    assert [fields_as_in(old, new) for old, new in zip(expected, results, strict=True)] == expected


def fields_as_in(old, new):
    """Returns `new` without the fields that later releases have added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: fields_as_in(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [fields_as_in(*pair) for pair in zip(old, new, strict=True)]
    return new


def test_a_subclass_may_override_turns_as_it_was(dummy, monkeypatch):
    class Halved(Rope):
        def turns(self, positions):
            return super().turns(positions / 2)

    prompts = random_prompts([30])
    scaled = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}
    expected = token_ids(run(dummy(hf_overrides=scaled), prompts, greedy(12)))
    monkeypatch.setattr(Rope, "read", functools.partial(Rope.read.__func__, Halved))
    assert token_ids(run(dummy(), prompts, greedy(12))) == expected
