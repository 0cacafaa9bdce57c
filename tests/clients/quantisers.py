"""SmolLM2 quantised by each format's own library, against that library's decoding.

This guards against a reader and the tests' writer both misreading a layout in the same way.
`make test-clients` installs the libraries.
"""

import importlib
import importlib.util
import json
import sys
import types

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from jaxllm import LLM
from tests.quantisation.support import assert_scores, quantised_pair
from tests.support import SMOL, random_checkpoint, tiny_llm

_LAYERS = 3  # These are quantised, and the others stay as they are.
_TEXT = "The capital of France is Paris, and the capital of Italy is Rome. Both lie on a river."


def part_of(package, module):
    """Imports one module of a library whose own start needs an older transformers, or a card."""
    if package not in sys.modules:
        bare = types.ModuleType(package)
        bare.__path__ = importlib.util.find_spec(package).submodule_search_locations
        sys.modules[package] = bare
    for depth in range(1, module.count(".") + 1):
        name = ".".join([package, *module.split(".")[:depth]])
        inner = sys.modules.setdefault(name, types.ModuleType(name))
        inner.__path__ = [f"{sys.modules[package].__path__[0]}/{'/'.join(name.split('.')[1:])}"]
    return importlib.import_module(f"{package}.{module}")


def assert_read_alike(folder, config, quantise, precision=1e-6):
    """`quantise` maps a linear module to the library's tensors, and its decoding [out, in]."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    tensors = {k: v.bfloat16() for k, v in model.state_dict().items() if k != "lm_head.weight"}
    for name, module in model.model.layers[:_LAYERS].named_modules(prefix="model.layers"):
        if isinstance(module, torch.nn.Linear):
            with torch.no_grad():
                original = tensors.pop(f"{name}.weight").float()
                own, decoded = quantise(module)
            assert 0 < (decoded - original).norm() < 0.3 * original.norm()
            tensors |= {f"{name}.{key}": tensor.contiguous() for key, tensor in own.items()}
            module.weight.data = decoded.float()
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    fields = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(fields))
    with LLM(folder, tokenizer=SMOL, dtype="float32", max_model_len=64) as llm:
        store, expected = llm._core.model_runner.store, model.state_dict()
        assert len(store.quantised_formats()) == 7 * _LAYERS
        for name in store.quantised_formats():
            np.testing.assert_allclose(store.tensor(name), expected[name], rtol=precision)
        assert_scores(llm, model, llm.get_tokenizer().encode(_TEXT), 3e-4 + 20 * precision)


def ranges(weight, bits, groups):
    """Returns a scale and a zero [out, groups] that span each group's weights."""
    low, high = torch.stack([weight[:, groups == n] for n in groups.unique()], 1).aminmax(dim=2)
    scales = ((high - low) / (2**bits - 1)).half()
    return scales, (-low / scales).round().clamp(1, 2**bits - 1)


def onto_grid(module, bits, groups):
    """Rounds a module's weights as a calibration would leave them, and returns their ranges."""
    scales, zeros = ranges(module.weight, bits, groups)
    step, zero = scales[:, groups].float(), zeros[:, groups]
    module.weight.data = (
        ((module.weight / step).round() + zero).clamp(0, 2**bits - 1) - zero
    ) * step
    return scales, zeros


def test_autoawq(tmp_path):
    gemm = part_of("awq", "modules.linear.gemm")

    def quantise(module):
        scales, zeros = onto_grid(module, 4, torch.arange(module.in_features) // 64)
        packed = gemm.WQLinear_GEMM.from_linear(module, 4, 64, False, scales.T, zeros.T)
        decoded = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 64)
        return packed.state_dict(), decoded.T

    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}
    assert_read_alike(tmp_path, config | {"zero_point": True}, quantise)


