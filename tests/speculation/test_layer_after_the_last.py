"""Drafting with the head that DeepSeek-V3 and GLM keep as one more layer."""

import copy
import logging

import numpy as np
import pytest

from tests import support
from tests.quantisation.support import quantised_pair, read_tensors, write_folder
from tests.speculation.support import counters, speculating
from tests.speculation.test_models import (
    PROMPTS,
    always_draft,  # noqa: F401 - a fixture
    assert_plain_outputs,
    record_drafts,
    with_drafter,
)
from tests.support import greedy, tiny_llm

pytestmark = pytest.mark.slow


class ReferenceHead:
    """Holds transformers' own `MtpLayer`, and writes a checkpoint with it as it is published."""

    def __init__(self, name, folder, **changes):
        from transformers.modeling_layers import MtpLayer

        self.model = model = support.random_checkpoint(name, folder, **changes)
        # With few tokens to choose from, some drafts are accepted.
        model.lm_head.weight.data[3:] = 0
        model.save_pretrained(folder)
        base, depth = model.model, len(model.model.layers)
        layer = MtpLayer(model.config, type(base.layers[0]), type(base.norm), depth - 1)
        self.layer = support.perturb(layer).eval()
        # Saving the block as a model's last layer gives each expert's tensors their own names.
        holder = copy.deepcopy(model)
        holder.model.layers[-1] = layer.mtp_block
        holder.save_pretrained(folder / "holder")
        last, tensors = f"model.layers.{depth - 1}.", read_tensors(folder / "holder")
        own = {n.removeprefix(last): its for n, its in tensors.items() if n.startswith(last)}
        for key in "enorm", "hnorm", "eh_proj":
            own[f"{key}.weight"] = getattr(layer, key).weight.detach().numpy()
        own["shared_head.norm.weight"] = layer.post_norm.weight.detach().numpy()
        own["shared_head.head.weight"] = tensors["lm_head.weight"]
        own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        self.tensors = {f"model.layers.{depth}.{name}": its for name, its in own.items()}
        tensors = read_tensors(folder) | self.tensors
        self.folder = write_folder(
            folder, folder.with_name("whole"), tensors, num_nextn_predict_layers=1
        )

    def draft(self, tokens, count):
        import torch

        base, tokens = self.model.model, [*tokens]
        with torch.no_grad():
            states = base(torch.tensor([tokens[:-1]])).last_hidden_state
            for _ in range(count):
                length = len(tokens) - 1
                positions, mask = torch.arange(length)[None], torch.full((length, length), -1e30)
                embedded, turns = (
                    base.embed_tokens(torch.tensor([tokens[1:]])),
                    base.rotary_emb(states, positions),
                )
                last = self.layer(embedded, states, turns, mask.triu(1), positions, None)[:, -1:]
                tokens.append(int(self.model.lm_head(last).argmax()))
                states = torch.cat([states, last], dim=1)
        return tokens[-count:]


@pytest.mark.parametrize("name", ["glm4_moe_lite", "deepseek_v3", "glm4_moe"])
def test_a_saved_head_drafts_what_transformers_layer_would(tmp_path, name, caplog):
    head = ReferenceHead(name, tmp_path / "model")
    tiny_llm(head.folder).save(tmp_path / "saved")
    llm = with_drafter(str(tmp_path / "saved"), {"method": "mtp"})
    assert_plain_outputs(llm)
    before = counters(llm)
    drafts = record_drafts(llm, PROMPTS[:3], greedy(30))
    assert len(drafts) > 20 and (counters(llm) - before)[2] > 0
    for tokens, draft in drafts:
        assert draft == head.draft(tokens, len(draft))
    llm.export(tmp_path / "exported")
    exported = read_tensors(tmp_path / "exported")
    for key, tensor in head.tensors.items():
        np.testing.assert_array_equal(exported[key], tensor)
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


def test_a_head_in_fp8(tmp_path):
    head = ReferenceHead("deepseek_v3", tmp_path / "model")
    folder, _ = quantised_pair(head.folder, tmp_path, "fp8-block", r"(attn|mlp)\..*_proj")
    packed, plain = (
        with_drafter(str(its), {"method": "mtp"}) for its in (folder, tmp_path / "plain")
    )
    drafts = [record_drafts(llm, PROMPTS[:1], greedy(20)) for llm in (packed, plain)]
    assert drafts[0] and drafts[0] == drafts[1]


def test_deepseek_v2_has_no_head_and_runs_without_drafts(checkpoint, caplog):
    llm = tiny_llm(checkpoint("deepseek_v2")[0], **speculating({"method": "mtp"}))
    assert not llm.memory_plan.drafter and "DeepSeek-V3 and GLM" in caplog.text
