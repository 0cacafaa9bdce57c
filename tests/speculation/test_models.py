"""Drafting with a smaller model, and with Qwen3.5's own head."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxllm import SamplingParams
from jaxllm.engine.speculation.speculator import Acceptance
from tests import support
from tests.speculation.support import assert_same, counters, plainly, speculating
from tests.support import assert_idle, greedy, random_prompts, run, slow_case, tiny_llm

PROMPTS = random_prompts([3, 40, 17]) + random_prompts([2, 15, 30], seed=1, shared=33)
PARAMS = [greedy(30, logprobs=1), SamplingParams(seed=3, max_tokens=25, n=2, top_k=50)] * 3


@pytest.fixture(autouse=True)
def always_draft(monkeypatch):
    """A tiny draft model is no faster than its target, so an engine would not use it."""
    monkeypatch.setattr(Acceptance, "rate", lambda self, evidence: 1.0)


def with_drafter(folder, config, build=tiny_llm, **options):
    llm = build(folder, **speculating({"num_speculative_tokens": 3, **config}, **options))
    proposer = llm._core.loop.speculator.proposer
    proposer.draft_cost = proposer.pass_cost = proposer.token_cost = 0
    return llm


def assert_plain_outputs(llm, prompts=PROMPTS, params=PARAMS):
    """Returns the numbers of drafted and of accepted tokens."""
    expected, before = plainly(llm, prompts, params), counters(llm)
    assert_same(run(llm, prompts, params), expected)
    assert_idle(llm)
    if own := getattr(llm._core.loop.speculator.proposer, "scheduler", None):
        assert own.kv_cache_manager.allocator.available == own.config.total_pages
    _, tokens, accepted, *_ = counters(llm) - before
    assert tokens > 0
    return tokens, accepted


@pytest.mark.parametrize("name", ["qwen3_5", slow_case("gemma3"), slow_case("qwen2")])
def test_a_model_that_drafts_for_itself_is_always_right_even_when_it_samples(checkpoint, name):
    folder = checkpoint(name)[0]
    llm = with_drafter(folder, {"model": folder})
    tokens, accepted = assert_plain_outputs(llm)
    assert tokens == accepted > 100
    # Only the target has this penalty, so the drafter often has to take tokens back.
    params = greedy(60, frequency_penalty=0.7, allowed_token_ids=list(range(250)))
    run(llm, PROMPTS[:1], params)
    drafts = record_drafts(llm, PROMPTS[1:2], params)
    assert len({len(tokens) for tokens, _ in drafts}) > 15
    for tokens, draft in drafts:
        logits = support.reference_logits(checkpoint(name)[1], tokens + draft[:-1])
        assert logits[-len(draft) :].argmax(axis=1).tolist() == draft


def record_drafts(llm, prompts, params):
    """Runs requests, and lists each draft after the tokens that it follows."""
    proposer, found = llm._core.loop.speculator.proposer, []

    def propose(*arguments):
        drafts = type(proposer).propose(proposer, *arguments)
        found.extend((seq.tokens(0, len(seq)).tolist(), its) for seq, its in drafts.items() if its)
        return drafts

    proposer.propose = propose
    run(llm, prompts, params)
    del proposer.propose
    return found


def test_another_family_with_another_vocabulary_drafts_through_preemption_and_sleep(
    checkpoint, tmp_path
):
    support.random_checkpoint("gpt2", tmp_path, vocab_size=280, n_positions=64)
    folder = checkpoint("qwen2")[0]
    llm = with_drafter(folder, {"model": str(tmp_path)}, num_gpu_blocks_override=9)
    assert llm.memory_plan.drafter > 0 and "Drafter" in repr(llm.memory_plan)
    assert_plain_outputs(llm)
    assert llm._core.scheduler.preemptions
    weights = dict(llm._core.model_runner.store.tensors())
    llm.sleep(level=2)
    assert not any(
        array is not None for runner in llm._core.runners for array in runner.store.arrays
    )
    llm.wake_up()
    llm.update_weights(weights)
    assert_plain_outputs(llm)


class ReferenceHead:
    """The head as Qwen describes it, from transformers' own layers. It adds itself to a folder."""

    def __init__(self, model, folder):
        import torch

        torch.manual_seed(1)
        self.model, width = model, model.config.hidden_size
        config = copy.deepcopy(model.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.mtp = mtp = type(model.model)(config).eval()
        del mtp.embed_tokens
        mtp.fc = torch.nn.Linear(2 * width, width, bias=False)
        mtp.pre_fc_norm_embedding, mtp.pre_fc_norm_hidden = (type(mtp.norm)(width) for _ in "ab")
        tensors = {f"mtp.{k}": v.numpy() for k, v in support.perturb(mtp).state_dict().items()}
        save_file(tensors, Path(folder, "mtp.safetensors"))
        index = json.loads((path := Path(folder, "model.safetensors.index.json")).read_text())
        index["weight_map"] |= dict.fromkeys(tensors, "mtp.safetensors")
        path.write_text(json.dumps(index))

    def draft(self, tokens, count):
        import torch

        mtp, model, tokens = self.mtp, self.model, [*tokens]
        with torch.no_grad():
            states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
            for _ in range(count):
                embedded = mtp.pre_fc_norm_embedding(
                    model.model.embed_tokens(torch.tensor([tokens[1:]]))
                )
                joined = mtp.fc(torch.cat([embedded, mtp.pre_fc_norm_hidden(states)], dim=-1))
                last = mtp(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
                tokens.append(int(model.lm_head(last).argmax()))
                states = torch.cat([states, last], dim=1)
        return tokens[-count:]


@pytest.mark.parametrize("name", ["qwen3_5", slow_case("qwen3_5_moe")])
def test_qwens_head_drafts_what_transformers_layers_would(checkpoint, tmp_path, name):
    folder, model = checkpoint(name)
    head = ReferenceHead(model, folder := shutil.copytree(folder, tmp_path / "model"))
    llm = with_drafter(str(folder), {"method": "mtp"})
    assert_plain_outputs(llm)
    # With few tokens to choose from, and a head that favours them, some drafts are accepted.
    table = model.lm_head.weight.detach().numpy().copy()
    table[3:] = 0
    head.model = copy.deepcopy(model)
    head.model.lm_head.weight.data[3:] = 0
    llm.update_weights({"lm_head.weight": table})
    llm.sleep()
    llm.wake_up()
    before = counters(llm)
    drafts = record_drafts(llm, PROMPTS[:3], greedy(30))
    assert len(drafts) > 20 and np.all((counters(llm) - before)[2:5] > 0)
    for tokens, draft in drafts:
        assert draft == head.draft(tokens, len(draft))
