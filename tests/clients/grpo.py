"""TRL's GRPO trainer, unmodified, in colocate mode. `make test-clients` runs this file."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import SMOL

# It trains as TRL's users do, and then compares the engine's logprobs with the trainer's model.
PROGRAM = """
import json, sys
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from vllm import SamplingParams

model, options, lora = json.loads(sys.argv[1])
args = GRPOConfig(
    "out", use_vllm=True, vllm_mode="colocate", use_cpu=True, bf16=False, max_steps=2,
    per_device_train_batch_size=4, num_generations=4, max_completion_length=6, learning_rate=3e-4,
    vllm_max_model_length=64, logging_steps=1, report_to="none", save_strategy="no",
    gradient_checkpointing=False, model_init_kwargs={"dtype": "float32"}, **options,
)
peft = None
if lora:
    from peft import LoraConfig
    peft, args.learning_rate = LoraConfig(r=4, target_modules=["q_proj", "down_proj"]), 1e-2
trainer = GRPOTrainer(
    model, lambda completions, **_: [float(len(text)) for text in completions], args,
    train_dataset=Dataset.from_dict({"prompt": ["The sea is", "Two and two"]}), peft_config=peft,
)
ids = [504, 3426, 314, 253, 1379]

def trainers():
    with torch.no_grad():
        rows = trainer.model.eval()(torch.tensor([ids])).logits[0].log_softmax(-1)
    return [rows[n, token].item() for n, token in enumerate(ids[1:])]

before = trainers()
trainer.train()
generation = trainer.vllm_generation
generation.sync_weights()
generation.llm.wake_up()
[output] = generation.llm.generate([ids], SamplingParams(max_tokens=1, prompt_logprobs=0))
engines = [output.prompt_logprobs[n][ids[n]].logprob for n in range(1, len(ids))]
logs = trainer.state.log_history
gaps = [log[key] for log in logs for key in log if key.endswith("difference/max")]
with open("found.json", "w") as file:
    json.dump([before, trainers(), engines, gaps, generation.return_sampling_mask], file)
"""


@pytest.mark.parametrize(
    ("options", "lora"),
    [({"top_k": 20, "top_p": 0.9, "vllm_enable_sleep_mode": True}, False), ({}, True)],
    ids=["filters-and-sleep", "lora"],
)
def test_grpo_trains_and_the_engine_follows_its_weights(tmp_path, options, lora):
    (tmp_path / "train.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "jaxllm.compat", "train.py", json.dumps([SMOL, options, lora])]
    subprocess.run(command, check=True, cwd=tmp_path)
    before, after, engines, gaps, masks = json.loads((tmp_path / "found.json").read_text())
    assert before != pytest.approx(after, abs=0.05)
    tolerance = 0.2 if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else 5e-3
    assert engines == pytest.approx(after, abs=tolerance)
    assert len(gaps) == 2 and max(gaps) < 2 * tolerance and masks == bool(options)
