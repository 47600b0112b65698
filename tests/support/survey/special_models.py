"""What the general rules cannot guess about building a model type."""

import transformers


def each(model_types, value):
    return dict.fromkeys(model_types.split(), value)


def rope(*sections):
    return {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections)}


IS_OLDEST = transformers.__version__.startswith("5.17.")
GEMMA_4_VISION = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "position_embedding_size": 64}
GEMMA_4_ASSISTANT = {
    "backbone_hidden_size": 32,
    "text_config": {
        **{"vocab_size": 200, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "sliding_window": 4},
        **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "global_head_dim": 32},
        **{"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
    },
}
SWIN = {"model_type": "swin", "embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "out_indices": [2, 3, 4]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
MROPE = {"rope_parameters": rope(4, 6, 6)}

CONFIGS = {
    **each("hunyuan_v1_dense hunyuan_v1_moe ministral", {"head_dim": 32}),
    **each("glm4v_text glm_ocr_text glm_image_text qwen2_vl_text qwen2_5_vl_text", MROPE),
    **each("qwen2_5_omni_text paddleocr_vl_text", MROPE),
    **each("autoformer informer time_series_transformer", {"num_time_features": 1, "context_length": 16}),
    "nemotron_asr_streaming_encoder": {"sliding_window": 71},
    **each("gemma4_audio gemma3n_audio", {"attention_chunk_size": 12}),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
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
    "shieldgemma2": {"yes_token_index": 3, "no_token_index": 4, "mm_tokens_per_image": 4},
    "blt": {"use_cache": False},
    **each("blt_local_encoder blt_local_decoder", {"hidden_size_global": 64}),
    "apertus1p5": {"image_token_offset": 100, "audio_token_offset": 132},
    **each("apertus1p5_vision_tokenizer wavtokenizer_encoder", {"codebook_size": 32}),
    "dory": {"initializer_range": 1.0},  # it divides its queries by the square of this
    "kolibri1_1": {
        "index_layers": [1],
        "index_num_heads": 2,
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 24,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    **each("neucodec xcodec2", {"quantization_dim": 128, "encoder_hidden_size": 4}),
    "omdet-turbo": {
        "backbone_config": SWIN,
        "encoder_in_channels": (16, 32, 64),
        "text_projection_in_dim": 64,
        "text_projection_out_dim": 64,
        "class_embed_dim": 64,
        "apply_layernorm_after_vision_backbone": False,
    },
    "lw_detr": {"projector_scale_factors": (1.0,)},
    "vitmatte": {"convstream_hidden_sizes": [48, 96, 192], "fusion_hidden_sizes": [64, 64, 64, 32]},
    **each("pi0 pi05", {"chunk_size": 4}),
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [32, 64]},
    "qwen2_5_omni_dit": {"look_ahead_layers": (1,), "block_size": 4},
    "seggpt": {"image_size": (64, 32), "merge_index": 0, "intermediate_hidden_state_indices": (0, 1)},
    "tvp": {"max_img_size": 128, "visual_prompt_size": 16, "num_frames": 1},
    "codegen": {"n_head": 4, "rotary_dim": 8},
    **each("granite_speech_encoder granite_speech_plus_encoder", {"dim_head": 32, "context_size": 16}),
    **each("instructblip instructblipvideo", {"image_token_index": 160, "video_token_index": 160}),
    "janus_vqgan": {"num_patches": 4},
    "lw_detr_vit": {"num_windows": 1},
    "mllama_vision_model": {"intermediate_layers_indices": [0, 1], "vision_output_dim": 192},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [16, 32, 64, 64]},
    "xclip_vision_model": {"num_frames": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 5, "attn_layer_period": 2, "attn_layer_offset": 1, "attention_hidden_size": 128},
    "llama4_text": {"no_rope_layers": [1, 0]},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "minimax_m3_sparse" if IS_OLDEST else "indexed_attention"],
        "index_n_heads": 1,
        "num_key_value_heads": 1,
    },
    "qwen2_5_omni_bigvgan": {"upsample_rates": [2], "upsample_kernel_sizes": [4]},  # more would magnify rounding
    **each("diffusion_gemma embedding_gemma2 gemma4", {"vision_config": GEMMA_4_VISION}),
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64, "pooling_kernel_size": 1}},
    **each("gemma4_text gemma4_unified_text", {"use_bidirectional_attention": "vision"}),
    **each("gemma3 t5gemma2_encoder", {"mm_tokens_per_image": 4}),
    "aria": {"projector_patch_to_query_dict": {4: 2}},
    "layoutlmv3": {"input_size": 64},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "mllama_text_model": {"cross_attention_layers": [1]},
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
    **each("rt_detr rt_detr_v2", {"num_queries": 4}),  # with more, two scores tie and rounding orders their queries
    **each("lfm2 lfm2_moe", {"layer_types": ["conv", "full_attention"]}),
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

WHOLE_CONFIGS = each("gemma4_assistant gemma4_unified_assistant", GEMMA_4_ASSISTANT)
"""In place of a default that is not valid."""

PARTS = {
    "encoder-decoder": {"encoder": "bert", "decoder": "bert"},
    "speech-encoder-decoder": {"encoder": "wav2vec2", "decoder": "bert"},
    "vision-encoder-decoder": {"encoder": "vit", "decoder": "bert"},
    "musicgen": {"text_encoder": "t5", "audio_encoder": "encodec", "decoder": "musicgen_decoder"},
    "musicgen_melody": {"text_encoder": "t5", "audio_encoder": "encodec", "decoder": "musicgen_melody_decoder"},
    "rag": {"question_encoder": "dpr", "generator": "bart"},
    "vision-text-dual-encoder": {"vision_config": "vit", "text_config": "bert"},
}
"""Of the configs that have no default."""

MODEL_CLASSES = {
    "musicgen": "MusicgenForConditionalGeneration",
    "musicgen_melody": "MusicgenMelodyForConditionalGeneration",
}

REFERENCES = {
    **each("grounding-dino mm-grounding-dino", {"": "eager", "text_config": "sdpa"}),
    **each("moshi_depth nemotron_asr_streaming nemotron_asr_streaming_encoder nemotron3_5_asr", "sdpa"),
    **each("qwen2_5_omni_dit qwen2_5_omni_token2wav", "sdpa"),
    **each("gemma4_audio moshi kyutai_speech_to_text" if IS_OLDEST else "", "sdpa"),
}
"""Where eager adds a boolean mask as 0 and 1, or the model negates its mask, makes none, or has no eager attention."""

PACKED_AS_IN_EAGER = {"deepseek_v4"}
"""With `position_ids` and no cache they give eager's packed result and a warning, not each document's own."""
