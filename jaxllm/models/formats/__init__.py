"""Weight formats, each of which stores a matrix on a device."""

from jaxllm.models.formats.base import PackedWeight, Weight, WeightFormat, is_packed
from jaxllm.models.formats.dense import Dense
from jaxllm.models.formats.int8 import Int8
from jaxllm.models.formats.joined import Joined
from jaxllm.models.formats.quantised import Quantised

__all__ = [
    "Dense",
    "Int8",
    "Joined",
    "PackedWeight",
    "Quantised",
    "Weight",
    "WeightFormat",
    "is_packed",
]
