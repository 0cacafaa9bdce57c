"""Prompts with pictures on the card, in its own dtype, against transformers in float32."""

import pytest

from tests.images.support import Family, scoring
from tests.images.test_families import mixed
from tests.support import run

pytestmark = pytest.mark.gpu
# Heads of 72, as the larger SigLIP and Qwen3 towers have, are padded for the kernels.
_VISION = {"hidden_size": 144}


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "gemma3"])
def test_the_tower_and_the_text_model_run_on_the_kernels(name, tmp_path, caplog):
    own = Family.save(name, tmp_path, vision=_VISION)
    llm = own.llm(dtype="float16", max_num_batched_tokens=64, spec_method="none")
    own.check(mixed(own), run(llm, mixed(own), scoring(3)), tolerance=0.08)
    assert "Xla" not in type(llm._core.model_runner.images._runner._attention).__name__
    assert "did not pass" not in caplog.text
