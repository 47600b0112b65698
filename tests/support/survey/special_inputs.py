"""The inputs that the general rules cannot guess."""

import torch

from .special_models import each


def ids(*shape):
    return torch.randint(3, 50, shape)


def ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def padded(length):
    return (torch.arange(length) < torch.tensor([[length], [length - length // 4]])).long()


def tiles(config):
    return {
        "pixel_values": torch.randn(2, 1, 4, 3, config.image_size, config.image_size),
        "aspect_ratio_ids": ones(2, 1),
        "aspect_ratio_mask": torch.tensor([[[1, 1, 1, 1]], [[1, 1, 0, 0]]]),
    }


def assistant_inputs(config):
    keys = {kind: tuple(torch.randn(2, 2, 1, 12, 32)) for kind in ("sliding_attention", "full_attention")}
    embeds = torch.randn(2, 3, 2 * config.backbone_hidden_size)
    return {"inputs_embeds": embeds, "shared_kv_states": keys, "attention_mask": padded(12).flip(1)}


def with_image_tokens(config):
    return torch.cat([ids(2, 6), 160 * ones(2, config.num_query_tokens)], 1)


EXTRA_INPUTS = {
    **each(
        "instructblip instructblipvideo", lambda c: {"qformer_input_ids": ids(2, 5), "input_ids": with_image_tokens(c)}
    ),
    "blip-2": lambda c: {"input_ids": with_image_tokens(c)},
    "doge": lambda _: {"input_ids": torch.arange(5, 29).view(2, 12)},  # equal tokens would tie in its top-k
    "bros": lambda _: {"bbox": torch.rand(2, 12, 4)},
    "udop": lambda _: {"bbox": torch.rand(2, 12, 4)},
    "lxmert": lambda c: {"visual_feats": torch.randn(2, 5, c.visual_feat_dim), "visual_pos": torch.rand(2, 5, 4)},
    "pi05": lambda c: {"timestep_embeds": torch.randn(2, c.dit_config.hidden_size)},
    "oneformer": lambda c: {"task_inputs": ids(2, c.task_seq_len)},
    "kosmos-2": lambda c: {
        "input_ids": ids(2, c.latent_query_num + 6),
        "image_embeds_position_mask": (torch.arange(c.latent_query_num + 6) < c.latent_query_num).expand(2, -1),
    },
    "mllama_vision_model": tiles,
    "mllama": lambda c: (
        tiles(c.vision_config) | {"cross_attention_mask": ones(2, 12, 1, 4) * (torch.arange(12) > 3)[:, None, None]}
    ),
    "idefics": lambda c: {
        "pixel_values": torch.randn(2, 1, 3, c.vision_config.image_size, c.vision_config.image_size),
        "image_attention_mask": ones(2, 12, 1),
    },
}
"""Added to the guessed inputs."""

INPUTS = {
    **each("musicgen_decoder musicgen_melody_decoder", lambda c: {"input_ids": ids(2 * c.num_codebooks, 12)}),
    **each("musicgen musicgen_melody", lambda _: {"input_ids": ids(2, 12), "decoder_input_ids": ids(8, 7)}),
    **each(
        "pi0 pi05",
        lambda c: {
            "action_embeds": torch.randn(2, 5, c.dit_config.hidden_size),
            "inputs_embeds": torch.randn(2, 9, c.vlm_config.text_config.hidden_size),
            "pixel_values": torch.empty(0),  # not read, but without it the prefix is skipped
            "attention_mask": padded(9),
        },
    ),
    **each(
        "qwen2_5_omni_audio_encoder qwen3_omni_moe_audio_encoder",
        lambda c: {"input_features": torch.randn(c.num_mel_bins, 160), "feature_lens": torch.tensor([100, 60])},
    ),
    **each(
        "pp_ocrv5_mobile_rec pp_ocrv5_server_rec pp_ocrv6_small_rec pp_ocrv6_tiny_rec",
        lambda c: {"pixel_values": torch.randn(2, 3, 96 if c.model_type == "pp_ocrv5_mobile_rec" else 48, 320)},
    ),
    "qwen3_asr_encoder": lambda c: {
        "input_features": torch.randn(2, c.num_mel_bins, 2 * c.n_window),
        "input_features_mask": ones(2, 2 * c.n_window),
    },
    **each(
        "qwen3_omni_moe_talker_code_predictor qwen3_omni_moe_talker_text voxtral_realtime_encoder",
        lambda c: {"inputs_embeds": torch.randn(2, 12, c.hidden_size)},
    ),
    "rag": lambda c: {
        "context_input_ids": ids(2 * c.n_docs, 12),
        "context_attention_mask": ones(2 * c.n_docs, 12),
        "doc_scores": torch.randn(2, c.n_docs),
        "decoder_input_ids": ids(2, 7),
    },
    "speecht5": lambda c: {
        "input_values": torch.randn(2, 12, c.hidden_size),
        "decoder_input_values": torch.randn(2, 7, c.hidden_size),
    },
    "speecht5_hifigan": lambda c: {"spectrogram": torch.randn(2, 8, c.model_in_dim)},
    "fastspeech2_conformer_hifigan": lambda c: {"spectrogram": torch.randn(2, 8, c.model_in_dim)},
    "timesfm": lambda c: {
        "past_values": torch.randn(2, 4 * c.patch_length),
        "past_values_padding": (torch.arange(4 * c.patch_length) < torch.tensor([[0], [c.patch_length]])).float(),
        "freq": 0 * ones(2, 1),
    },
    "seggpt": lambda c: {
        name: torch.randn(2, 3, c.image_size[0] // 2, c.image_size[1])
        for name in ("pixel_values", "prompt_pixel_values", "prompt_masks")
    },
    "tvp": lambda c: {
        "input_ids": ids(1, 12),
        "attention_mask": ones(1, 12),
        "pixel_values": torch.randn(1, 1, 3, c.max_img_size, c.max_img_size),
    },
    **each(
        "sam3_detr_encoder sam3_lite_text_detr_encoder",
        lambda c: {
            "vision_features": [torch.randn(2, c.hidden_size, 4, 4)],
            "vision_pos_embeds": [torch.randn(2, c.hidden_size, 4, 4)],
            "text_features": torch.randn(2, 5, c.hidden_size),
        },
    ),
    **each("granite_speech_encoder granite_speech_plus_encoder", lambda c: {"hidden_states": torch.randn(2, 40, 160)}),
    "gemma3n_audio": lambda _: {"audio_mel": torch.randn(2, 64, 128), "audio_mel_mask": ones(2, 64) == 0},
    "idefics2_perceiver": lambda c: {"context": torch.randn(2, 12, c.hidden_size), "attention_mask": ones(2, 12)},
    "video_llama_3_vision": lambda c: {
        "pixel_values": torch.randn(32, 3 * c.patch_size**2),
        "grid_thw": torch.tensor([[1, 4, 4]] * 2),
        "merge_sizes": ones(2),
    },
    "voxtral_realtime_text": lambda c: {"input_ids": ids(2, 12), "t_cond": torch.randn(1, 1, c.hidden_size)},
    "diffusion_gemma": lambda _: {
        "input_ids": ids(2, 12),
        "decoder_input_ids": ids(2, 7),
        "decoder_attention_mask": torch.cat([padded(12).flip(1), ones(2, 7)], 1),  # it covers the prompt as well
    },
    "decision_transformer": lambda c: {
        "states": torch.randn(2, 5, c.state_dim),
        "actions": torch.randn(2, 5, c.act_dim),
        "returns_to_go": torch.randn(2, 5, 1),
        "timesteps": ids(2, 5),
    },
    "dia": lambda c: {"input_ids": ids(2, 12), "decoder_input_ids": ids(2, 7, c.decoder_config.num_channels)},
    "dia_decoder": lambda c: {
        "input_ids": ids(2, 12, c.num_channels),
        "encoder_hidden_states": torch.randn(2, 5, c.cross_hidden_size),
    },
    "deepseek_ocr2_encoder": lambda c: {"inputs_embeds": torch.randn(2, 12, c.hidden_size), "num_patches": 6},
    "kyutai_speech_to_text": lambda c: {"input_ids": ids(2, 12, c.num_codebooks + 1)},
    "moshi_depth": lambda c: {"input_ids": ids(2, 8), "last_hidden_state": torch.randn(2, 8, c.input_size)},
    **each(
        "neucodec xcodec2",
        lambda _: {"input_values": torch.randn(2, 1, 6400), "input_features": torch.randn(2, 20, 160)},
    ),
    "phi4_multimodal_audio": lambda c: {"hidden_states": torch.randn(2, 64, c.input_size), "mask": ones(2, 64)},
    "bridgetower_vision_model": lambda c: {"image": torch.randn(2, 3, c.image_size, c.image_size)},
    "dots3_note_audio_encoder": lambda c: {
        "input_features": torch.randn(2, c.feature_size, 64),
        "chunk_sample_lengths": c.hop_length * torch.tensor([64, 40]),
    },
    **each("gemma4_assistant gemma4_unified_assistant", assistant_inputs),
    "depth_pro": lambda _: {"pixel_values": torch.randn(2, 3, 256, 256)},
    "blt_local_encoder": lambda _: {
        "input_ids": ids(2, 12),
        "patch_ids": torch.arange(12).repeat(2, 1) // 4,
        "num_patches": 3,
    },
    "blt_local_decoder": lambda c: {
        "inputs_embeds": torch.randn(2, 12, c.hidden_size),
        "patch_embeds": torch.randn(2, 3, c.hidden_size_global),
    },
    "inkling_audio": lambda c: {"audio_input_ids": ids(2, 12, c.n_mel_bins)},
    "inkling_vision": lambda c: {"pixel_values": torch.randn(2, c.temporal_patch_size, c.patch_size, c.patch_size, 3)},
    "inkling2_vision": lambda c: {
        "pixel_values": torch.randn(8, 2 * c.patch_size, 2 * c.patch_size, 3),
        "image_grid_thw": torch.tensor([[1, 2, 2]] * 2),
    },
    **each(
        "liquid_codec liquid_codec_encoder",
        lambda _: {"input_features": torch.randn(2, 1923, 48), "input_features_mask": padded(48)},
    ),
    "liquid_codec_decoder": lambda c: {
        "latents": torch.randn(2, c.num_codebooks * c.codebook_dim, 12),
        "latents_mask": padded(12),
    },
    **each("mimi_decoder pocket_tts_audio_tokenizer_decoder", lambda c: {"latents": torch.randn(2, c.hidden_size, 6)}),
    **each(
        "molmo2_adapter molmo3_adapter",
        lambda c: {
            "image_features": torch.randn(2, 8, c.hidden_size * len(c.vision_feature_layer)),
            "pooled_patches_idx": torch.tensor([[0, 1, 2, 3], [4, 5, -1, -1]]),
        },
    ),
    "muse_spark_audio": lambda _: {"input_values": torch.randn(2, 3840)},
    "qwen2_5_omni_bigvgan": lambda c: {"mel_spectrogram": torch.randn(2, c.mel_dim, 4)},
    "qwen2_5_omni_dit": lambda c: {
        "hidden_states": torch.randn(1, 12, c.mel_dim),
        "condition_vector": torch.randn(1, 12, c.mel_dim),
        "speaker_embedding": torch.randn(1, 12, c.enc_emb_dim),
        "quantized_code": ids(1, 6),
        "time_step": torch.tensor(0.5),
    },
    "qwen2_5_omni_token2wav": lambda c: {
        "code": ids(1, 6),
        "conditioning": torch.randn(1, c.dit_config.enc_emb_dim),
        "reference_mel": torch.randn(1, 12, c.dit_config.mel_dim),
        "num_steps": 2,
    },
    **each(
        "sam3_detr_decoder sam3_lite_text_detr_decoder",
        lambda c: {
            **{name: torch.randn(2, 16, c.hidden_size) for name in ("vision_features", "vision_pos_encoding")},
            "text_features": torch.randn(2, 5, c.hidden_size),
            "text_mask": padded(5).bool(),
            "spatial_shapes": torch.tensor([[4, 4]]),
        },
    ),
    **each(
        "sam3_mask_decoder sam3_lite_text_mask_decoder",
        lambda c: {
            "decoder_queries": torch.randn(2, 3, c.hidden_size),
            "backbone_features": [torch.randn(2, c.hidden_size, side, side) for side in (16, 8, 4)],
            "encoder_hidden_states": torch.randn(2, 16, c.hidden_size),
            "prompt_features": torch.randn(2, 5, c.hidden_size),
            "prompt_mask": padded(5).bool(),
        },
    ),
    "t5gemma2_decoder": lambda c: {"input_ids": ids(2, 12), "encoder_hidden_states": torch.randn(2, 5, c.hidden_size)},
    "unlimited_ocr_vision_encoder": lambda c: {"patch_embeds": torch.randn(2, c.hidden_size, 4, 4)},
    "voxtral_realtime": lambda _: {"input_ids": ids(2, 12), "input_features": torch.randn(2, 128, 96)},
    "vibevoice_acoustic_tokenizer_encoder": lambda _: {"hidden_states": torch.randn(2, 1, 6400)},
    "vibevoice_acoustic_tokenizer_decoder": lambda c: {"hidden_states": torch.randn(2, c.hidden_size, 2)},
    "omdet-turbo": lambda c: {
        "pixel_values": torch.randn(2, 3, c.image_size, c.image_size),
        **{"classes_input_ids": ids(4, 5), "classes_attention_mask": ones(4, 5), "classes_structure": 2 * ones(2)},
        **{"tasks_input_ids": ids(2, 5), "tasks_attention_mask": ones(2, 5)},
    },
}
"""In place of the guessed inputs."""
