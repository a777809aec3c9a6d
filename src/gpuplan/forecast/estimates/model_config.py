"""A model's shape, from the `config.json` that Hugging Face keeps beside its weights.

The file gives the parameters, the active ones, the depth, width and vocabulary, and what a token leaves in
the cache. Nothing is downloaded. Without the file, these are guessed from the model's size.

It may use Llama's or GPT-2's names, with multi-head, grouped-query, multi-query or latent attention, a
sliding window, and a mixture of experts. Of a model with a `text_config`, only the language model is counted.
A `quantization_config` gives the bits for batch inference, and for the base weights under an adapter. A
separate `hf_quant_config.json` is not read, so give `bits` yourself.

An encoder-decoder, an adapter, and a model with state-space, linear or compressed attention layers are
refused. Give their size instead. A size or a detail that you give always goes before the file's.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gpuplan.config.documents import validate
from gpuplan.config.parsing import read_document
from gpuplan.forecast.priors.shape import Shape
from gpuplan.model.errors import InputError

_INSTEAD = "Give the parameter count in place of this file."
_LARGEST = 10**7

# The names that model families give to each dimension.
_WIDTH = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "multi_query_group_num")
_INNER = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim")
_VOCABULARY = ("vocab_size", "padded_vocab_size")
_EXPERTS = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
_CHOSEN = ("num_experts_per_tok", "experts_per_token", "num_experts_per_token", "moe_k", "moe_topk")
_EXPERT_STEP = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq")

_NESTED = ("text_config", "llm_config", "language_config")
# Each tells of layers that are not a plain transformer's.
_OTHER_LAYERS = (
    "mamba",
    "ssm_",
    "state_size",
    "hybrid_",
    "linear_attn",
    "linear_key",
    "block_configs",
    "compress_ratios",
    "ffn_config",
)
_WINDOWED = ("sliding_attention", "chunked_attention")
# What these families' files leave unsaid.
_IMPLIED: dict[str, dict[str, int]] = {
    "gemma2": {"sliding_window_pattern": 2},
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262_208,
        "sliding_window_pattern": 6,
    },
    "llama4_text": {"n_shared_experts": 1, "sliding_window_pattern": 4},
}
# The bits of each quantization method that does not state them, and those that compute at 16 bits.
_METHOD_BITS = {"fp8": 8, "fbgemm_fp8": 8, "eetq": 8, "mxfp4": 4, "nvfp4": 4}
_WEIGHTS_ONLY = ("awq", "gptq", "bitsandbytes", "eetq", "hqq", "auto-round")


def read_shape(path: Path) -> Shape:
    """Read a shape from a `config.json`, or from the folder that holds one."""
    file = path / "config.json" if os.path.isdir(path) else path  # noqa: PTH112 (Path's may raise.)
    if not os.path.exists(file):  # noqa: PTH110
        raise InputError(
            f"{file}: no such file. Give a model's config.json or its folder; gpuplan downloads nothing."
        )
    return shape_from(read_document(file, float, example_key=_WIDTH[0]), str(file))


def shape_from(document: Mapping[str, Any], source: str) -> Shape:
    """The shape of the language model alone, without an encoder of images or sound, norms or biases."""
    config = _language_model(document, source)
    width, layers, vocabulary = config.count(*_WIDTH), config.count(*_LAYERS), config.count(*_VOCABULARY)
    attention, (held, idle) = _attention(config, width), _feed_forward(config, width, layers)
    # Unless they say so, the families since Llama have an output layer of their own.
    usually_tied = not _is_gated(config) or config.word("model_type").startswith(("gemma", "cohere"))
    tied = config.switch("tie_word_embeddings", default=usually_tied)
    params = layers * attention.weights + held + (2 - tied) * vocabulary * width
    if not 1e6 <= params <= 1e13:
        raise InputError(f"{source}: comes to {params:,} parameters, not 1M to 10T. Check its sizes.")
    found = {
        "params": params,
        # As mixtures' makers count them, without the embeddings that are only looked up.
        "active_params": params - idle - (0 if tied or not idle else vocabulary * width),
        "layers": layers,
        "width": width,
        "vocabulary": vocabulary,
        "tied_embeddings": tied,
        "attention_width": attention.width,
        "cache_width": attention.cache_width,
    }
    return validate(Shape, found | _window(config, layers) | _quantization(config), source)


@dataclass(frozen=True, slots=True)
class _Config:
    """A part of the file, without the keys that are null."""

    values: Mapping[str, Any]
    source: str

    @classmethod
    def of(cls, values: object, source: str) -> "_Config":
        if not isinstance(values, Mapping):
            raise InputError(f"{source}: must hold keys and values.")
        return cls({str(key): value for key, value in values.items() if value is not None}, source)

    def part(self, key: str) -> "_Config":
        return _Config.of(self.values.get(key, {}), f"{self.source}: {key}")

    def count(self, *names: str, default: int | None = None) -> int:
        """The first of `names` that is given. If there is a default, 0 stands for it."""
        name = next((name for name in names if name in self.values), None)
        if name is None and default is None:
            raise InputError(
                f"{self.source}: has no {names[0]}, so it does not describe a transformer language model "
                f"in full. {_INSTEAD}"
            )
        text = str(self.values[name] if name else 0).strip().removesuffix(".0")
        if default is not None and text == "0":
            return default
        if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= _LARGEST):
            raise InputError(
                f"{self.source}: {name}: {text[:60]!r} is not a whole number from 1 to {_LARGEST:,}."
            )
        return int(text)

    def switch(self, name: str, *, default: bool = False) -> bool:
        if (word := str(self.values.get(name, default)).strip().lower()) not in ("true", "false", "1", "0"):
            raise InputError(f"{self.source}: {name}: {word[:60]!r} is neither true nor false.")
        return word in ("true", "1")

    def word(self, name: str) -> str:
        return str(self.values.get(name, "")).strip().lower()

    def entries(self, name: str) -> list[str]:
        if not isinstance(entries := self.values.get(name, []), list):
            raise InputError(f"{self.source}: {name}: must be a list.")
        return [str(entry).strip().lower() for entry in entries]


def _language_model(document: Mapping[str, Any], source: str) -> _Config:
    outer = config = _Config.of(document, source)
    if nested := next((key for key in _NESTED if key in outer.values), None):
        config = outer.part(nested)
    shared = {
        key: outer.values[key]
        for key in ("tie_word_embeddings", "quantization_config", "vocab_size")
        if key in outer.values
    }
    config = _Config(
        {**_IMPLIED.get(config.word("model_type"), {}), **shared, **config.values}, config.source
    )
    if "peft_type" in outer.values:
        raise InputError(f"{source}: describes an adapter. Give the config.json of its base model.")
    if "dim" in outer.values and "model_type" not in outer.values:
        raise InputError(
            f"{source}: is like a params.json, which leaves sizes out. Give the model's config.json."
        )
    if outer.switch("is_encoder_decoder"):
        raise InputError(f"{source}: describes an encoder-decoder model, which is not read. {_INSTEAD}")
    others = [key for key in config.values if key.startswith(_OTHER_LAYERS)]
    others += [kind for kind in config.entries("layer_types") if kind not in ("full_attention", *_WINDOWED)]
    if others:
        raise InputError(
            f"{config.source}: {others[0][:60]!r} tells of layers that gpuplan cannot size. {_INSTEAD}"
        )
    return config


class _Attention(NamedTuple):
    """One layer's attention."""

    weights: int
    width: float
    cache_width: int


