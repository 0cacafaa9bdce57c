import copy

import numpy as np
import pytest

from tests.support import reference_logprobs


def random_adapter(base, folder=None, seed=0, **options):
    """Returns PEFT's model. Its B matrices are not zero."""
    import peft
    import torch

    torch.manual_seed(seed)
    defaults = {"r": 8, "lora_alpha": 12, "target_modules": "all-linear"}
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**defaults | options)).eval()
    for name, tensor in model.named_parameters():
        if "lora_B" in name or "modules_to_save" in name:
            tensor.data.normal_(0, 0.05)
    if folder:
        model.save_pretrained(folder)
    return model


def assert_scores(model, output, tolerance=3e-4):
    """Every logprob that the output reports is the model's."""
    prompt, [sample] = output.prompt_token_ids, output.outputs
    rows = reference_logprobs(model, prompt + sample.token_ids)[len(prompt) - 1 : -1]
    for position, row in zip(sample.logprobs, rows, strict=True):
        found = np.array([score.logprob for score in position.values()])
        assert found == pytest.approx(row[list(position)], abs=tolerance)
