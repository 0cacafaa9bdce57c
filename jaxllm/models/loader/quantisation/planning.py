"""Gives each matrix of an empty model the format that the configuration or a setting asks for."""

import re
from collections.abc import Callable, Mapping

from jaxllm.models.base import Model
from jaxllm.models.formats import Dense, Int8, Joined
from jaxllm.models.layers.common import Linear, Matrix, modules
from jaxllm.models.layers.experts import ExpertMatrix
from jaxllm.models.loader.quantisation.base import Method, Scheme
from jaxllm.models.loader.quantisation.bitsandbytes import NF4
from pallas_kernels.quantised import Code

# The values of `quantization` that round an unquantised checkpoint. int8 has a format of its own.
ON_LOADING: Mapping[str, Scheme | None] = {
    "int8": None,
    "int4": Scheme(Code.UINT4, 64, scale_dtype="bfloat16"),
    "fp8": Scheme(Code.E4M3),
    "bitsandbytes": NF4,
}
# These gates are tiny, and an error in one affects a whole head or expert.
_GATES = re.compile(r"\.(in_proj_(a|b|ba)|shared_expert_gate)$")


def plan_formats(model: Model, method: Method | None, quantization: str | None) -> None:
    """Sets the formats that the configuration or the setting asks for. It reads no weights."""
    if method:
        _set_by_module(model, method.expects)
    elif quantization == "int8":
        model.quantise()
    elif quantization:
        scheme = ON_LOADING[quantization]
        _set_by_module(model, lambda module: None if _GATES.search(module) else scheme)
    int8_tables = method.has_int8_tables if method else quantization in ("int4", "fp8")
    for table in model.vocab_tables() if int8_tables else ():
        table.set_format(Int8(table.format.dtype))
    if model.lm_head and not int8_tables and method and (scheme := method.expects("lm_head")):
        inputs = model.lm_head.weight.get_value().shape[1]
        model.lm_head.set_format(scheme.format(model.lm_head.format.dtype, inputs))


def _set_by_module(model: Model, scheme_of: Callable[[str], Scheme | None]) -> None:
    """Sets the formats of the layers' linear modules and experts."""
    for index, layer in enumerate(model.layers):
        prefix = model.layer_prefix.format(index)
        for matrix in modules(layer, Matrix):
            (height, inputs), dtype = matrix.weight.get_value().shape, matrix.format.dtype
            parts = [(prefix + name.removesuffix(".weight"), n) for name, n in matrix.weight.parts]
            if isinstance(matrix, ExpertMatrix):
                # The first expert speaks for all. A tool may have taken it out of their stack.
                first = parts[0][0]
                apart = re.sub(r"experts\.(gate|down)\w+$", r"experts.0.\1_proj", first)
                schemes = [(scheme_of(first) or scheme_of(apart), height)]
            elif isinstance(matrix, Linear) and matrix.is_quantisable:
                schemes = [(scheme_of(module), rows) for module, rows in parts]
            else:
                continue
            runs = [(s.format(dtype, inputs) if s else Dense(dtype), rows) for s, rows in schemes]
            matrix.set_format(Joined.of(runs, [format for format, _ in runs]))
