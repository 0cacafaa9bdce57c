"""Like `dry_run.py`, but sends the largest picture, and many small ones, to a tower of real width.

Its first argument is a key of `TOWERS`, and the second has changes to the tower's config.
"""

import json
import sys
import tempfile

import jax
import transformers
from PIL import Image

from jaxllm import LLM, SamplingParams
from jaxllm.runner.kernels import autotune
from tests.card.dry_run import passed
from tests.images.support import FAMILIES, IMAGE, byte_tokenizer, with_pictures

_TEXT = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2, "vocab_size": 32768,
    "num_attention_heads": 16, "num_key_value_heads": 2, "max_position_embeddings": 32768,
    "bos_token_id": None, "eos_token_id": None, "pad_token_id": None,
}  # fmt: skip
_QWEN = {"depth": 2, "hidden_size": 1280, "fullatt_block_indexes": [1], "out_hidden_size": 2048}
_SIGLIP = {
    "num_hidden_layers": 2, "hidden_size": 1152, "intermediate_size": 4304, "image_size": 896,
    "num_attention_heads": 16, "patch_size": 14,
}  # fmt: skip
# Each has the tower's fields, those of the image processor, and a prompt's placeholder.
TOWERS = {
    "qwen2_5_vl": (_QWEN, {"min_pixels": 3136, "max_pixels": 12845056}, "<image>"),
    "gemma3": (_SIGLIP, {"size": {"height": 896, "width": 896}}, "<begin>"),
}


def main(name, changes, options):
    autotune.verdicts = lambda checks, *_: list(map(passed, checks))
    vision, processor, mark = TOWERS[name]
    parts = {"text_config": _TEXT, "vision_config": vision | json.loads(changes)}
    config = transformers.AutoConfig.for_model(name, **parts)
    ids = {key: value for key, value in FAMILIES[name][2].items() if key.endswith("_id")}
    kind = type(config).__name__.replace("Config", "ForConditionalGeneration")
    config.update({"image_token_id": IMAGE, "architectures": [kind], **ids})
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        byte_tokenizer(mark).save_pretrained(folder)
        with open(f"{folder}/preprocessor_config.json", "w") as file:
            json.dump(processor, file)
        llm = LLM(folder, load_format="dummy", **json.loads(options))
    sizes = [(4000, 3600), *((90 + 30 * n, 200) for n in range(12))]
    prompts = [with_pictures(f"{mark}?", Image.new("RGB", size, size[0])) for size in sizes]
    params = SamplingParams(max_tokens=1, detokenize=False)  # Skipped kernels give no real token.
    outputs = llm.generate(prompts, params, use_tqdm=False)
    plan, peak = llm.memory_plan, jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    found = {"planned": plan.total, "vision": plan.vision, "limit": plan.limit, "peak": peak}
    print(json.dumps(found | {"tokens": len(outputs[0].prompt_token_ids)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