def _attention(config: _Config, width: int) -> _Attention:
    heads = config.count(*_HEADS)
    if latent := config.count("kv_lora_rank", default=0):
        # Multi-head latent attention caches one compressed vector and one rotary key for all the heads.
        rotary, plain, value = map(config.count, ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"))
        queries, rank = heads * (plain + rotary), config.count("q_lora_rank", default=0)
        weights = rank * (width + queries) if rank else width * queries
        weights += width * (latent + rotary) + latent * heads * (plain + value) + heads * value * width
        return _Attention(weights, (queries + heads * value) / 2, latent + rotary)
    head = config.count("head_dim", "kv_channels", default=max(1, width // heads))
    shares_one = config.switch("multi_query") and not config.switch("new_decoder_architecture")
    cache_width = 2 * head * (1 if shares_one else config.count(*_KEY_HEADS, default=heads))
    return _Attention(width * (2 * heads * head + cache_width), heads * head, cache_width)


def _is_gated(config: _Config) -> bool:
    """Whether a feed-forward block has three matrices and not two."""
    activation = "".join(map(config.word, ("hidden_act", "activation_function", "activation")))
    if "gelu" in activation or "relu" in activation:
        return "rms_norm_eps" in config.values or config.word("model_type").startswith("gemma")
    # Of the families that name no activation, the ungated ones do not name this size either.
    return bool(activation) or "intermediate_size" in config.values or config.switch("rmsnorm")


def _feed_forward(config: _Config, width: int, layers: int) -> tuple[int, int]:
    """The weights of all the layers, and those of them in the experts that a token does not visit."""
    each, inner = (2 + _is_gated(config)) * width, config.count(*_INNER, default=4 * width)
    if (experts := config.count(*_EXPERTS, default=1)) == 1:
        unread = [key for key, value in config.values.items() if "expert" in key and value]
        if unread and config.values.keys().isdisjoint(_EXPERTS):
            raise InputError(f"{config.source}: has {unread[0][:60]!r}, but no {_EXPERTS[0]}. {_INSTEAD}")
        return layers * each * inner, 0
    if (chosen := config.count(*_CHOSEN)) > experts:
        raise InputError(f"{config.source}: a token visits {chosen} experts, of only {experts}. Check both.")
    expert = config.count("moe_intermediate_size", default=inner)
    shared = expert * config.count(
        "n_shared_experts", "num_shared_experts", "moe_num_shared_experts", default=0
    )
    shared = config.count("shared_expert_intermediate_size", "shared_intermediate_size", default=shared)
    sparse = _layers_with_experts(config, layers)
    held = sparse * (each * (experts * expert + shared) + width * experts)
    held += (layers - sparse) * each * config.count("intermediate_size_mlp", default=inner)
    return held, sparse * each * (experts - chosen) * expert


def _layers_with_experts(config: _Config, layers: int) -> int:
    if isinstance(config.values.get("moe_layer_freq"), list):
        return min(config.entries("moe_layer_freq").count("1"), layers)
    later = layers - config.count("first_k_dense_replace", default=0)
    return max(0, later // config.count(*_EXPERT_STEP, default=1) - len(config.entries("mlp_only_layers")))


def _window(config: _Config, layers: int) -> dict[str, float]:
    if not config.switch("use_sliding_window", default=True):
        return {}
    if not (window := config.count("sliding_window", "attention_chunk_size", default=0)):
        return {}
    if kinds := config.entries("layer_types"):
        return {"window": window, "windowed_share": sum(kind in _WINDOWED for kind in kinds) / len(kinds)}
    pattern = config.count("sliding_window_pattern", default=layers + 1)
    return {"window": window, "windowed_share": 1 - layers // pattern / layers}


def _quantization(config: _Config) -> dict[str, float]:
    settings = config.part("quantization_config")
    if not settings.values:
        return {}
    method = settings.word("quant_method")
    if settings.switch("load_in_4bit") or settings.switch("load_in_8bit"):
        return {"bits": 4 if settings.switch("load_in_4bit") else 8, "weights_only": True}
    groups = settings.part("config_groups")
    if group := next((groups.part(name) for name in groups.values), None):
        return {
            "bits": group.part("weights").count("num_bits"),
            "weights_only": "input_activations" not in group.values,
        }
    usual = _METHOD_BITS.get(method) or _METHOD_BITS.get(settings.word("quant_algo"), 0)
    if not (bits := settings.count("bits", "w_bit", "nbits", default=usual)):
        raise InputError(f"{settings.source}: does not say how many bits {method[:60]!r} keeps. {_INSTEAD}")
    return {"bits": bits, "weights_only": method in _WEIGHTS_ONLY}
