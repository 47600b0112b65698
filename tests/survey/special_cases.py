"""What the general rules cannot guess about a model type."""

import torch
import transformers


def each(model_types, value):
    return dict.fromkeys(model_types.split(), value)


def rope(*sections):
    return {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections)}


def ids(*shape):
    return torch.randint(3, 50, shape)


def ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def with_image_tokens(config):
    return torch.cat([ids(2, 6), 160 * ones(2, config.num_query_tokens)], 1)


HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
MROPE = {"rope_parameters": rope(4, 6, 6)}

CONFIGS = {
    **each("hunyuan_v1_dense hunyuan_v1_moe ministral", {"head_dim": 32}),
    **each("glm4v_text glm_ocr_text glm_image_text qwen2_vl_text qwen2_5_vl_text", MROPE),
    **each("qwen2_5_omni_text paddleocr_vl_text", MROPE),
    **each("autoformer informer time_series_transformer", {"num_time_features": 1, "context_length": 16}),
    **each("nemotron_asr_streaming_encoder", {"sliding_window": 71}),
    **each("gemma4_audio gemma3n_audio", {"attention_chunk_size": 12}),
    **each("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1}),
    **each("qwen2_5_omni_thinker qwen3_omni_moe_thinker", {"vision_start_token_id": 160}),
    **each("align_vision_model efficientnet", {"hidden_dim": 640}),
    "blip-2": {"image_token_index": 160},
    "align": {"projection_dim": 160},
    "mimi": {"upsample_groups": 64, "vector_quantization_hidden_dimension": 64},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 64},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64},
    "rf_detr_dinov2": {"num_windows": 1},
    **each("sam_vision_model sam_hq_vision_model", {"output_channels": 64, "num_pos_feats": 32, "mlp_dim": 64}),
    "sam2_hiera_det_model": {"hidden_size": 96, "image_size": [256, 256]},
    "sam2_vision_model": {"backbone_feature_sizes": [[64, 64], [32, 32], [16, 16]]},
    "sam2_prompt_encoder": {"image_size": 256},
    **each("t5gemma2_text t5gemma2_decoder", {"dropout_rate": 0.0, "attention_dropout": 0.0}),
    "step3p5": {"sliding_window": 4},
    "shieldgemma2": {"yes_token_index": 3, "no_token_index": 4},
    "blt": {"num_hidden_layers": 2},
    "seggpt": {"image_size": (64, 32), "merge_index": 0, "intermediate_hidden_state_indices": (0, 1)},
    "tvp": {"max_img_size": 128, "visual_prompt_size": 16},
    "codegen": {"n_head": 4, "rotary_dim": 8},
    **each("granite_speech_encoder granite_speech_plus_encoder", {"dim_head": 32, "context_size": 16}),
    **each("instructblip instructblipvideo", {"image_token_index": 160, "video_token_index": 160}),
    "janus_vqgan": {"num_patches": 4},
    "lw_detr_vit": {"num_windows": 1},
    "mllama_vision_model": {"intermediate_layers_indices": [0, 1]},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [16, 32, 64, 64]},
    "xclip_vision_model": {"num_frames": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 5, "attn_layer_period": 2, "attn_layer_offset": 1, "attention_hidden_size": 128},
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": rope(6, 5, 5)}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "depth_pro": {"patch_size": 64, "intermediate_hook_ids": (1, 0), "scaled_images_feature_dims": (32, 32, 32)},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2", "spatial_target_layers": [1]},
    "granitemoehybrid": HYBRID,
    "hunyuan_vl_text": {"head_dim": 32, "rope_parameters": rope(4, 4, 4, 4)},
    "inkling_vision": {"num_hidden_layers": 4, "patch_size": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 256, "vision_output_dim": 64},
    "mamba2": {"num_heads": 4, "n_groups": 1},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"n_groups": 1},
    "perceiver": {"num_self_attends_per_block": 2, "num_latents": 8},
    "pix2struct_text_model": {"initializer_range": 0.02},
    "pop2piano": {"use_cache": False},
}
"""Fields that replace the shrunk ones."""

