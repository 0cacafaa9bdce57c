"""DistilBERT: BERT without token types, under other names."""

from typing import Any

from jax.typing import DTypeLike

from jaxllm.models.bert import Bert, BertNames, with_fields


class DistilBert(Bert):
    """The DistilBERT family. Sinusoidal positions are stored as a table, like learnt ones."""

    model_type = "distilbert"
    base_prefix = "distilbert."
    layer_prefix = "distilbert.transformer.layer.{}."
    names = BertNames(
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    )
    pretraining_heads = r"vocab_(transform|layer_norm|projector)\."
    sequence_classifier = "pre_classifier", "classifier"
    classifier_activation = "relu"

    def __init__(self, config: Any, dtype: DTypeLike) -> None:
        mlp = {"intermediate_size": config.hidden_dim, "hidden_act": config.activation}
        super().__init__(with_fields(config, **mlp, layer_norm_eps=1e-12, type_vocab_size=0), dtype)
