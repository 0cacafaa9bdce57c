"""Lists the kernels that a device may run: attention, sampling, products and recurrence."""

import functools
import importlib
import math

from jaxllm.models.formats import Quantised
from jaxllm.runner.devices.hardware import Hardware
from jaxllm.runner.memory import MemoryFootprint, ModelShapes
from jaxllm.sampling.sampler import Cutoff
from pallas_kernels.attention import AttentionSpec, PagedAttention
from pallas_kernels.attention.mma import MmaAttention
from pallas_kernels.attention.native import NativeAttention
from pallas_kernels.attention.ordered import xla_attention
from pallas_kernels.common import Target
from pallas_kernels.cutoff.mosaic import MosaicCutoff
from pallas_kernels.delta_net import DeltaNet
from pallas_kernels.delta_net.mosaic import MosaicDeltaNet
from pallas_kernels.delta_net.tiled import TiledDeltaNet
from pallas_kernels.delta_net.xla import XlaDeltaNet
from pallas_kernels.experts.mma import GroupedMatmul, takes_groups
from pallas_kernels.lora import GroupedProduct
from pallas_kernels.lora.mosaic import MosaicProduct
from pallas_kernels.lora.native import NativeProduct
from pallas_kernels.lora.xla import XlaProduct
from pallas_kernels.quantised.reference import Layout


@functools.cache
def has_triton() -> bool:
    """Returns whether Pallas has its Triton backend, which JAX 0.12.2 removed."""
    try:
        importlib.import_module("jax.experimental.pallas.triton")
    except ImportError:
        return False
    return True


def _triton_serves(spec: AttentionSpec) -> bool:
    # Pallas is slow to import, so that check comes last.
    return not (spec.latent_dim or spec.bias_reach) and has_triton()


def _mosaic_target(name: str, hardware: Hardware) -> Target | None:
    """Returns what Mosaic kernels are built for with this `attention_backend`, if any may run."""
    target = Target(interpret=True) if name == "interpret" else Target(hardware.capability or 0)
    return None if name == "xla" or target.why_no_kernels() else target


def candidates(spec: AttentionSpec, hardware: Hardware) -> dict[str, PagedAttention]:
    """Lists the backends that can serve `spec` here, by name. The first wins a tie."""
    found: dict[str, PagedAttention] = {"native": NativeAttention(spec)} if hardware.native else {}
    capability = hardware.capability or 0
    if not MmaAttention.why_unsupported(spec, capability):
        found["mosaic"] = MmaAttention(spec, capability, hardware.cores)
    if capability == 90:
        from pallas_kernels.attention.wgmma import WgmmaAttention

        if not WgmmaAttention.why_unsupported(spec):
            found["wgmma"] = WgmmaAttention(spec, hardware.cores)
    # For a B200, Triton emits instructions that no test here can run, so it is only a last resort.
    is_spared = 100 <= capability < 120 and "mosaic" in found
    if capability >= 80 and not is_spared and _triton_serves(spec):
        from pallas_kernels.attention.triton import TritonAttention

        found["triton"] = TritonAttention(spec, hardware.cores)
    return found | {"xla": xla_attention(spec, hardware.is_gpu)}


def interpreted(spec: AttentionSpec) -> PagedAttention | None:
    """Returns a card's kernel under Pallas's interpreter: Mosaic's if it serves, else Triton's."""
    if not MmaAttention.why_unsupported(spec):
        return MmaAttention(spec, cores=1, interpret=True)
    if not _triton_serves(spec):
        return None
    from pallas_kernels.attention.triton import TritonAttention

    return TritonAttention(spec, cores=1, interpret=True)


def cutoff_for(name: str, hardware: Hardware) -> Cutoff:
    """Returns the top-k and top-p kernel for this `attention_backend`, or None for plain XLA."""
    target = _mosaic_target(name, hardware)
    return MosaicCutoff(**vars(target)) if target else None


def lora_product_for(
    name: str, slots: int, hardware: Hardware, dtype: str | None = None
) -> GroupedProduct:
    """Returns the adapters' kernel for this `attention_backend`. The usual dtype is the default."""
    if hardware.native:
        return NativeProduct(slots)
    if card := _grouped_matmul(name, dtype or hardware.fast_dtype(None), hardware):
        return MosaicProduct(slots, card=card)
    return XlaProduct(slots, on_gpu=hardware.is_gpu)


def grouped_matmul_for(name: str, model: ModelShapes, hardware: Hardware) -> GroupedMatmul | None:
    """Returns the Mosaic kernels for gated products, experts and quantised matrices, if any run."""
    return _grouped_matmul(name, model.head.format.dtype.name, hardware)


def _grouped_matmul(name: str, dtype: str, hardware: Hardware) -> GroupedMatmul | None:
    target = _mosaic_target(name, hardware)
    if not target or target.why_no_products(dtype):
        return None
    return GroupedMatmul(**vars(target), cores=1 if target.interpret else hardware.cores)


def quantised_layouts(model: ModelShapes) -> list[Layout]:
    """Lists the forms that the kernel for quantised matrices takes in this model."""
    quantised = (format for format in model.formats if isinstance(format, Quantised))
    formats = (format for format in quantised if takes_groups(format.group, format.scale_dtype))
    # Long groups differ for the kernel only in how many of a block's inputs share a scale.
    sizes = ((f, f.group if f.group <= 256 else 3 * math.gcd(f.group, 256)) for f in formats)
    return sorted({Layout(f.code, size, f.scale_dtype, f.float8_inputs) for f, size in sizes})


def delta_net_for(name: str, footprint: MemoryFootprint) -> DeltaNet | None:
    """Returns the recurrent layers' backend for this `attention_backend`, if there are any."""
    net, target = footprint.plain_delta_net, _mosaic_target(name, footprint.hardware)
    # In a fixed order, every token goes through XLA's loop.
    if (
        target
        and isinstance(net, XlaDeltaNet)
        and not net.fixed_order
        and MosaicDeltaNet.supports(net.spec)
    ):
        if target.why_no_products(footprint.spec.dtype):  # Only the kernels for prompts need them.
            return MosaicDeltaNet(**vars(net), **vars(target))
        return TiledDeltaNet(**vars(net), **vars(target))
    return net
