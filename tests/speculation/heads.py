"""Writes EAGLE-3 and DFlash heads with random weights, and computes their logits in plain NumPy.

These references agree with the code of the heads' authors and with that of `speculators`, as
docs/speculation.md describes. They keep no cache: each call starts from the tokens.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from scipy.special import expit, softmax

_THETA, _EPS = 700.0, 1e-5


class Head:
    """A head for one of transformers' models. `fields` join or replace those of config.json."""

    def __init__(self, target, folder, *, speculators=None, layers=None, **fields):
        """`speculators` names the target, and chooses that layout. `layers` changes their sizes."""
        self.target, self.folder, self.fields = target, str(folder), fields
        self._rng, self.tensors = np.random.default_rng(1), {}
        self.speculators, config = speculators, target.config
        self.layers = {
            "model_type": "llama", "vocab_size": config.vocab_size, "num_hidden_layers": 1,
            "hidden_size": config.hidden_size, "intermediate_size": 64, "num_attention_heads": 4,
            "num_key_value_heads": 2, "rms_norm_eps": _EPS, "rope_theta": _THETA,
            "max_position_embeddings": 256, "hidden_act": "silu",
            **self.usual_layers, **(layers or {}),
        }  # fmt: skip
        self.width = self.layers["hidden_size"]
        self.head_dim = self.layers.get("head_dim", self.width // 4)
        self.add_tensors()
        self._add("fc.weight", self.width, len(self.reads) * config.hidden_size)
        self._add("norm.weight", self.width)
        if (kept := fields.get("draft_vocab_size", config.vocab_size)) < config.vocab_size:
            ids = np.sort(self._rng.choice(config.vocab_size, kept, replace=False))
            self.tensors["d2t"] = ids - np.arange(kept)
            self.tensors["t2d"] = np.isin(np.arange(config.vocab_size), ids)
            self._add("lm_head.weight", kept, self.width)
        self.save()

    def save(self):
        config = {**self.layers, **self.authors_fields(), **self.fields}
        tensors = {self.authors_name(name): each for name, each in self.tensors.items()}
        if self.speculators:
            about = {
                "algorithm": self.method,
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 5}],
                "verifier": {"name_or_path": self.speculators, "architectures": []},
            }
            config = {"speculators_model_type": self.method, "speculators_config": about}
            config |= {"transformer_layer_config": self.layers, **self.speculators_fields()}
            config |= {"draft_vocab_size": self.layers["vocab_size"], **self.fields}
            tensors = self.tensors
        Path(self.folder).mkdir(exist_ok=True)
        Path(self.folder, "config.json").write_text(json.dumps(config))
        save_file(tensors, Path(self.folder, "model.safetensors"), {"format": "pt"})

    def authors_name(self, name):
        return name

    def _add(self, name, *shape):
        mean, spread = (0, 1.5 * shape[1] ** -0.5) if shape[1:] else (1, 0.3)
        self.tensors[name] = self._rng.normal(mean, spread, shape).astype(np.float32)

    def _add_layer(self, n, inputs):
        width, inner, dim = self.width, self.layers["intermediate_size"], self.head_dim
        shapes = {
            "self_attn.q_proj": (4 * dim, inputs), "self_attn.k_proj": (2 * dim, inputs),
            "self_attn.v_proj": (2 * dim, inputs), "self_attn.o_proj": (width, 4 * dim),
            "mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner), "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
        }  # fmt: skip
        if self.layers["model_type"] == "qwen3":
            shapes |= {"self_attn.q_norm": (dim,), "self_attn.k_norm": (dim,)}
        for name, shape in shapes.items():
            self._add(f"layers.{n}.{name}.weight", *shape)

    def target_states(self, tokens):
        """Returns the target's residuals [tokens, hidden] after each of `reads` layers."""
        import torch

        with torch.no_grad():
            found = self.target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return [found[n][0].double().numpy() for n in self.reads]

    def _table(self, name, module):
        own = self.tensors.get(f"{name}.weight")
        return module.weight.detach().numpy() if own is None else own

    def _embed(self, tokens):
        return self._table("embed_tokens", self.target.get_input_embeddings())[tokens]

    def _logits(self, x):
        """Maps residuals to logits over the target's vocabulary."""
        scores = self._norm("norm", x) @ self._table("lm_head", self.target.lm_head).T
        logits = np.full((len(x), self.target.config.vocab_size), -np.inf)
        logits[:, np.arange(scores.shape[1]) + self.tensors.get("d2t", 0)] = scores
        return logits

    def _norm(self, name, x):
        scale = np.sqrt((x * x).mean(axis=-1, keepdims=True) + _EPS)
        return x / scale * self.tensors[f"{name}.weight"]

    def _linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T

    def _heads(self, n, part, x):
        """Projects the tokens at positions 0, 1 and on, and rotates queries and keys."""
        x = self._linear(f"layers.{n}.self_attn.{part}_proj", x).reshape(len(x), -1, self.head_dim)
        if part != "v":
            if self.layers["model_type"] == "qwen3":
                x = self._norm(f"layers.{n}.self_attn.{part}_norm", x)
            half = self.head_dim // 2
            angles = np.arange(len(x))[:, None, None] * _THETA ** (-np.arange(half) / half)
            turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)
            x = np.concatenate([turned.real, turned.imag], axis=-1)
        return np.repeat(x, 4 // x.shape[1], axis=1)

    def _window(self, n):
        slides = self.layers.get("layer_types", [""] * (n + 1))[n] == "sliding_attention"
        return self.layers["sliding_window"] if slides else None

    def _layer(self, n, residual, inputs, *, causal):
        """Runs a layer for the last of its attention's inputs, whose residual is given."""
        q, k, v = (self._heads(n, part, inputs) for part in "qkv")
        age = np.arange(len(q))[:, None] - np.arange(len(q))
        seen = ((age >= 0) | (not causal)) & (age < (self._window(n) or np.inf))
        scores = np.where(seen, np.einsum("qhd,khd->hqk", q, k) * self.head_dim**-0.5, -np.inf)
        mixed = np.einsum("hqk,khd->qhd", softmax(scores, axis=-1), v).reshape(len(q), -1)
        x = residual + self._linear(f"layers.{n}.self_attn.o_proj", mixed[-len(residual) :])
        normed = self._norm(f"layers.{n}.post_attention_layernorm", x)
        gate, up = (self._linear(f"layers.{n}.mlp.{part}_proj", normed) for part in ("gate", "up"))
        return x + self._linear(f"layers.{n}.mlp.down_proj", gate * expit(gate) * up)


class Eagle3(Head):
    method, usual_layers = "eagle3", {}

    @property
    def reads(self):
        depth, given = self.target.config.num_hidden_layers, self.fields
        ids = given.get("eagle_config", given).get("eagle_aux_hidden_state_layer_ids")
        return ids or [2, depth // 2, depth - 3]

    def add_tensors(self):
        config = self.target.config
        for n in range(self.layers["num_hidden_layers"]):
            self._add_layer(n, self.width if n else 2 * self.width)
        self._add("layers.0.hidden_norm.weight", self.width)
        self._add("lm_head.weight", config.vocab_size, self.width)
        if self.fields.get("embed_requires_grad") or self.width != config.hidden_size:
            self._add("embed_tokens.weight", config.vocab_size, self.width)
        if self.fields.get("norm_before_fc"):
            self._add("input_norm.weight", len(self.reads) * config.hidden_size)
        for n in range(len(self.reads) if self.fields.get("fc_norm") else 0):
            self._add(f"fc_norm.{n}.weight", config.hidden_size)

    def authors_fields(self):
        return {
            "architectures": ["LlamaForCausalLM"],
            "draft_vocab_size": self.layers["vocab_size"],
        }

    def authors_name(self, name):
        return name.replace("layers.0.", "midlayer.")

    def speculators_fields(self):
        return {}

    def logits(self, tokens, draft, replaced=None):
        """Returns the logits [draft, vocabulary] that each token of a draft is drawn from.

        `replaced` gives, by position, tokens that the head has read in place of the sequence's.
        """
        states = self.target_states(tokens[:-1])
        if self.fields.get("fc_norm"):
            states = [self._norm(f"fc_norm.{n}", each) for n, each in enumerate(states)]
        states = np.concatenate(states, axis=1)
        if self.fields.get("norm_before_fc"):
            states = self._norm("input_norm", states)
        states, found = self._linear("fc", states), []
        read = [(replaced or {}).get(n, token) for n, token in enumerate(tokens + draft)]
        for _ in draft:
            embeds = self._norm("layers.0.input_layernorm", self._embed(read[1 : len(states) + 1]))
            normed = self._norm("layers.0.hidden_norm", states)
            x = normed if self.fields.get("norm_before_residual") else states
            x = self._layer(0, x, np.concatenate([embeds, normed], axis=1), causal=True)
            for n in range(1, self.layers["num_hidden_layers"]):
                x = self._layer(n, x, self._norm(f"layers.{n}.input_layernorm", x), causal=True)
            found.append(x[-1])
            last = self._norm("norm", x[-1:]) if self.fields.get("norm_output") else x[-1:]
            states = np.concatenate([states, last])
        return self._logits(np.array(found))


class DFlash(Head):
    method, mask = "dflash", 299
    usual_layers = {"model_type": "qwen3", "num_hidden_layers": 2, "head_dim": 32}  # noqa: RUF012

    def __init__(self, *arguments, reads=(1, 3), **options):
        self.reads = reads
        super().__init__(*arguments, **options)

    def add_tensors(self):
        for n in range(self.layers["num_hidden_layers"]):
            self._add_layer(n, self.width)
        self._add("hidden_norm.weight", self.width)

    def authors_fields(self):
        own = {"mask_token_id": self.mask, "target_layer_ids": [n - 1 for n in self.reads]}
        return {
            "architectures": ["DFlashDraftModel"], "block_size": 6, "dflash_config": own,
            "num_target_layers": self.target.config.num_hidden_layers,
        }  # fmt: skip

    def _embed(self, tokens):
        """The authors' code calls the target's own module, which for Gemma also scales."""
        import torch

        if self.speculators:
            return super()._embed(tokens)
        return self.target.get_input_embeddings()(torch.tensor(tokens)).detach().numpy()

    def speculators_fields(self):
        return {
            "block_size": 6,
            "mask_token_id": self.mask,
            "aux_hidden_state_layer_ids": self.reads,
        }

    def logits(self, tokens, draft, replaced=None):
        """Returns the logits [draft, vocabulary] of a block that is just long enough for it."""
        states = np.concatenate(self.target_states(tokens[:-1]), axis=1)
        context = self._norm("hidden_norm", self._linear("fc", states))
        masks = len(draft) - self.fields.get("sample_from_anchor", False)
        x = self._embed([tokens[-1], *[self.mask] * masks])
        for n in range(self.layers["num_hidden_layers"]):
            inputs = np.concatenate([context, self._norm(f"layers.{n}.input_layernorm", x)])
            causal = self._window(n) and not self.fields.get("sliding_window_non_causal")
            x = self._layer(n, x, inputs, causal=bool(causal))
        return self._logits(x[-len(draft) :])
