"""Guesses a model's inputs from the signature of its `forward` and from its config."""

import functools
import inspect

import torch

from .special_inputs import EXTRA_INPUTS, INPUTS

BATCH, TOKENS = 2, 12


def setting(config, *names, default=None, part=""):
    """The first of these fields, in the config or else in its parts. Those with `part` in their names go first."""
    parts = [(name, each) for name, each in vars(config).items() if hasattr(each, "model_type")]
    for each in [each for name, each in parts if part and part in name] + [config] + [each for _, each in parts]:
        for name in names:
            if (value := getattr(each, name, None)) is not None:
                return value
    return default


def token_ids(config, *shape):
    vocabulary = setting(config, "vocab_size", default=100, part="text")
    end = min(vocabulary, 100)
    ids = torch.randint(min(5, end - 2), end - 1, shape or (BATCH, TOKENS))
    # CLIP's kin pool at the end token, or the highest, and without one would pool at the padding.
    last = setting(config, "eos_token_id", part="text")
    ids[..., -1] = last if isinstance(last, int) and end <= last < vocabulary else end - 1
    return ids


def _pair(size):
    return tuple(size)[-2:] if isinstance(size, list | tuple) else (size, size)


def _first_width(model):
    return next((each.in_features for each in model.modules() if isinstance(each, torch.nn.Linear)), 1)


