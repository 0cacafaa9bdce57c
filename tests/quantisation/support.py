"""Writes quantised checkpoints of random codes, bit by bit from each format's description.

Each writer takes a tensor's name and shape, and returns the format's tensors and the values that
they stand for. tests/clients/quantisers.py checks the same layouts against their own libraries.
"""

import functools
import json
import re
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import greedy, random_prompts, reference_logprobs, run

NF4 = np.float32([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
])  # fmt: skip
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
LINEAR = r"layers\.\d+\..*(_proj\w*|\.w[123])(\.weight)?$"


def words(codes, bits, order=None):
    """Packs the last axis into int32, the first code in the lowest bits unless `order` differs."""
    count = 32 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    runs = codes.reshape(*codes.shape[:-1], -1, count).astype(np.uint32)
    places = enumerate(order or range(count))
    return sum(runs[..., column] << np.uint32(bits * n) for n, column in places).view(np.int32)


def _integers(rng, shape, bits, group, symmetric=False, scale_dtype=np.float16):
    rows, inputs = shape
    groups = -(-inputs // (group if group > 0 else inputs))
    codes, zeros = rng.integers(2**bits, size=shape), rng.integers(2**bits, size=(rows, groups))
    zeros = np.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    scales = (rng.uniform(0.2, 0.4, zeros.shape) / 2**bits).astype(scale_dtype)
    return codes, zeros, scales, np.arange(inputs) // (group if group > 0 else inputs)


def _values(codes, zeros, scales, groups):
    return (codes - zeros[:, groups]) * scales[:, groups].astype(np.float32)


def awq(rng, name, shape, group=32):
    codes, zeros, scales, groups = _integers(rng, shape, 4, group)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    tensors = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
    return _of_module(name, tensors | {"scales": scales.T}), _values(codes, zeros, scales, groups)


def gptq(rng, name, shape, bits=4, group=32, version=1, shuffled=None, borrows=False):
    """`shuffled` is a regex whose match seeds the order of the inputs."""
    codes, zeros, scales, groups = _integers(rng, shape, bits, group)
    if shuffled:
        seed = list(re.search(shuffled, name)[0].encode())
        groups = np.random.default_rng(seed).permutation(groups)
    stored = (zeros - (version == 1)) % 2**bits
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(stored.T, bits), "scales": scales.T}
    if borrows:
        tensors["qzeros"] = words(zeros.T, bits) - np.int32(0x11111111)
    tensors["g_idx"] = groups.astype(np.int32)
    return _of_module(name, tensors), _values(codes, zeros, scales, groups)


def _of_module(name, tensors):
    return {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}


def packed_integers(rng, name, shape, bits=4, group=32, symmetric=True):
    codes, zeros, scales, groups = _integers(rng, shape, bits, group, symmetric, jnp.bfloat16)
    tensors = {"_packed": words(codes, bits), "_scale": scales, "_shape": np.array(shape)}
    if not symmetric:
        tensors["_zero_point"] = words(zeros.T, bits).T
    return {name + key: its for key, its in tensors.items()}, _values(codes, zeros, scales, groups)


def int8(rng, name, shape):
    codes, zeros, scales, groups = _integers(rng, shape, 8, -1, scale_dtype=np.float32)
    tensors = {"": (codes - 128).astype(np.int8), "_zero_point": (zeros - 128).astype(np.int8)}
    tensors = {name + key: its for key, its in (tensors | {"_scale": scales}).items()}
    tensors |= _of_module(name, {"input_scale": np.float32([0.1])})
    return tensors, _values(codes, zeros, scales, groups)


