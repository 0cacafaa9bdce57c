"""DeepSeek's router, routed experts and adapters on experts, through a card's kernels."""

import numpy as np
import pytest

from jaxllm.lora.request import LoRARequest
from jaxllm.runner.kernels.ops import MosaicOps
from pallas_kernels.lora.mosaic import MosaicProduct
from tests.card.support import PROMPTS, assert_logprobs, card_checkpoint, card_llm, structure_of
from tests.engine.bursts import compiled_bursts
from tests.lora.experts import paired_adapter, stacked_adapter
from tests.models.routers import reference_choices
from tests.quantisation.support import unpacked_model
from tests.support import greedy, needs_mosaic, on_any_card, run

pytestmark = [pytest.mark.gpu, needs_mosaic, pytest.mark.filterwarnings("ignore::UserWarning")]


def test_a_choice_among_groups_is_transformers_but_for_rounding(tmp_path):
    sizes = {"n_routed_experts": 32, "num_experts_per_tok": 3, "topk_group": 2}
    model = card_checkpoint("glm4_moe", tmp_path, **sizes)
    llm = card_llm(tmp_path, enable_return_routed_experts=True)
    with compiled_bursts() as lengths:
        outputs = run(llm, PROMPTS, greedy(12, ignore_eos=True))
    assert isinstance(structure_of(llm).ops, MosaicOps) and lengths
    for output in outputs:
        [sample] = output.outputs
        expected = reference_choices(model, output.prompt_token_ids + sample.token_ids)[:-1]
        agree = (np.sort(sample.routed_experts) == np.sort(expected)).all(axis=2)
        assert agree.mean() > 0.95 and agree[-11:].mean() > 0.85


@pytest.mark.parametrize(
    ("name", "quantization"),
    [("glm4_moe", None), on_any_card("olmoe", "int4"), on_any_card("gpt_oss", None)],
)
def test_adapters_on_experts_share_a_batch(family, tmp_path, name, quantization):
    folder, base = family(name)
    room = {"enable_lora": True, "max_loras": 2, "max_expert_lora_rank": 4}
    llm = card_llm(folder, quantization=quantization, **room)
    assert isinstance(structure_of(llm).lora_product, MosaicProduct)
    if quantization:
        llm.export(tmp_path / "rounded")
        base = unpacked_model(tmp_path / "rounded").float()
    stacked = stacked_adapter(base, tmp_path / "stacked", lora_alpha=3)
    cases = [(None, base), (LoRARequest("stacked", 1, str(tmp_path / "stacked")), stacked)]
    cases.append(cases[1] if name == "gpt_oss" else paired_adapter(base, 2))
    outputs = run(llm, PROMPTS, greedy(5, logprobs=5), lora_request=[each for each, _ in cases])
    for (_, model), output in zip(cases, outputs, strict=True):
        assert_logprobs(model, [output])
    with pytest.raises(AssertionError):
        assert_logprobs(base, outputs[2:])
