"""Small random vision-language checkpoints, and what transformers makes of a prompt for them."""

import copy
import dataclasses
import functools
import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image
from scipy.special import log_softmax

from jaxllm import LLM, EngineArgs, SamplingParams
from tests.support import TIGHT, TINY, perturb

_SPECIAL = ["<pad>", "<image>", "<fake_token_around_image>", "<global-img>", "<begin>", "<end>"]
_SPECIAL += ["[IMG_BREAK]", "[IMG_END]", "<end_of_utterance>"]
_SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
# A byte is a token, and two newlines merge into one, as in the real tokenizers.
_ID = {token: 257 + n for n, token in enumerate(_SPECIAL)}
IMAGE = _ID["<image>"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'MARK' }}{% endfor %}"
    "{% endif %}\n{% endfor %}assistant:"
)
_SIGLIP = {
    "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2,
    "image_size": 32, "patch_size": 4,
}  # fmt: skip
_QWEN_VISION = {
    "depth": 3, "hidden_size": 48, "intermediate_size": 40, "num_heads": 2, "patch_size": 4,
    "out_hidden_size": 96,
}  # fmt: skip
_QWEN3_VISION = {**_QWEN_VISION, "num_position_embeddings": 25}
_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 3, 3]}
_QWEN = {**TINY["qwen2"][1], "rope_parameters": _MROPE}
_MIXED = {**_MROPE, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_QWEN3 = {**_QWEN, "num_hidden_layers": 3, "head_dim": 16, "rope_parameters": _MIXED}
_QUARTER = {"rope_parameters": _MIXED | {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}}
_QWEN_IDS = {"vision_start_token_id": _ID["<begin>"], "vision_end_token_id": _ID["<end>"]}
_QWEN_FILE = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2560}}
_GEMMA_IDS = {"boi_token_id": _ID["<begin>"], "eoi_token_id": _ID["<end>"]}
_GEMMA_4_VISION = {
    **_SIGLIP, "patch_size": 2, "num_key_value_heads": 1, "head_dim": 24,
    "position_embedding_size": 256,
}  # fmt: skip
_GEMMA_4_FILE = {"patch_size": 2, "max_soft_tokens": 70}
_TWO_WAY = {"use_bidirectional_attention": "vision", "pad_token_id": _ID["<pad>"]}
_IDEFICS = (
    TINY["llama3"][1], _SIGLIP, {"scale_factor": 4},
    {"size": {"longest_edge": 90}, "max_image_size": {"longest_edge": 32}},
)  # fmt: skip
_LLAVA_FILE = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
# Each has the text model's fields, the tower's, the outer ones, and those of the image processor.
FAMILIES = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "qwen2_vl": (
        _QWEN, {"depth": 2, "embed_dim": 48, "hidden_size": 96, "num_heads": 2, "patch_size": 4},
        _QWEN_IDS, _QWEN_FILE,
    ),
    "qwen2_5_vl": (
        _QWEN, {**_QWEN_VISION, "window_size": 24, "fullatt_block_indexes": [1]}, _QWEN_IDS,
        _QWEN_FILE,
    ),
    "qwen3_vl": (
        _QWEN3, {**_QWEN3_VISION, "deepstack_visual_indexes": [0, 1]}, _QWEN_IDS, _QWEN_FILE,
    ),
    "qwen3_vl_moe": (
        {**_QWEN3, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 23},
        {**_QWEN3_VISION, "deepstack_visual_indexes": [1]}, _QWEN_IDS, _QWEN_FILE,
    ),
    "qwen3_5": (TINY["qwen3_5"][1] | _QUARTER, _QWEN3_VISION, _QWEN_IDS, _QWEN_FILE),
    "qwen3_5_moe": (TINY["qwen3_5_moe"][1] | _QUARTER, _QWEN3_VISION, _QWEN_IDS, _QWEN_FILE),
    "gemma3": (
        TINY["gemma3"][1], _SIGLIP, {"mm_tokens_per_image": 16, **_GEMMA_IDS},
        {"size": {"height": 32, "width": 32}},
    ),
    # This is like E2B and E4B, and the next like 26B and 31B.
    "gemma4": (
        {**TINY["gemma4"][1], "pad_token_id": _ID["<pad>"]},
        {**_GEMMA_4_VISION, "use_clipped_linears": True}, _GEMMA_IDS, _GEMMA_4_FILE,
    ),
    "gemma4-moe": (
        TINY["gemma4-moe"][1] | _TWO_WAY, {**_GEMMA_4_VISION, "standardize": True}, _GEMMA_IDS,
        _GEMMA_4_FILE,
    ),
    "gemma4_unified": (
        TINY["gemma4_unified"][1] | _TWO_WAY | {"sliding_window": 75},
        {"mm_embed_dim": 24, "output_proj_dims": 24, "patch_size": 2, "mm_posemb_size": 80},
        _GEMMA_IDS, _GEMMA_4_FILE,
    ),
    "mistral3": (
        {**TINY["ministral3"][1], "model_type": "ministral3"},
        {**_SIGLIP, "model_type": "pixtral", "image_size": 64}, {},
        {"size": {"longest_edge": 60}, "patch_size": 4},
    ),
    "llava": (
        TINY["llama3"][1], {**_SIGLIP, "num_hidden_layers": 3, "image_size": 16}, {}, _LLAVA_FILE,
    ),
    "llava-siglip": (
        {**TINY["qwen2"][1], "model_type": "qwen2"},
        {**_SIGLIP, "model_type": "siglip_vision_model", "image_size": 18},
        {"vision_feature_select_strategy": "full", "vision_feature_layer": -1},
        {"size": {"height": 18, "width": 18}},
    ),
}  # fmt: skip
# transformers' names for the image processor, and for the processor that expands the placeholders.
_CLASSES = {
    "idefics3": ("Idefics3", "idefics3.Idefics3"),
    "smolvlm": ("SmolVLM", "smolvlm.SmolVLM"),
    "qwen": ("Qwen2VL", "qwen2_vl.Qwen2VL"),
    "gemma3": ("Gemma3", "gemma3.Gemma3"),
    "gemma4": ("Gemma4", "gemma4.Gemma4"),
    "mistral3": ("Pixtral", "pixtral.Pixtral"),
    "llava-siglip": ("Siglip", "llava.Llava"),
    "llava": ("CLIP", "llava.Llava"),
}