def fp8(rng, name, shape, block=None, suffix="_scale", exponents=False):
    """Without a block, the tensor has one scale. Small values make sure of subnormal codes."""
    codes = (rng.normal(size=shape) * rng.choice([0.01, 1], shape)).astype(jnp.float8_e4m3fn)
    height, width = (side or whole for side, whole in zip(block or (0, 0), shape[-2:], strict=True))
    grid = *shape[:-2], -(-shape[-2] // height), -(-shape[-1] // width)
    stored = scales = rng.uniform(0.1, 0.3, grid).astype(np.float32)
    if exponents:
        stored = rng.integers(123, 126, grid, np.uint8)
        scales = 2.0 ** (stored - 127.0)
    spread = scales.repeat(height, -2).repeat(width, -1)[..., : shape[-2], : shape[-1]]
    tensors = {name: codes, name + suffix: stored if block else stored.reshape(())}
    return tensors, codes.astype(np.float32) * spread


def mxfp4(rng, name, shape):
    experts, inputs, outputs = shape
    codes = rng.integers(16, size=(experts, outputs, inputs // 32, 32), dtype=np.uint8)
    scales = rng.integers(121, 124, codes.shape[:-1], np.uint8)
    values = (E2M1[codes] * 2.0 ** (scales[..., None] - 127.0)).reshape(experts, outputs, inputs)
    blocks = codes[..., ::2] + 16 * codes[..., 1::2]
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values.swapaxes(1, 2)


def nvfp4(rng, name, shape, packed=False):
    """Writes as ModelOpt does, or with `packed` as compressed-tensors. Some scales are tiny."""
    codes = rng.integers(16, size=shape, dtype=np.uint8)
    grid = shape[0], -(-shape[1] // 16)
    scales = rng.uniform(0, 448, grid) * rng.choice([1e-5, 1, 1, 1], grid)
    scales, outer = scales.astype(jnp.float8_e4m3fn), np.float32(rng.uniform(1, 3) / 12000)
    pairs, inner = words(codes, 4).view(np.uint8)[:, : -(-shape[1] // 2)], scales.astype(np.float32)
    if packed:
        outer = np.float32([1 / outer])
        tensors = {"weight_packed": pairs, "weight_global_scale": outer}
        tensors["input_global_scale"], factors = np.float32([30]), inner / outer
    else:
        tensors = {"weight": pairs, "weight_scale_2": outer, "input_scale": np.float32(0.1)}
        factors = inner * outer
    values = E2M1[codes] * factors.repeat(16, axis=1)[:, : shape[1]]
    return _of_module(name, tensors | {"weight_scale": scales}), values


def nf4(rng, name, shape, nested=True):
    codes = rng.integers(16, size=np.prod(shape), dtype=np.uint8)
    blocks, state = -(-codes.size // 64), {"quant_type": "nf4", "blocksize": 64, "shape": shape}
    pairs = np.pad(codes, (0, codes.size % 2))
    tensors = {"": (16 * pairs[::2] + pairs[1::2])[:, None], ".quant_map": NF4}
    tensors[".absmax"] = absmax = rng.uniform(0.2, 0.4, blocks).astype(np.float32)
    if nested:
        state |= {"nested_blocksize": 16, "nested_offset": 0.3}
        table, outer = (rng.uniform(-0.3, 0.3, n).astype("f4") for n in (256, -(-blocks // 16)))
        inner = rng.integers(256, size=blocks, dtype=np.uint8)
        tensors |= {".absmax": inner, ".nested_absmax": outer, ".nested_quant_map": table}
        absmax = table[inner] * outer[np.arange(blocks) // 16] + 0.3
    text = json.dumps(state).encode()
    tensors[".quant_state.bitsandbytes__nf4"] = np.frombuffer(text, np.uint8)
    values = NF4[codes] * absmax[np.arange(codes.size) // 64]
    return {name + key: its for key, its in tensors.items()}, values.reshape(shape)


def compressed(format, inputs=None, **weights):
    groups = {"group_0": {"targets": ["Linear", "Embedding"], "weights": weights}}
    groups["group_0"]["input_activations"] = inputs
    fields = {"format": format, "config_groups": groups, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", **fields}


bound = functools.partial
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
_BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
_PACKED = bound(compressed, "pack-quantized", num_bits=4, strategy="group", group_size=32)
_FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
# Each has its writer, and its quantization_config.
FORMATS = {
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "gptq": (gptq, _GPTQ),
    "gptqmodel": (bound(gptq, borrows=True), _GPTQ | {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}),
    "gptq-v2-8-bits": (
        bound(gptq, bits=8, group=-1, version=2),
        _GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
    ),
    # Matrices that share their inputs share their order, as a calibration gives them.
    "gptq-desc-act": (
        bound(gptq, shuffled=r".*\d\.(self_attn|mlp)?|lm_head"),
        _GPTQ | {"desc_act": True},
    ),
    "gptq-own-orders": (bound(gptq, shuffled=".*"), _GPTQ | {"desc_act": True}),
    "packed": (packed_integers, _PACKED(symmetric=True)),
    "packed-asymmetric": (bound(packed_integers, symmetric=False), _PACKED(symmetric=False)),
    "packed-8-bits": (bound(packed_integers, bits=8, symmetric=False), _PACKED(num_bits=8)),
    "int8": (int8, compressed("int-quantized", strategy="channel", symmetric=False)),
    "fp8-channel": (
        bound(fp8, block=(1, 0)),
        compressed("float-quantized", type="float", strategy="channel"),
    ),
    "fp8-tensor": (fp8, _FP8),
    "fp8-block": (
        bound(fp8, block=(24, 32), suffix="_scale_inv"),
        _FP8 | {"weight_block_size": [24, 32]},
    ),
    "fp8-dynamic": (
        bound(fp8, block=(1, 0)),
        compressed("float-quantized", {"type": "float"}, type="float", strategy="channel"),
    ),
    "fp8-block-128": (
        bound(fp8, block=(128, 128), suffix="_scale_inv"),
        _FP8 | {"weight_block_size": [128, 128]},
    ),
    "fp8-exponents": (
        bound(fp8, block=(16, 16), suffix="_scale_inv", exponents=True),
        _FP8 | {"weight_block_size": [16, 16], "scale_fmt": "ue8m0"},
    ),
    "mxfp4": (mxfp4, {"quant_method": "mxfp4"}),
    "nvfp4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}),
    "nvfp4-packed": (
        bound(nvfp4, packed=True),
        compressed("nvfp4-pack-quantized", _FP4 | {"dynamic": "local"}, **_FP4),
    ),
    "nf4": (nf4, _BNB),
    "nf4-single": (bound(nf4, nested=False), _BNB),
}


def read_tensors(folder):
    return {k: v for path in Path(folder).glob("*.safetensors") for k, v in load_file(path).items()}


def write_folder(source, target, tensors, **fields):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    arrays = {name: np.array(tensor, order="C") for name, tensor in tensors.items()}
    save_file(arrays, Path(target, "model.safetensors"), {"format": "pt"})
    config = Path(target, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return str(target)


def quantised_tensors(source, format, pattern=LINEAR):
    """Returns a checkpoint's tensors with those that match quantised, and the same unpacked."""
    plain, packed, rng = read_tensors(source), {}, np.random.default_rng(0)
    for name, tensor in sorted(plain.items()):
        own = {name: tensor}
        if tensor.ndim > 1 and "bias" not in name and re.search(pattern, name):
            own, values = FORMATS[format][0](rng, name, tensor.shape)
            plain[name] = values.astype(np.float32)
        packed |= own
    return packed, plain


def quantised_pair(source, folder, format, pattern=LINEAR):
    """Writes a quantised checkpoint. Returns its folder, and transformers' model of its values."""
    packed, plain = quantised_tensors(source, format, pattern)
    config = FORMATS[format][1]
    model = unpacked_model(write_folder(source, folder / "plain", plain))
    return write_folder(source, folder / "packed", packed, quantization_config=config), model


def rounded_to_float8(x, group):
    """Rounds x [..., in] as vLLM's dynamic FP8 does, with a scale for each group of a token."""
    groups = np.asarray(x, np.float32).reshape(-1, group)
    scales = np.maximum(abs(groups).max(axis=1, keepdims=True), 1e-30) / np.float32(448)
    return ((groups / scales).astype(jnp.float8_e4m3fn) * scales).reshape(x.shape)


def unpacked_model(folder):
    import transformers

    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **plain)


[PROMPT] = random_prompts([19])  # A full step of 16 tokens, and a step of a few.


def scores(llm, prompt=PROMPT, **options):
    params = greedy(1, prompt_logprobs=0, skip_reading_prefix_cache=True)
    [output] = run(llm, [prompt], params, **options)
    pairs = zip(output.prompt_logprobs[1:], prompt[1:], strict=True)
    return [logprobs[token].logprob for logprobs, token in pairs]


def assert_scores(llm, model, prompt=PROMPT, tolerance=3e-4, **options):
    expected = reference_logprobs(model, prompt)[np.arange(len(prompt) - 1), prompt[1:]]
    np.testing.assert_allclose(scores(llm, prompt, **options), expected, rtol=0, atol=tolerance)
