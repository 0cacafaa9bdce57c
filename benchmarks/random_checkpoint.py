"""Saves a model of one of the shapes, with random weights in bfloat16, as models are published.

    python -m benchmarks.random_checkpoint qwen3.5-0.8b FOLDER

Every engine can then race on the same file. It needs torch, and writes no tokenizer.
"""

import argparse
import tempfile

from benchmarks.shapes import SHAPES, write_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=[name for name in SHAPES if "model_type" in SHAPES[name]])
    parser.add_argument("folder")
    args = parser.parse_args()
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.from_pretrained(write_config(args.shape, folder))
    AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(args.folder)


if __name__ == "__main__":
    main()