PARTS = {
    "encoder-decoder": {"encoder": "bert", "decoder": "bert"},
    "speech-encoder-decoder": {"encoder": "wav2vec2", "decoder": "bert"},
    "vision-encoder-decoder": {"encoder": "vit", "decoder": "bert"},
    "rag": {"question_encoder": "dpr", "generator": "bart"},
    "vision-text-dual-encoder": {"vision_config": "vit", "text_config": "bert"},
}
"""Of the configs that have no default."""

MODEL_CLASSES = {
    "musicgen": "MusicgenForConditionalGeneration",
    "musicgen_melody": "MusicgenMelodyForConditionalGeneration",
}

EXTRA_INPUTS = {
    **each(
        "instructblip instructblipvideo", lambda c: {"qformer_input_ids": ids(2, 5), "input_ids": with_image_tokens(c)}
    ),
    "blip-2": lambda c: {"input_ids": with_image_tokens(c)},
    "bros": lambda _: {"bbox": torch.rand(2, 12, 4)},
    "udop": lambda _: {"bbox": torch.rand(2, 12, 4)},
    "lxmert": lambda c: {"visual_feats": torch.randn(2, 5, c.visual_feat_dim), "visual_pos": torch.rand(2, 5, 4)},
    "oneformer": lambda c: {"task_inputs": ids(2, c.task_seq_len)},
    "kosmos-2": lambda c: {
        "input_ids": ids(2, c.latent_query_num + 6),
        "image_embeds_position_mask": (torch.arange(c.latent_query_num + 6) < c.latent_query_num).expand(2, -1),
    },
    "mllama_vision_model": lambda c: {
        "pixel_values": torch.randn(2, 1, 4, 3, c.image_size, c.image_size),
        "aspect_ratio_ids": ones(2, 1),
        "aspect_ratio_mask": torch.tensor([[[1, 1, 1, 1]], [[1, 1, 0, 0]]]),
    },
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
        "pi0 pi05", lambda c: {"action_embeds": torch.randn(2, 5, c.dit_config.hidden_size), "input_ids": ids(2, 9)}
    ),
    **each(
        "qwen2_5_omni_audio_encoder qwen3_omni_moe_audio_encoder",
        lambda c: {"input_features": torch.randn(c.num_mel_bins, 160), "feature_lens": torch.tensor([100, 60])},
    ),
    **each(
        "pp_ocrv5_mobile_rec pp_ocrv5_server_rec pp_ocrv6_small_rec pp_ocrv6_tiny_rec",
        lambda _: {"pixel_values": torch.randn(2, 3, 48, 320)},
    ),
    "qwen3_asr_encoder": lambda c: {
        "input_features": torch.randn(2, c.num_mel_bins, 2 * c.n_window),
        "input_features_mask": ones(2, 2 * c.n_window),
    },
    "qwen3_omni_moe_talker_code_predictor": lambda c: {"inputs_embeds": torch.randn(2, 12, c.hidden_size)},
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
        "input_ids": ids(2, 12),
        "attention_mask": ones(2, 12),
        "pixel_values": torch.randn(2, 1, 3, c.max_img_size, c.max_img_size),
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
    "omdet-turbo": lambda c: {
        "pixel_values": torch.randn(2, 3, c.image_size, c.image_size),
        **{"classes_input_ids": ids(4, 5), "classes_attention_mask": ones(4, 5), "classes_structure": 2 * ones(2)},
        **{"tasks_input_ids": ids(2, 5), "tasks_attention_mask": ones(2, 5)},
    },
}
"""In place of the guessed inputs."""

REFERENCES = {
    **each("grounding-dino mm-grounding-dino", {"": "eager", "text_config": "sdpa"}),
    **each("moshi_depth nemotron_asr_streaming nemotron_asr_streaming_encoder nemotron3_5_asr", "sdpa"),
    **each("gemma4_audio moshi kyutai_speech_to_text" if transformers.__version__.startswith("5.17.") else "", "sdpa"),
}
"""Where eager is at fault: it adds a boolean mask as 0 and 1, or the model negates its mask, or makes none."""

PACKED_AS_IN_EAGER = {"deepseek_v4"}
"""With `position_ids` and no cache they give eager's packed result and a warning, not each document's own."""
