"""Chooses the attention backend."""

from jaxllm.errors import invalid
from jaxllm.runner.hardware import Hardware
from pallas_kernels.attention import AttentionSpec, PagedAttention
from pallas_kernels.attention.xla import XlaAttention


def attention_backend(name: str, spec: AttentionSpec, hardware: Hardware) -> PagedAttention:
    """`name` is one of `arg_utils.ATTENTION_BACKENDS`."""
    has_triton = (hardware.capability or 0) >= 80
    if name == "xla" or (name == "auto" and not has_triton):
        return XlaAttention(spec, on_gpu=hardware.is_gpu)
    if name == "triton" and not has_triton:
        raise invalid("attention_backend", name, "be 'auto' or 'xla' without an sm_80 or newer card")
    from pallas_kernels.attention.triton import TritonAttention  # Pallas is slow to import.

    return TritonAttention(spec, cores=hardware.cores, interpret=name == "interpret")
