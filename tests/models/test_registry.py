"""The family in docs/models.md, registered from outside the package."""

import re
from pathlib import Path

import pytest

from jaxllm import ModelRegistry
from jaxllm.models import registry
from tests.models.support import assert_adds_olmo2


def test_the_manuals_family_matches_transformers(tmp_path):
    page = Path(__file__).parents[2].joinpath("docs/models.md").read_text()
    assert_adds_olmo2(re.search(r"```python\n(.*?)```", page, re.S)[1], tmp_path)


@pytest.mark.parametrize("family", ["my.module:Class", int, registry.Model])
def test_what_is_no_family_is_refused(family):
    with pytest.raises(ValueError, match="model_cls must"):
        ModelRegistry.register_model("MyForCausalLM", family)
