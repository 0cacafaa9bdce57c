"""Reads checkpoints that have another method's tensors, under a configuration of their own."""

import re
from typing import Any

from jaxllm.models.loader.quantisation.awq import Awq
from jaxllm.models.loader.quantisation.base import Fields, Method
from jaxllm.models.loader.quantisation.gptq import HARMLESS, Gptq

_PACKINGS = {"auto_round:auto_gptq": Gptq, "auto_round:auto_awq": Awq}


def auto_round(fields: Fields) -> Method:
    """Returns the reader for AutoRound's integers, which it packs as GPTQ or AWQ does."""
    fields.choice("data_type", "int")
    fields.choice("act_bits", 16)
    reader = _packing(fields)
    layout: dict[str, Any] = {name: fields.get(name) for name in ("bits", "group_size")}
    layout["dynamic"], modules = {}, fields.within("extra_config")
    for module in modules.names():
        own = modules.within(module)
        pattern = f"(?:{module})$" if re.search(r"[*\\\[]", module) else f"{re.escape(module)}$"
        if own.get("bits", 0) >= 16:
            layout["dynamic"][f"-:{pattern}"] = {}
        else:
            own.choice("data_type", "int")
            layout["dynamic"][pattern] = {name: own.get(name) for name in ("bits", "group_size")}
            layout["lm_head"] = layout.get("lm_head") or module == "lm_head"
    fields.finish(HARMLESS)
    method = reader(Fields(layout))
    method.names = "auto-round", "inc"
    return method


def _packing(fields: Fields) -> type[Gptq]:
    """Returns the reader that `packing_format` names, or else `backend`, its earlier name."""
    backend = str(fields.get("backend", "auto"))
    if fields.get("packing_format") or backend == "auto":
        return _PACKINGS[fields.choice("packing_format", *_PACKINGS)]
    if not re.search("gptq|awq", backend):  # AutoRound's own packing stores other zeros.
        raise fields.refusal("backend", "one that packs as GPTQ or AWQ does")
    return Awq if "awq" in backend else Gptq
