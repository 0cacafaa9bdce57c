"""Maps a checkpoint's architecture to the model family that serves it."""

import difflib
import heapq
import re
from collections.abc import Mapping
from typing import Any

from jaxllm.errors import invalid, unsupported
from jaxllm.models.base import Model
from jaxllm.models.bert import Bert
from jaxllm.models.deepseek import DeepseekV2, DeepseekV3, Glm4MoeLite
from jaxllm.models.distilbert import DistilBert
from jaxllm.models.electra import Electra
from jaxllm.models.gemma import Gemma2, Gemma3
from jaxllm.models.gemma4 import Gemma4, Gemma4Unified
from jaxllm.models.glm4_moe import Glm4Moe
from jaxllm.models.gpt2 import GPT2
from jaxllm.models.gpt_neox import GPTNeoX
from jaxllm.models.gpt_oss import GptOss
from jaxllm.models.granite import Granite, GraniteMoe
from jaxllm.models.granite_hybrid import GraniteMoeHybrid
from jaxllm.models.llama import Llama
from jaxllm.models.mistral import Ministral3, Mistral
from jaxllm.models.mixtral import Mixtral
from jaxllm.models.modernbert import ModernBert
from jaxllm.models.mpnet import MPNet
from jaxllm.models.multimodal import WRAPPERS
from jaxllm.models.nemotron_h import NemotronH
from jaxllm.models.olmo import Olmo2, Olmo3
from jaxllm.models.olmoe import Olmoe
from jaxllm.models.opt import OPT
from jaxllm.models.phi3 import Phi3
from jaxllm.models.qwen import Qwen2, Qwen3, Qwen3Moe
from jaxllm.models.qwen3_5 import Qwen3_5, Qwen3_5Moe, Qwen3Next
from jaxllm.models.roberta import Roberta, XLMRoberta
from jaxllm.models.smollm3 import SmolLM3

__all__ = ["ModelRegistry"]

_FAMILIES: dict[str, type[Model]] = {
    "LlamaForCausalLM": Llama,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "Qwen3NextForCausalLM": Qwen3Next,
    "Qwen3_5ForCausalLM": Qwen3_5,
    "Qwen3_5MoeForCausalLM": Qwen3_5Moe,
    "MistralForCausalLM": Mistral,
    "MixtralForCausalLM": Mixtral,
    "Ministral3ForCausalLM": Ministral3,
    "Gemma2ForCausalLM": Gemma2,
    "Gemma3ForCausalLM": Gemma3,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4UnifiedForCausalLM": Gemma4Unified,
    "GptOssForCausalLM": GptOss,
    "Phi3ForCausalLM": Phi3,
    "Olmo2ForCausalLM": Olmo2,
    "Olmo3ForCausalLM": Olmo3,
    "OlmoeForCausalLM": Olmoe,
    "Glm4MoeForCausalLM": Glm4Moe,
    "SmolLM3ForCausalLM": SmolLM3,
    "GraniteForCausalLM": Granite,
    "GraniteMoeForCausalLM": GraniteMoe,
    "DeepseekV2ForCausalLM": DeepseekV2,
    "DeepseekV3ForCausalLM": DeepseekV3,
    "Glm4MoeLiteForCausalLM": Glm4MoeLite,
    "GraniteMoeHybridForCausalLM": GraniteMoeHybrid,
    "NemotronHForCausalLM": NemotronH,
    "GPT2LMHeadModel": GPT2,
    "GPTNeoXForCausalLM": GPTNeoX,
    "OPTForCausalLM": OPT,
    "BertModel": Bert,
    "RobertaModel": Roberta,
    "XLMRobertaModel": XLMRoberta,
    "MPNetModel": MPNet,
    "DistilBertModel": DistilBert,
    "ElectraModel": Electra,
    "ModernBertModel": ModernBert,
}
_BUILT_IN = frozenset(_FAMILIES.values())
# An architecture is its family's name, then one of these, which names the head.
_SUFFIX = re.compile(
    r"(?:Text)?(ForCausalLM|LMHeadModel|Model|ForMaskedLM|For(?:Sequence|Token)Classification"
    r"|ForPreTraining|ForNextSentencePrediction)$"
)


class ModelRegistry:
    """Registers model families. `docs/models.md` shows how to write one."""

    @staticmethod
    def register_model(model_arch: str, model_cls: type[Model]) -> None:
        """Serves checkpoints whose `architectures` hold `model_arch`, in engines built later."""
        if not isinstance(model_arch, str):
            raise invalid("model_arch", model_arch, "be a name from config.json's architectures")
        if not (isinstance(model_cls, type) and issubclass(model_cls, Model)):
            raise invalid("model_cls", model_cls, "be a subclass of jaxllm.models.base.Model")
        for name in ("model_type", "base_prefix", "layer_prefix"):
            if not hasattr(model_cls, name):
                raise invalid("model_cls", model_cls, f"set {name}")
        _FAMILIES[model_arch] = model_cls

    @staticmethod
    def get_supported_archs() -> list[str]:
        return [*_FAMILIES, *WRAPPERS]


def keeps_token_order(model: Model) -> bool:
    """Returns `Model.keeps_token_order`, which a subclass of a built-in family does not inherit."""
    return model.keeps_token_order or is_built_in(model)


def is_built_in(model: Model) -> bool:
    return type(model) in _BUILT_IN


def is_registered(config: Mapping[str, Any]) -> bool:
    """Returns whether a family serves one of config.json's architectures under that very name."""
    return any(str(name) in _FAMILIES for name in config.get("architectures") or ())


def family_for(config: Mapping[str, Any]) -> tuple[type[Model], str]:
    """Returns the family for the contents of config.json, and the suffix that names the head.

    Without `architectures`, `model_type` decides.
    """
    by_name = {_SUFFIX.sub("", name).lower(): family for name, family in _FAMILIES.items()}
    names = config.get("architectures")
    for name in map(str, names or ()):
        suffix = _SUFFIX.search(name)
        if family := _FAMILIES.get(name) or (
            suffix and by_name.get(name[: suffix.start()].lower())
        ):
            return family, suffix[1] if suffix else ""
    for family in _FAMILIES.values():
        if not names and family.model_type == config.get("model_type"):
            return family, ""
    field = "architectures" if names else "model_type"
    nearest = _nearest(str(names[0] if names else config.get("model_type")))
    way_out = (
        f"The nearest supported ones are {', '.join(nearest)}. docs/models.md lists them all, and "
        'its "Adding a family" shows how to register another.'
    )
    raise unsupported(field, config.get(field), way_out)


def _nearest(name: str) -> list[str]:
    """Returns the three supported architectures whose families are named most like this one's."""

    def family(architecture: str) -> str:
        return _SUFFIX.sub("", architecture).removesuffix("ForConditionalGeneration").lower()

    def likeness(other: str) -> tuple[float, ...]:
        pairs = (family(name), family(other)), (name, other)
        return tuple(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return heapq.nlargest(3, ModelRegistry.get_supported_archs(), key=likeness)


def architecture_of(model: Model, names: list[str] | None) -> str:
    """Returns the architecture to write to config.json, given the heads that the model now has.

    `names` holds the architectures that the model was built for.
    """
    name = names[0] if names else next(n for n, its in _FAMILIES.items() if its is type(model))
    if model.generates:
        return name
    if not model.classifier:
        return _SUFFIX.sub("", name) + "Model"
    unit = "Token" if model.classifier.per_token else "Sequence"
    return f"{_SUFFIX.sub('', name)}For{unit}Classification"