def images(model):
    """Each way in which models take two images."""
    config = model.config
    channels = setting(config, "num_channels", "in_channels", default=3, part="vis")
    size = _pair(setting(config, "image_size", "img_size", default=64, part="vis"))
    patch = _pair(setting(config, "patch_size", default=16, part="vis"))[0]
    frames = setting(config, "num_frames", "frames_per_clip", default=2, part="vis")
    depth = setting(config, "temporal_patch_size", "patch_temporal", default=1, part="vis")
    pixels, grid = torch.randn(BATCH, channels, *size), torch.tensor([[1, 4, 4]] * BATCH)
    yield {"pixel_values": pixels}
    yield {"pixel_values": pixels, "image_sizes": torch.tensor([size] * BATCH)}
    yield {"pixel_values": pixels[:, None]}
    yield {"pixel_values": torch.randn(1, channels, patch, 32 * patch), "target_sizes": grid[:, 1:].int()}
    yield {"pixel_values": torch.stack([pixels, pixels], 1), "image_sizes": torch.tensor([size] * BATCH)}
    yield {"pixel_values": torch.randn(BATCH * 16, channels * depth * patch**2), "image_grid_thw": grid}
    yield {"pixel_values": torch.randn(BATCH * 16, channels, patch, patch), "image_grid_thw": grid}
    patches = torch.randn(BATCH, 36, channels * patch**2)
    yield {
        "pixel_values": patches,
        "pixel_attention_mask": torch.ones(BATCH, 36, dtype=torch.long),
        "spatial_shapes": torch.tensor([[6, 6]] * BATCH),
    }
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(BATCH, -1, -1)
    yield {"pixel_values": patches, "image_position_ids": places}
    yield {"pixel_values": torch.randn(1, BATCH * 16, channels, patch, patch), "image_grid_thw": grid}
    yield {"pixel_values": torch.randn(BATCH, (size[0] // patch) ** 2, channels * patch**2)}
    yield {"flattened_patches": torch.cat([places + 1, torch.randn(BATCH, 36, _first_width(model))], 2)}
    yield {"pixel_values": torch.randn(BATCH, frames, channels, *size)}


def sounds(model):
    config = model.config
    bins = setting(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", part="audio")
    bins = bins or setting(config, "feature_size", "input_dim", "input_feat_size", default=80, part="audio")
    frames = 2 * setting(config, "max_source_positions", default=32, part="audio")
    yield {"input_values": torch.randn(BATCH, 4000)}
    yield {"input_values": torch.randn(BATCH, 1, 7680)}
    yield {"input_values": torch.randn(BATCH, setting(config, "max_length", default=64), bins)}
    shapes = [(64, bins), (bins, frames), (64, 128), (64, _first_width(model)), (1, 64, bins)]
    for features in (torch.randn(BATCH, *shape) for shape in shapes):
        yield {"input_features": features}
        for length in features.shape[-2:]:
            yield {"input_features": features, "input_features_mask": torch.ones(BATCH, length, dtype=torch.long)}


def others(model):
    """Time series, and the parts of models that take embeddings."""
    config = model.config
    past = setting(config, "context_length", default=32) + max(setting(config, "lags_sequence", default=[0]))
    series, future = torch.randn(BATCH, past), torch.randn(BATCH, setting(config, "prediction_length", default=4))
    times = {"past_time_features": torch.randn(BATCH, past, 1), "future_time_features": future[..., None]}
    yield {"past_values": series, "past_observed_mask": torch.ones_like(series), "future_values": future, **times}
    yield {"past_values": series[..., None]}
    yield {"past_values": series, "freq": torch.zeros(BATCH, dtype=torch.long)}
    yield {"past_values": series}
    states = torch.randn(BATCH, TOKENS, setting(config, "hidden_size", "d_model", default=64))
    memory = torch.randn(BATCH, 5, setting(config, "encoder_hidden_size", default=64))
    yield {"query_embeds": states, "encoder_hidden_states": memory}
    yield from ({name: states} for name in ("inputs_embeds", "hidden_states", "inputs"))


SYNONYMS = {
    "pixel_values": ["pixel_values_videos", "hidden_states", "hidden_state"],
    "image_grid_thw": ["grid_thw"],
    "image_position_ids": ["pixel_position_ids"],
    "input_values": ["audio"],
    "input_features": ["audio_mel"],
    "input_features_mask": ["attention_mask", "audio_mel_mask"],
}


def _renamed(inputs, accepted):
    """None if the model does not take them all."""
    names = [next((x for x in (name, *SYNONYMS.get(name, ())) if x in accepted), None) for name in inputs]
    return None if None in names else dict(zip(names, inputs.values(), strict=True))


def _with_placeholders(model, text, kind, media):
    """Text that has a token for each feature of an image or a sound."""
    features = getattr(model, f"get_{kind}_features")(**media)
    features = getattr(features, "pooler_output", features)
    features = torch.cat(list(features)) if isinstance(features, list | tuple) else features
    count, ids = features.numel() // features.shape[-1] // BATCH, text["input_ids"]
    token = setting(model.config, f"{kind}_token_id", f"{kind}_token_index")
    ids = torch.cat([ids[:, :5], ids.new_full((BATCH, count), token), ids[:, 5:]], 1)
    accepted = inspect.signature(model.forward).parameters
    kinds = {name: (ids == token).long() for name in ("mm_token_type_ids", "token_type_ids") if name in accepted}
    return text | media | kinds | {"input_ids": ids}


def candidates(model):
    """For each kind of input, functions that give keywords which the model may or may not be able to run."""
    torch.manual_seed(1)
    config, accepted = model.config, inspect.signature(model.forward).parameters
    extra = EXTRA_INPUTS.get(config.model_type, lambda _: {})
    if config.model_type in INPUTS:
        return {"special": [lambda: INPUTS[config.model_type](config) | extra(config)]}
    decoder = {"decoder_input_ids": token_ids(config, BATCH, 7)} if "decoder_input_ids" in accepted else {}
    text = {"input_ids": token_ids(config)} | decoder if "input_ids" in accepted else {}
    pictures, audio = ([x for each in kind(model) if (x := _renamed(each, accepted))] for kind in (images, sounds))
    found = {"text": [lambda: text] if text else [], "image": [], "audio": []}
    for kind, options in (("image", pictures), ("audio", audio)):
        if text and hasattr(model, f"get_{kind}_features"):
            found[kind] += [functools.partial(_with_placeholders, model, text, kind, each) for each in options]
        found[kind] += [lambda each=each: each | decoder | text for each in options]
        found[kind] += [lambda each=each: each | decoder for each in options if text]
    if not text:
        rest = [each for each in others(model) if set(each) <= set(accepted)]
        found["other"] = [lambda each=each: each for each in rest]
    return {kind: [lambda make=make: make() | extra(config) for make in options] for kind, options in found.items()}
