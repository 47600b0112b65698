"""Shrinks a model type's default config, and builds it with weights large enough that a wrong mask shows."""

import copy
import functools
import importlib
import inspect
import re

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from .special_models import CONFIGS, MODEL_CLASSES, PARTS, WHOLE_CONFIGS

MAX_PARAMETERS = 60_000_000
VOCABULARY = 200
LAYERS = (
    r"^(?!.*(shared|nextn|mtp|dense|conv|feat_extract|hash|res_b))"
    r"((.*_)?(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|(.*_)?depth|layers)$"
)

# Each is a pattern of field names, and the most that those fields may hold.
DEPTHS = {LAYERS: 2}
COUNTS = {
    r"vocab_size(_per_layer_input)?$|group_vocab$": VOCABULARY,
    r"intermediate_size|ffn_dim|ffn_hidden_size|^d_ff$|^dff$|^d_inner$|feedforward|^mlp_dim$|intermediate_dim": 64,
    r"^(moe_)?(n|num)_(routed_|local_)?experts$|^zero_expert_num$": 4,
    r"experts_per_tok|^moe_top_?k$|^moe_k$|^top_k_experts$|^index_kpool$": 2,
    r"^(n_group|topk_group|first_k_dense_replace|num_dense_layers)$": 1,
    r"^(num_kv_shared_layers|num_nextn_predict_layers)$": 0,
    r"^(sliding_window(_size)?|attention_chunk_size|local_attention|index_topk|attention_window(_size)?)$": 4,
    r"^keep_window_size$": 4,
    r"^index_(block_size|topk_blocks)$": 2,
    r"^(mamba_)?chunk_size$|d_state$|^(ssm_)?state_size$": 16,
    r"^(depth|width)_coefficient$": 0.5,
    r"^linear_num(_key|_value)?_heads$": 2,
    r"^index_n_heads$": 24,  # fewer would tie at a score of zero, and top-k would fall by position
    r"^num_queries$": 10,
    r"^num_filters$": 4,
    r"^(base_channels|upsample_initial_channel)$": 64,
    r"^max_position_embeddings$": 4096,
}
WIDTHS = {
    r"(^|_)hidden_size$|^(d_model|n_embd|embed_dim|emb_dim|dim|hidden_dim|embedding_size|embedding_dim)$": 64,
    r"lora_rank$|^(projection|word_embed_proj|codebook|output|encoder_hidden)_dim$|^hidden_size_per_layer_input$": 64,
    r"^adapter_(in|out)|^output_proj_dims$|^(out|output|cross)_(size|dim)$|^d_latents$|^projector_\w+_dim$": 64,
    r"(^|(?<!index)_)(attention_heads|n_heads?|num_heads)$|(key_value|kv)_heads$": 2,
}
WIDER = {names: 256 if most == 64 else most for names, most in WIDTHS.items()}
HEAD_SIZES = {r"^(head_dim|d_kv|kv_channels|attention_head_dim)$": 32}
IMAGES = {r"^(image|img)_size$": 64}
# From the smallest model to the one that is most surely valid.
RECIPES = [
    DEPTHS | COUNTS | WIDTHS | HEAD_SIZES | IMAGES,
    DEPTHS | COUNTS | WIDER | IMAGES,
    DEPTHS | COUNTS | WIDTHS | HEAD_SIZES,
    COUNTS | WIDTHS | HEAD_SIZES | IMAGES,
    DEPTHS | COUNTS | IMAGES,
    DEPTHS | COUNTS,
]
# For fields that a default config leaves at None, though its model needs them.
LEFT_OPEN = {
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "num_key_value_heads", "n_shared_experts"), 2),
    **dict.fromkeys(("n_routed_experts", "num_experts", "prediction_length"), 4),
    "moe_intermediate_size": 64,
    **dict.fromkeys(("index_n_heads", "index_head_dim"), 32),
    "index_topk": 4,
    "vocab_size": VOCABULARY,
    "vocabulary_map": {"<image>": 150, "<|extra_200|>": 151},
}


def _shrunk_field(name, value, recipe):
    if value is None:
        return LEFT_OPEN.get(name)
    if type(value) is int or (name.endswith("_coefficient") and type(value) is float):
        if re.search(r"token_(id|index)$|^(pad|bos|eos)_i", name) and value >= VOCABULARY:
            return VOCABULARY - 1 - value % 97
        return min([value, *(most for pattern, most in recipe.items() if re.search(pattern, name))])
    if name == "depths" and value:
        return type(value)(min(each, 2) for each in value)
    return value


def _with_fewer_layers(values, kept):
    """One of each kind, so that a hybrid stays one."""
    kinds = list(dict.fromkeys(values)) if isinstance(values[0], str) else list(values)
    return (kinds * kept)[:kept]