def picture(width, height, seed=0):
    """Returns smooth colours with some noise, so that every pixel and its place count."""
    rng = np.random.default_rng([seed, width, height])
    coarse = Image.fromarray(rng.integers(200, size=(3, 3, 3), dtype=np.uint8))
    noise = rng.integers(56, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(np.asarray(coarse.resize((width, height))) + noise)


def with_pictures(text, *pictures, **keys):
    return {"prompt": text, "multi_modal_data": {"image": list(pictures)}, **keys}


def byte_tokenizer(mark):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    own = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
    own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    own.decoder = decoders.ByteLevel()
    own.add_special_tokens(_SPECIAL)
    own.add_tokens([f"<spare{n}>" for n in range(301 - own.get_vocab_size())])
    template = TEMPLATE.replace("MARK", mark)
    return PreTrainedTokenizerFast(tokenizer_object=own, chat_template=template)


@dataclasses.dataclass
class Family:
    """A saved checkpoint, beside transformers' model and image processor for it."""

    name: str
    folder: Path
    model: object
    images: object
    tokenizer: object
    mark: str  # What a prompt has for each picture.

    @classmethod
    def save(cls, name, folder, text=(), vision=(), **saving):
        import torch
        import transformers

        torch.manual_seed(0)
        own_text, own_vision, outer, fields = copy.deepcopy(FAMILIES[name])
        nothing = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
        parts = {"text_config": nothing | own_text | dict(text)}
        parts["vision_config"] = own_vision | dict(vision)
        config = transformers.AutoConfig.for_model(name.split("-")[0], **parts)
        for key, value in {"image_token_id": IMAGE, **outer}.items():
            setattr(config, key, value)
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        model = transformers.AutoModelForImageTextToText.from_config(config, **plain).eval()
        for key, tensor in perturb(model).named_buffers():
            if key.endswith(("_min", "_max", "std_bias", "std_scale")):
                tensor.uniform_(1, 2).mul_(-1 if key.endswith("_min") else 1)
        model.save_pretrained(folder, **saving)
        mark = {"qwen": "<begin><image><end>", "gemma3": "<begin>"}.get(_kind(name), "<image>")
        (tokenizer := byte_tokenizer(mark)).save_pretrained(folder)
        images = getattr(transformers, f"{_CLASSES[_kind(name)][0]}ImageProcessorPil")(**fields)
        images.save_pretrained(folder)
        return cls(name, Path(folder), model, images, tokenizer, mark)

    def llm(self, **options):
        """An engine that must cut prompts into chunks. Gemma's pictures need whole steps."""
        tokens = 80 if self.name.startswith(("gemma4-", "gemma4_")) else 24
        usual = TIGHT | {"max_model_len": 256, "max_num_batched_tokens": tokens}
        return LLM(self.folder, **usual | {"dtype": "float32", "max_logprobs": -1} | options)

    def inputs(self, prompt, **options):
        """Returns the ids and the other inputs that transformers' processors make of a prompt."""
        import torch

        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt), {}
        pictures, kind = prompt["multi_modal_data"]["image"], _kind(self.name)
        options = {
            **{name: {"return_row_col_info": True} for name in ("idefics3", "smolvlm")},
            "mistral3": {"patch_size": 8},
            "gemma3": CROPPING,
        }.get(kind, {}) | options
        found = self.images(pictures, **options)
        first, *parts = prompt["prompt"].split("<begin>" if kind == "gemma3" else "<image>")
        replace = functools.partial(self._expander.replace_image_token, self._settings, found)
        text = first + "".join(replace(n) + part for n, part in enumerate(parts))
        unread = "rows", "cols", "num_crops", "num_soft_tokens_per_image"
        inputs = {k: torch.tensor(np.array(v)) for k, v in found.items() if k not in unread}
        return self.tokenizer.encode(text), _unified(inputs) if "unified" in self.name else inputs

    @property
    def _expander(self):
        """Most of these classes cannot be built without torchvision, but their method can run."""
        module, name = _CLASSES[_kind(self.name)][1].split(".")
        package = f"transformers.models.{module}"
        if module == "pixtral":  # It imports one function from the twin that needs torchvision.
            twin = importlib.import_module(f"{package}.image_processing_pil_pixtral")
            sys.modules.setdefault(f"{package}.image_processing_pixtral", twin)
        module = importlib.import_module(f"{package}.processing_{module}")
        return getattr(module, f"{name}Processor")

    @property
    def _settings(self):
        return SimpleNamespace(
            image_token="<image>", fake_image_token="<fake_token_around_image>", image_seq_len=4,
            global_image_tag="<global-img>", global_image_token="<global-img>", patch_size=4,
            full_image_sequence=f"\n\n<begin>{'<image>' * 16}<end>\n\n", boi_token="<begin>",
            eoi_token="<end>", spatial_merge_size=2, image_break_token="[IMG_BREAK]",
            image_end_token="[IMG_END]", image_processor=self.images,
            num_additional_image_tokens=0, vision_feature_select_strategy="full",
        )  # fmt: skip

    def forward(self, prompt, tokens=(), model=None, options=(), **keywords):
        """Runs transformers' model on a prompt and some more tokens. Returns the ids too."""
        import torch

        ids, inputs = self.inputs(prompt, **dict(options))
        whole = torch.tensor([[*ids, *tokens]])
        assert IMAGE not in tokens or not inputs
        if inputs and _kind(self.name) in ("qwen", "gemma3", "gemma4"):
            key = "token_type_ids" if self.name == "gemma3" else "mm_token_type_ids"
            inputs[key] = (whole == IMAGE).long()
        with torch.no_grad():
            return ids, (model or self.model)(whole, **inputs, **keywords)

    def check(self, prompts, outputs, tolerance=2e-4, **keywords):
        """Each output has transformers' prompt, and at each step its logprobs."""
        for prompt, output in zip(prompts, outputs, strict=True):
            for sample in output.outputs:
                ids, result = self.forward(prompt, sample.token_ids[:-1], **keywords)
                assert output.prompt_token_ids == ids
                expected = log_softmax(result.logits[0, len(ids) - 1 :].double().numpy(), axis=-1)
                assert len(sample.logprobs) == len(expected) > 0
                for step, its in zip(sample.logprobs, expected, strict=True):
                    found = [each.logprob for each in step.values()]
                    np.testing.assert_allclose(found, its[[*step]], atol=tolerance)

    @functools.cached_property
    def vision(self):
        return EngineArgs(self.folder).create_model_config()._vision