@pytest.mark.parametrize(("bits", "group", "desc_act"), [(4, 64, True), (8, 32, False)])
def test_autogptq(bits, group, desc_act, tmp_path):
    library = part_of("auto_gptq", "nn_modules.qlinear.qlinear_cuda")

    def quantise(module):
        inputs = module.in_features
        groups = (torch.randperm(inputs) if desc_act else torch.arange(inputs)) // group
        scales, zeros = onto_grid(module, bits, groups)
        packed = library.QuantLinear(bits, group, inputs, module.out_features, False)
        packed.pack(module, scales, zeros, groups.int())
        tensors, packed.scales = dict(packed.state_dict()), packed.scales.float()
        return tensors, packed(torch.eye(inputs)).T

    torch.manual_seed(0)
    config = {"bits": bits, "group_size": group, "desc_act": desc_act, "sym": False}
    assert_read_alike(tmp_path, {"quant_method": "gptq", **config}, quantise)


@pytest.mark.parametrize(
    ("format", "weights"),
    [
        ("pack-quantized", {"num_bits": 4, "group_size": 64}),
        ("pack-quantized", {"num_bits": 4, "group_size": 32, "symmetric": False}),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"strategy": "channel"}),
        ("float-quantized", {"type": "float", "strategy": "tensor"}),
        ("float-quantized", {"type": "float", "strategy": "channel"}),
        ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [64, 64]}),
    ],
)
def test_compressed_tensors(format, weights, tmp_path, caplog):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    compressor, args = BaseCompressor.get_value_from_registry(format), scheme.weights

    def quantise(module):
        rows, inputs = module.weight.shape
        block = args.block_structure or (1, args.group_size or inputs)
        height, width = (rows, inputs) if args.strategy == "tensor" else block
        blocks = module.weight.reshape(rows // height, height, inputs // width, width)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        if args.strategy == "tensor":
            scale, zero = scale.reshape(1), zero.reshape(1)
        given = {"weight": module.weight.data, "weight_scale": scale, "weight_zero_point": zero}
        tensors = compressor.compress(given, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=format, ignore=["lm_head"]
    )
    assert_read_alike(tmp_path, config.model_dump(mode="json"), quantise)
    assert "does not know" not in caplog.text


def test_compressed_tensors_nvfp4(tmp_path, caplog):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    format, scheme = "nvfp4-pack-quantized", preset_name_to_scheme("NVFP4", ["Linear"])

    def quantise(module):
        weight, args = module.weight.data, scheme.weights
        outer = generate_gparam(*weight.aminmax())
        scale, _ = calculate_qparams(*weight.unflatten(1, (-1, 16)).aminmax(dim=2), args, outer)
        given = {"weight": weight, "weight_scale": scale, "weight_global_scale": outer}
        tensors = BaseCompressor.get_value_from_registry(format).compress(given, scheme)
        # The compressor's own decoding would round to bfloat16.
        codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
        decoded = dequantize(codes, tensors["weight_scale"].float(), args=args, global_scale=outer)
        return tensors | {"input_global_scale": torch.ones(1)}, decoded

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=format, ignore=["lm_head"]
    )
    assert_read_alike(tmp_path, config.model_dump(mode="json"), quantise)
    assert "no use for" not in caplog.text


@pytest.mark.parametrize(("nested", "storage"), [(True, "uint8"), (False, "bfloat16")])
def test_bitsandbytes(nested, storage, tmp_path, caplog):
    from bitsandbytes import functional

    def quantise(module):
        options = {"compress_statistics": nested, "quant_storage": getattr(torch, storage)}
        packed, state = functional.quantize_4bit(module.weight.data, quant_type="nf4", **options)
        tensors = {f"weight.{key}": its.clone() for key, its in state.as_dict(packed=True).items()}
        return tensors | {"weight": packed}, functional.dequantize_4bit(packed, state)

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_quant_storage=storage,
    )
    assert_read_alike(tmp_path, json.loads(config.to_json_string(use_diff=False)), quantise)
    assert "does not know" not in caplog.text


@pytest.mark.parametrize(
    ("family", "format", "pattern"),
    [("gpt_oss", "mxfp4", r"experts\.\w+_proj$"), ("qwen3", "fp8-exponents", r"_proj\.weight")],
)
def test_transformers_decodes_the_tests_own_files_alike(family, format, pattern, tmp_path):
    """It has no packer that runs on a CPU for these two, but it does unpack them there."""
    random_checkpoint(family, tmp_path / "source", intermediate_size=64)
    folder, _ = quantised_pair(tmp_path / "source", tmp_path, format, pattern)
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **plain)
    assert_scores(tiny_llm(folder), model.float())