def _shrunk_part(config, recipe):
    if config.model_type == "timm_backbone":
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 32, 64], "depths": [1] * 4}
        return hf.ResNetConfig(**sizes, out_indices=list(config.out_indices))
    # Its owner's choices are kept, but not what a config of its kind would derive from the sizes.
    default = vars(type(config)())
    chosen = {name for name, value in vars(config).items() if default.get(name) != value}
    return type(config)(**shrunk(config, recipe, chosen))


def shrunk(config, recipe, chosen=()):
    """The constructor's arguments for a small copy of `config`."""
    accepted, fields, depths = inspect.signature(type(config).__init__).parameters, {}, {}
    given = {name: value for name, value in vars(config).items() if name in accepted and not name.startswith("_")}
    stages = getattr(config, "_out_indices", None)
    for name, value in given.items():
        if isinstance(value, hf.PreTrainedConfig):
            fields[name] = _shrunk_part(value, recipe)
            continue
        small = _shrunk_field(name, value, recipe)
        if small != value and re.search(LAYERS, name):
            fields[name] = depths[value] = max(small, len(stages or ()))
        elif small != value or name in chosen:
            fields[name] = small
    for name, value in given.items():
        if isinstance(value, list | tuple) and len(value) in depths and re.search("layer|types|ratios|pattern", name):
            fields[name] = _with_fewer_layers(value, depths[len(value)])
    if stages:
        fields.pop("out_features", None)
        is_by_layer = depths and not hasattr(config, "depths")
        fields["out_indices"] = list(range(1, len(stages) + 1) if is_by_layer else stages)
    if fields.get("num_key_value_heads") == 2 and (given["num_key_value_heads"] or 0) < given.get(
        "num_attention_heads", 0
    ):
        fields["num_key_value_heads"] = 1
    return fields | copy.deepcopy(CONFIGS.get(config.model_type, {}))


def configs(model_type):
    """Functions that each give a small config, which may or may not be valid."""
    kind, parts = hf.CONFIG_MAPPING[model_type], PARTS.get(model_type, {})

    def small(recipe):
        if model_type in WHOLE_CONFIGS:
            return kind(**copy.deepcopy(WHOLE_CONFIGS[model_type]))
        if parts:
            found = {name: _shrunk_part(hf.AutoConfig.for_model(each), recipe) for name, each in parts.items()}
            return kind(**{name: each.to_dict() for name, each in found.items()})
        return kind(**shrunk(kind(), recipe))

    return [functools.partial(small, recipe) for recipe in RECIPES]


def _config_classes(model):
    """The one that it declares, and the one that its constructor names."""
    config = inspect.signature(model.__init__).parameters.get("config")
    return model.config_class, config and config.annotation


def model_class(model_type):
    """The base model where there is one. None for a config that only describes a part of another model."""
    if name := MODEL_CLASSES.get(model_type) or MODEL_MAPPING_NAMES.get(model_type):
        name = name if isinstance(name, str) else name[0]
        if hasattr(hf, name):
            return getattr(hf, name)
    kind = hf.CONFIG_MAPPING[model_type]
    try:
        module = importlib.import_module(kind.__module__.replace(".configuration_", ".modeling_"))
    except ModuleNotFoundError:
        return None
    found = [
        each
        for each in vars(module).values()
        if inspect.isclass(each) and issubclass(each, hf.PreTrainedModel) and kind in _config_classes(each)
        if each.forward is not torch.nn.Module.forward
    ]
    return min(found, key=lambda each: (not each.__name__.endswith("Model"), len(each.__name__)), default=None)


@torch.no_grad()
def _enlarge_weights(model):
    for name, weight in model.named_parameters():
        if not weight.is_floating_point() or not weight.numel():
            continue
        if weight.squeeze().ndim > 1:
            inputs = weight.shape[-1] if "expert" in name else weight[0].numel()
            weight.normal_(0, 0.5 if re.search(r"embed\w*\.weight|wte|wpe|shared\.w", name) else inputs**-0.5)
        elif weight.abs().max() < 0.05:  # a gate or layer scale near zero would hide its attention
            weight.normal_(0, 0.1 if "bias" in name else 0.5)


def build(kind, config, implementation):
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    _enlarge_weights(model)
    return model.eval()


def check_size(kind, config):
    with torch.device("meta"):
        model = kind._from_config(copy.deepcopy(config), attn_implementation="eager")
    if (count := sum(x.numel() for x in (*model.parameters(), *model.buffers()))) > MAX_PARAMETERS:
        name, largest = max(model.named_parameters(), key=lambda each: each[1].numel())
        raise MemoryError(f"{count} parameters; {name} is {list(largest.shape)}")