CROPPING = {
    "pan_and_scan_min_crop_size": 16,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


def _kind(name):
    return next(kind for kind in _CLASSES if name.startswith(kind))


def _unified(inputs):
    """Joins each 3 by 3 patches into one, as Gemma 4 12B's processor does with torchvision."""
    import torch

    pixels, places = torch.zeros(len(inputs["pixel_values"]), 70, 6, 6, 3), []
    for n, patches in enumerate(inputs["pixel_values"]):
        real = [(x, y) for x, y in inputs["image_position_ids"][n].tolist() if x >= 0]
        cells = sorted({(y // 3, x // 3) for x, y in real})
        for (x, y), patch in zip(real, patches, strict=False):
            cell, top, left = cells.index((y // 3, x // 3)), y % 3 * 2, x % 3 * 2
            pixels[n, cell, top : top + 2, left : left + 2] = patch.reshape(2, 2, 3)
        places.append([(x, y) for y, x in cells] + [(-1, -1)] * (70 - len(cells)))
    return {"pixel_values": pixels.flatten(2), "image_position_ids": torch.tensor(places)}


def scoring(count=4, **options):
    """Greedy params with logprobs, that never write the picture token."""
    usual = {"temperature": 0, "logprobs": 8, "logit_bias": {IMAGE: -100}}
    return SamplingParams(max_tokens=count, **usual | options)
