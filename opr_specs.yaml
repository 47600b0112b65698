# What every operator must do. pytest runs each case on each algorithm and both handles; docs/testing.md has the format.
version: 1

templates:
  - &half {T: [float16, bfloat16]}
  - &floats {T: [float32, float16, bfloat16]}
  - &all [wgmma, mma, cudnn, proxy]
  - &own [wgmma, mma, proxy]
  - &qkv {q: "bfloat16[2,150,4,64]", k: "bfloat16[2,300,2,64]", v: "bfloat16[2,300,2,64]"}
  - &packed {q: "bfloat16[400,4,64]", k: "bfloat16[400,2,64]", v: "bfloat16[400,2,64]"}
  - &tiny {q: "float16[2,3,4,8]", k: "float16[2,5,2,8]", v: "float16[2,5,2,8]"}
  - &layer {num_heads: 2, embedding_size: 64, k_size: 48, v_size: 40, qproj_size: 64, kproj_size: 64, vproj_size: 128, oproj_size: 64, sm_scaler: 0.18}
  - &biases {qbias: true, kbias: true, vbias: true, obias: true}
  # A 16-bit layer rounds Q, K, V and the context on the way, so it gets 8 units in the last place, not 4.
  - &layer_dtypes {T TOL: [[float32, 0], [float16, 0.0078], [bfloat16, 0.0625]]}
  - &layer_inputs {sweep: *layer_dtypes, tolerance: TOL, queries: "T[2,140,64]", keys: "T[2,200,48]", values: "T[2,200,40]", qkvo_weight_bias: "T[20480] normal(0,0.14)"}
  - &layer_tiny {queries: "float32[2,3,64]", keys: "float32[2,5,48]", values: "float32[2,5,40]", qkvo_weight_bias: "float32[20480]"}

FusedAttnForward:
  cases:
    # Shapes
    deduced: {<<: *tiny, v: "float16[2,5,2,16]", out: "float16[2,3,4,16]", lse: "float32[2,4,3]", reservespace: "uint8[0]", available: *all}
    dense: {sweep: {<<: *half, D: [32, 64, 128, 256], C: [false, true]}, param: {causal: C}, q: "T[2,397,2,D]", k: "T[2,397,2,D]", v: "T[2,397,2,D]", available: *all}
    head-sizes: {sweep: {D: [8, 24, 72, 80, 96, 136, 192, 248]}, param: {causal: true}, q: "bfloat16[1,150,2,D]", k: "bfloat16[1,210,1,D]", v: "bfloat16[1,210,1,D]", available: *own}
    value-sizes: {sweep: {D E: [[192, 128], [64, 256], [128, 40]]}, q: "float16[1,140,2,D]", k: "float16[1,270,2,D]", v: "float16[1,270,2,E]", available: *own}
    odd-head-sizes: {sweep: {D: [1, 20, 264]}, q: "float16[2,37,2,D]", k: "float16[2,70,1,D]", v: "float16[2,70,1,D]", available: [proxy], unavailable: {mma: head size, wgmma: head size}}
    float32: {sweep: {C: [false, true]}, param: {causal: C}, q: "float32[2,270,4,64]", k: "float32[2,301,2,64]", v: "float32[2,301,2,48]", available: [proxy], unavailable: {mma: float32, wgmma: float32, cudnn: float32}}
    tile-edges: {sweep: {S K: [[1, 1], [1, 129], [63, 64], [65, 127], [128, 128], [192, 257], [193, 1]]}, q: "bfloat16[1,S,2,64]", k: "bfloat16[1,K,2,64]", v: "bfloat16[1,K,2,64]", available: *own}
    many-tiles: {sweep: {D C: [[32, false], [64, true], [256, true]]}, param: {causal: C}, q: "bfloat16[7,200,21,D]", k: "bfloat16[7,200,3,D]", v: "bfloat16[7,200,3,D]", available: *all}
    long-keys: {sweep: *half, q: "T[1,70,2,128]", k: "T[1,4100,1,128]", v: "T[1,4100,1,128]", available: *all}
    grouped: {sweep: {H G: [[14, 2], [12, 2], [32, 2], [3, 1]]}, param: {causal: true}, q: "bfloat16[1,140,H,64]", k: "bfloat16[1,140,G,64]", v: "bfloat16[1,140,G,64]", available: *all}
    no-lse: {<<: *qkv, lse: null, available: *all}
    empty: {sweep: {B S K: [[0, 5, 5], [2, 0, 5], [2, 5, 0]]}, q: "bfloat16[B,S,2,64]", k: "bfloat16[B,K,2,64]", v: "bfloat16[B,K,2,64]", available: *own}

    # Strides
    heads-outside: {q: "bfloat16[2,150,4,64] order(0,2,1,3)", k: "bfloat16[2,300,2,64] order(0,2,1,3)", v: "bfloat16[2,300,2,64] order(0,2,1,3)", out: "bfloat16[2,150,4,64] order(0,2,1,3)", available: *all}
    sequence-major: {q: "bfloat16[2,150,4,64] order(1,0,2,3)", k: "bfloat16[2,300,2,64] order(1,0,2,3)", v: "bfloat16[2,300,2,64] order(1,0,2,3)", cu_seqlens_q: "int32[3] lengths(150,31)", cu_seqlens_k: "int32[3] lengths(129,300)", out: "bfloat16[2,150,4,64] order(1,0,2,3)", available: *own}
    gaps: {<<: *qkv, q: "bfloat16[2,150,4,64] strides(50000,320,72,1) alignment(16)", out: "bfloat16[2,150,4,64] strides(50000,320,72,1) alignment(16)", lse: "float32[2,4,150] strides(3,1000,6) alignment(4)", available: *own}
    shared-keys: {<<: *qkv, k: "bfloat16[2,300,2,64] strides(0,64,0,1)", available: *own}
    reversed: {<<: *qkv, k: "bfloat16[2,300,2,64] strides(38400,-128,64,1)", available: [mma, proxy], unavailable: {wgmma: negative stride}}
    misaligned: {<<: *qkv, v: "bfloat16[2,300,2,64] alignment(2)", available: [proxy], unavailable: {mma: aligned, wgmma: aligned}}
    channels-outside: {<<: *qkv, k: "bfloat16[2,300,2,64] order(0,2,3,1)", available: [proxy]}

    # Masks
    causal: {sweep: {A: [BOTTOM_RIGHT, TOP_LEFT], S K: [[2, 5], [150, 420], [420, 150]]}, param: {causal: true, alignment: A}, q: "float16[2,S,2,64]", k: "float16[2,K,2,64]", v: "float16[2,K,2,64]", available: *own}
    window: {sweep: {D: [64, 128], L R: [[0, 0], [100, 0], [37, 200], [150, -1], [-1, 9]]}, param: {window_left: L, window_right: R}, q: "bfloat16[1,500,2,D]", k: "bfloat16[1,560,1,D]", v: "bfloat16[1,560,1,D]", available: *own}
    window-causal: {sweep: {D: [32, 64, 128, 256]}, param: {causal: true, window_left: 130}, q: "float16[1,600,2,D]", k: "float16[1,600,1,D]", v: "float16[1,600,1,D]", available: *all}
    window-past-keys: {param: {window_left: 20, alignment: TOP_LEFT}, q: "bfloat16[1,400,2,64]", k: "bfloat16[1,90,2,64]", v: "bfloat16[1,90,2,64]", available: *own}
    window-huge: {<<: *qkv, param: {window_left: 2147483647, window_right: 2147483647}, available: *own}
    key-windows: {<<: *qkv, key_windows: "int32[2,150] integers(-20,330)", seqlens_k: "int32[2] values(300,140)", available: *own}

    # Lengths
    padded: {sweep: {D: [32, 64, 128, 256], C: [false, true]}, param: {causal: C}, q: "float16[4,300,2,D]", k: "float16[4,300,1,D]", v: "float16[4,300,1,D]", seqlens_q: "int32[4] values(300,1,0,130)", seqlens_k: "int32[4] values(300,200,7,0)", available: *own}
    padded-keys: {<<: *qkv, seqlens_k: "int32[2] strides(3) values(17,257)", available: *own, unavailable: {cudnn: NaN in the padding}}
    padded-queries: {<<: *qkv, param: {causal: true}, seqlens_q: "int32[2] values(17,150)", available: *all}
    packed: {sweep: {D: [32, 64, 128, 256], C: [false, true]}, param: {causal: C}, q: "bfloat16[700,4,D]", k: "bfloat16[700,2,D]", v: "bfloat16[700,2,D]", cu_seqlens_q: "int32[6] lengths(1,129,0,400,170)", cu_seqlens_k: "int32[6] lengths(1,129,0,400,170)", available: *all}
    packed-empty: {sweep: {D: [64, 256], C: [false, true]}, param: {causal: C}, q: "float16[9,2,D]", k: "float16[10,2,D]", v: "float16[10,2,D]", cu_seqlens_q: "int32[4] lengths(0,9,0)", cu_seqlens_k: "int32[4] lengths(6,0,4)", available: *all}
    packed-uneven: {<<: *packed, param: {causal: true, window_left: 70, max_seqlen_q: 260, max_seqlen_k: 300}, cu_seqlens_q: "int32[4] lengths(40,260,100)", cu_seqlens_k: "int32[4] lengths(300,90,10)", available: *own}
    packed-spare-tokens: {<<: *packed, cu_seqlens_q: "int32[3] values(7,150,290)", cu_seqlens_k: "int32[3] values(100,130,399)", available: *all}
    packed-no-sequence: {<<: *packed, cu_seqlens_q: "int32[1] values(0)", cu_seqlens_k: "int32[1] values(0)", available: *own}
    packed-many: {<<: *packed, param: {causal: true, max_seqlen_q: 200, max_seqlen_k: 200}, cu_seqlens_q: &many "int32[71] lengths(3,0,9,1,2,0,0,7,5,1,3,0,9,1,2,0,0,7,5,1,3,0,9,1,2,0,0,7,5,1,0,0,0,0,0,0,0,0,0,0,3,0,9,1,2,0,0,7,5,1,3,0,9,1,2,0,0,7,5,1,3,0,9,1,2,0,0,7,5,200)", cu_seqlens_k: *many, available: *all}
    packed-over-dense: {<<: *qkv, q: "bfloat16[200,4,64]", cu_seqlens_q: "int32[3] lengths(60,140)", param: {causal: true}, available: *own}
    packed-float32: {param: {causal: true}, q: "float32[502,2,24]", k: "float32[502,1,24]", v: "float32[502,1,24]", cu_seqlens_q: "int32[4] lengths(1,1,500)", cu_seqlens_k: "int32[4] lengths(1,1,500)", available: [proxy]}

    # Pages
    paged: {sweep: {D: [72, 128], P N M: [[1, 300, 150], [16, 20, 10], [48, 8, 4]]}, param: {causal: true}, q: "bfloat16[2,70,14,D]", k: "bfloat16[N,P,2,D]", v: "bfloat16[N,P,2,D]", page_table: "int32[2,M] permutation", seqlens_k: "int32[2] values(150,83)", available: [mma, proxy], unavailable: {wgmma: paged}}
    paged-packed: {sweep: *floats, param: {causal: true, window_left: 50}, q: "T[100,4,64]", k: "T[30,16,2,64] order(0,2,1,3)", v: "T[30,16,2,64] order(0,2,1,3)", cu_seqlens_q: "int32[4] lengths(1,99,0)", page_table: "int32[3,10] permutation", seqlens_k: "int32[3] values(33,160,5)", available: [proxy]}
    paged-unused-entries: {q: "float16[2,5,2,64]", k: "float16[3,8,2,64]", v: "float16[3,8,2,64]", page_table: "int32[2,3] values(2,0,-7,1,99999,-1)", seqlens_k: "int32[2] values(11,8)", available: [mma, proxy]}
    paged-int8: {param: {causal: true}, q: "bfloat16[2,70,4,64]", k: "qint8(0.012)[20,16,2,64]", v: "qint8(0.02)[20,16,2,64]", page_table: "int32[2,10] permutation", seqlens_k: "int32[2] values(150,83)", lse: null, available: [mma, proxy]}
    paged-fp8: {q: "float16[2,70,4,64]", k: "qfloat8(0.5)[20,16,2,64] normal(0,2)", v: "qfloat8(4)[20,16,2,64] normal(0,0.05)", page_table: "int32[2,10] permutation", seqlens_k: "int32[2] values(150,83)", available: [mma, proxy]}

    # Scores
    bias: {sweep: {B: ["2,4,150,300", "1,4,150,300", "2,1,1,300", "150,300", "150,1", ""], K: [POST_SCALE_BIAS, PRE_SCALE_BIAS]}, <<: *qkv, param: {bias_type: K}, bias: "bfloat16[B] normal(0,2)", available: *own}
    bias-float32: {<<: *qkv, bias: "float32[4,150,300] order(2,1,0) hide(0.3)", param: {causal: true}, available: *own}
    bias-hides-rows: {<<: *qkv, bias: "bfloat16[2,4,150,1] hide(0.3)", available: *own}
    bias-lowest-float: {<<: *tiny, bias: "float32[3,5] values(0,-3.4e38,0,-3.4e38,0,-3.4e38,-3.4e38,-3.4e38,-3.4e38,-3.4e38,0,0,0,0,0)", lse: null, available: *own}
    bias-packed: {<<: *packed, cu_seqlens_q: "int32[4] lengths(100,130,170)", cu_seqlens_k: "int32[4] lengths(170,130,100)", bias: "bfloat16[3,1,180,171]", param: {max_seqlen_q: 170}, available: *own}
    boolean-mask: {sweep: {B: ["2,1,150,300", "2,4,1,300", "4,150,1"]}, <<: *qkv, bias: "bool[B] bernoulli(0.7)", available: *own}
    boolean-mask-capped: {sweep: {K: [POST_SCALE_BIAS, PRE_SCALE_BIAS]}, <<: *qkv, param: {bias_type: K, softcap: 2}, bias: "bool[150,300] bernoulli(0.5)", available: *own}
    alibi: {sweep: {B: ["4", "2,4"], C: [false, true]}, <<: *qkv, param: {causal: C}, alibi_slopes: "float32[B] uniform(0.004,0.5)", available: *own}
    softcap: {sweep: {D: [64, 128, 256]}, param: {softcap: 5, causal: true}, q: "float16[1,200,2,D] normal(0,4)", k: "float16[1,200,2,D]", v: "float16[1,200,2,D]", available: *own}
    softcap-huge: {sweep: {<<: *floats, X: [50, 1e4, 3e38]}, param: {softcap: X}, q: "T[1,70,2,64]", k: "T[1,90,2,64]", v: "T[1,90,2,64]", available: [proxy]}
    sinks: {<<: *qkv, param: {causal: true}, sinks: "float32[4] values(-30,0,4,9)", seqlens_k: "int32[2] values(300,100)", available: *own}
    scales: {sweep: {X: [0, -0.1, 0.4]}, <<: *qkv, param: {scale: X, causal: true}, available: *own}
    low-logits: {sweep: {S: [1, 130]}, param: {scale: 1}, q: "bfloat16[1,S,2,64] constant(30)", k: "bfloat16[1,192,2,64] constant(-31.25)", v: "bfloat16[1,192,2,64]", available: *all}
    everything: {sweep: *floats, param: {causal: true, window_left: 180, softcap: 8, bias_type: PRE_SCALE_BIAS, scale: 0.2}, q: "T[3,200,6,40]", k: "T[3,280,2,40]", v: "T[3,280,2,96]", bias: "T[1,6,200,280]", seqlens_q: "int32[3] values(200,70,9)", seqlens_k: "int32[3] values(280,60,133)", alibi_slopes: "float32[6] uniform(0,0.1)", sinks: "float32[6]", available: [proxy]}

    # Refused
    rank: {<<: *tiny, q: "float16[3,8]", refused: "q is float16[3,8]; it must be"}
    integer-q: {<<: *tiny, q: "int32[2,3,4,8]", refused: dtype must be float32 or float16 or bfloat16}
    mixed-dtypes: {<<: *tiny, v: "bfloat16[2,5,2,8]", refused: "v is bfloat16[2,5,2,8]; its dtype must be float16"}
    quantised-dense: {<<: *tiny, k: "qint8(1)[2,5,2,8]", refused: dtype must be float16}
    key-size: {<<: *tiny, k: "float16[2,5,2,16]", refused: "head size must be q's, 8"}
    kv-heads: {<<: *tiny, k: "float16[2,5,3,8]", v: "float16[2,5,3,8]", refused: 3 heads must divide}
    value-length: {<<: *tiny, v: "float16[2,6,2,8]", refused: must match k}
    batch: {<<: *tiny, q: "float16[3,3,4,8]", refused: its batch is 2}
    bias-shape: {<<: *tiny, bias: "float16[2,3,5]", refused: "broadcast to [2, 4, 3, 5]"}
    lengths-dtype: {<<: *tiny, seqlens_k: "int64[2] constant(5)", refused: dtype must be int32}
    lengths-twice: {<<: *tiny, seqlens_k: "int32[2] constant(5)", cu_seqlens_k: "int32[3] lengths(5,5)", refused: not both}
    packed-without-lengths: {<<: *packed, refused: cu_seqlens_q is absent}
    pages-without-lengths: {<<: *tiny, page_table: "int32[2,1] permutation", refused: seqlens_k is absent}
    hint-under-dense: {<<: *tiny, param: {max_seqlen_q: 2}, refused: max_seqlen_q is 2}
    out-shape: {<<: *tiny, out: "float16[2,5,4,8]", refused: "shape must be [2, 3, 4, 8]"}
    out-broadcast: {<<: *tiny, out: "float16[2,3,4,8] strides(0,32,8,1)", refused: must not overlap}
    negative-softcap: {<<: *tiny, param: {softcap: -1}, refused: softcap is -1}
    dropout: {<<: *tiny, param: {dropout_prob: 0.1}, refused: does not apply dropout}
    bad-length: {sweep: {N: [-1, 6, 2147483647]}, <<: *tiny, seqlens_k: "int32[2] values(5,N)", refused: length}
    bad-page: {sweep: {N: [-1, 2]}, <<: *tiny, seqlens_k: "int32[2] values(5,5)", page_table: "int32[2,1] values(0,N)", refused: page_table}

MultiHeadAttnForward:
  cases:
    deduced: {<<: *layer_tiny, qkvo_weight_bias: "float32[1,20480] normal(0,0.14)", param: {<<: *layer, need_weights: true, add_zero_attn: true, training: false}, out: "float32[2,3,64]", attn_weight: "float32[4,3,6]", mask_reservespace: "uint8[0]", othr_reservespace: "float32[0]"}
    plain: {<<: *layer_inputs, param: *layer, available: [fused, proxy]}
    half: {<<: *layer_inputs, sweep: {T TOL: [[float16, 0.0078], [bfloat16, 0.0625]], M: [NO_MASK, DEFAULT_MASK], R: [false, true]}, param: {<<: [*layer, *biases], attn_mask_type: M, training: R}, qkvo_weight_bias: "T[20800] normal(0,0.14)", available: [fused, cudnn, proxy]}
    weights: {<<: *layer_inputs, param: {<<: *layer, need_weights: true, attn_mask_type: DEFAULT_MASK}, available: [proxy], unavailable: {fused: need_weights, cudnn: need_weights}}
    mask-2d: {<<: *layer_inputs, param: {<<: *layer, attn_mask_type: USER_DEFINED_MASK, tensor_combination_type: ONLY_MASK}, attn_mask: "T[140,200] hide(0.2)", available: [fused, proxy], unavailable: {cudnn: USER_DEFINED_MASK}}
    mask-3d: {<<: *layer_inputs, param: {<<: *layer, attn_mask_type: USER_DEFINED_MASK, tensor_combination_type: ALL, add_zero_attn: true}, attn_mask: "float32[4,140,202] hide(0.2)", bias_k: "T[1,1,64]", bias_v: "T[1,1,128]", available: [fused, proxy]}
    mask-windows: {<<: *layer_inputs, param: {<<: [*layer, *biases], attn_mask_type: CUDNN_STYLE_MASK, tensor_combination_type: ONLY_MASK, reslink: true}, qkvo_weight_bias: "T[20800] normal(0,0.14)", attn_mask: "int32[284] integers(0,140)", available: [fused, proxy], unavailable: {cudnn: CUDNN_STYLE_MASK}}
    mask-windows-appended: {<<: *layer_inputs, param: {<<: *layer, attn_mask_type: CUDNN_STYLE_MASK, tensor_combination_type: ALL, need_weights: true}, attn_mask: "int32[284] integers(0,140)", bias_k: "T[1,1,64]", bias_v: "T[1,1,128]", available: [proxy]}
    causal-appended: {<<: *layer_inputs, param: {<<: *layer, attn_mask_type: DEFAULT_MASK, add_zero_attn: true}, available: [proxy], unavailable: {fused: add_zero_attn}}
    time-major: {<<: *layer_inputs, param: {<<: *layer, input_order: 4, reslink: true}, available: [fused, proxy]}
    time-major-views: {<<: *layer_inputs, param: {<<: *layer, input_order: 3}, queries: "T[2,140,64] order(1,0,2)", out: "T[2,140,64] order(1,0,2)", available: [fused, proxy]}
    strided: {<<: *layer_inputs, param: *layer, keys: "T[2,200,48] order(2,1,0)", values: "T[2,200,40] strides(9000,41,1)", out: "T[2,140,64] strides(20000,130,2)", available: [fused, proxy]}
    no-projections: {sweep: *layer_dtypes, tolerance: TOL, param: {num_heads: 3, embedding_size: 32, k_size: 32, v_size: 16, sm_scaler: 0.2}, queries: "T[2,70,32]", keys: "T[2,150,32]", values: "T[2,150,16]", out: "T[2,70,48]", available: [fused, proxy]}
    dropout-off-in-inference: {<<: *layer_inputs, param: {<<: *layer, training: false, attn_prob: 0.5, out_prob: 0.5}, available: [fused, proxy]}
    empty: {sweep: {N L S: [[0, 3, 5], [2, 0, 5], [2, 3, 0]]}, param: {<<: [*layer, *biases]}, queries: "float32[N,L,64]", keys: "float32[N,S,48]", values: "float32[N,S,40]", qkvo_weight_bias: "float32[20800]", available: [fused, proxy]}

    sizes-unset: {<<: *layer_tiny, refused: embedding_size is 0}
    width: {<<: *layer_tiny, param: *layer, keys: "float32[2,5,64]", refused: "shape must be [2, 5, 48]"}
    weight-count: {<<: *layer_tiny, param: {<<: *layer, obias: true}, refused: must have 20544 elements}
    heads-do-not-divide: {<<: *layer_tiny, param: {<<: *layer, num_heads: 3}, refused: multiple of num_heads}
    head-widths: {<<: *layer_tiny, param: {<<: *layer, kproj_size: 32}, refused: must make them equal}
    bias-without-projection: {<<: *layer_tiny, param: {<<: *layer, oproj_size: 0, obias: true}, refused: needs its projection}
    reslink-width: {<<: *layer_tiny, param: {<<: *layer, oproj_size: 32, reslink: true}, refused: reslink}
    mask-missing: {<<: *layer_tiny, param: {<<: *layer, attn_mask_type: USER_DEFINED_MASK, tensor_combination_type: ONLY_MASK}, refused: attn_mask is absent}
    mask-undeclared: {<<: *layer_tiny, param: {<<: *layer, attn_mask_type: USER_DEFINED_MASK}, attn_mask: "float32[3,5]", refused: needs ONLY_MASK or ALL}
    mask-per-item: {<<: *layer_tiny, param: {<<: *layer, attn_mask_type: USER_DEFINED_MASK, tensor_combination_type: ONLY_MASK}, attn_mask: "float32[2,3,5]", refused: "[3, 5] or [4, 3, 5]"}
    mask-bad-length: {<<: *layer_tiny, param: {<<: *layer, attn_mask_type: CUDNN_STYLE_MASK, tensor_combination_type: ONLY_MASK}, attn_mask: "int32[10] values(0,0,0,5,5,5,3,3,5,6)", refused: len}
    bias-kv-undeclared: {<<: *layer_tiny, param: *layer, bias_k: "float32[1,1,64]", bias_v: "float32[1,1,128]", refused: ONLY_BIASKV}
    weights-unrequested: {<<: *layer_tiny, param: *layer, attn_weight: "float32[4,3,5]", refused: does not produce it}
    reserve-size: {<<: *layer_tiny, param: *layer, othr_reservespace: "float32[7]", refused: "othr_reservespace is float32[7]"}
    input-order: {<<: *layer_tiny, param: {<<: *layer, input_order: 6}, refused: from 0 to 5}
    probability: {<<: *layer_tiny, param: {<<: *layer, attn_prob: 1}, refused: below 1}

MatrixMul:
  cases:
    plain: {sweep: *floats, a: "T[70,130]", b: "T[130,90]", c: "T[70,90]", available: [cublaslt, simt]}
    transposed: {sweep: *floats, a: "T[3,72,136] order(0,2,1)", b: "T[3,136,88] order(0,2,1)", bias: "T[88]", available: [cublaslt, simt]}
    shared-b: {sweep: *floats, a: "T[3,5,40,64]", b: "T[64,32]", bias: "T[32]", available: [cublaslt, simt]}
    wide-result: {sweep: *half, a: "T[2,3,33,64]", b: "T[2,3,64,51]", c: float32, available: [cublaslt, simt]}
    long-sum: {a: "float32[4,20000]", b: "float32[20000,8]", available: [cublaslt, simt]}
    vectors: {sweep: {M K N: [[1, 7, 1], [5, 1, 3], [1, 9, 4], [3, 0, 4]]}, a: "float32[2,M,K]", b: "float32[2,K,N]", bias: "float32[N]", available: [simt]}
    misaligned: {a: "float16[9,7] alignment(2)", b: "float16[7,5] alignment(2)", bias: "float16[5] alignment(2)", c: "float16[9,5] strides(11,1) alignment(2)", available: [simt]}
    broadcast: {a: "float32[2,1,5,7]", b: "float32[3,7,4]", c: "float32[2,3,5,4]", available: [simt], unavailable: {cublaslt: batch axes}}
    any-strides: {a: "float32[5,7] strides(-20,2)", b: "float32[7,4] strides(0,3)", bias: "float32[4] strides(2)", c: "float32[5,4] order(1,0)", available: [simt]}
    inner-size: {a: "float32[2,3]", b: "float32[4,5]", refused: "[..., 3, N]"}
    batches: {a: "float32[2,2,3]", b: "float32[3,3,5]", refused: broadcast}

Relayout:
  cases:
    permute: {sweep: {T: [uint8, bool, float16, float32, int64, qint8(0.5)]}, src: "T[3,5,7,16] order(2,0,1,3)", dst: "T[3,5,7,16]", available: [strided]}
    transpose: {src: "float32[65,33]", dst: "float32[65,33] order(1,0)"}
    odd-runs: {src: "float16[4,7] alignment(2)", dst: "float16[4,7] strides(12,1)"}
    reversed-and-broadcast: {src: "int32[4,3,8] strides(-8,0,1)"}
    scalar: {src: "float32[]"}
    other-dtype: {src: "float32[2]", dst: "float16[2]", refused: dtype must be float32}

Add:
  cases:
    same: {sweep: *floats, a: "T[3,50,7]", b: "T[3,50,7] order(2,1,0)", available: [strided]}
    broadcast: {a: "float32[3,50,7]", b: "float32[50,1]"}
    shapes: {a: "float32[3]", b: "float32[2]", refused: broadcast}

Fill:
  cases:
    strided: {sweep: {<<: *floats, X: [0, 1.5, -.inf]}, param: {value: X}, dst: "T[3,9] strides(40,2)", available: [strided]}
    no-layout: {dst: float32, refused: dst is missing}

SoftmaxForward:
  cases:
    axes: {sweep: {<<: *floats, A: [0, 1, -1]}, param: {axis: A}, src: "T[3,70,45] normal(0,3) hide(0.1)", available: [warp_rows]}
    large: {src: "float32[2,5000] normal(1e4,2)", dst: "float32[2,5000] order(1,0)"}
    all-hidden: {src: "float32[2,5] constant(-inf)"}
    no-axis: {param: {axis: 2}, src: "float32[2,5]", refused: no axis 2}

AttnSoftmax:
  cases:
    chunk: {sweep: *floats, param: {causal: true, scale: 0.5, queries_before: 20, queries_after: 7}, scores: "float32[2,3,10,50]", weights: T, seqlens_q: "int32[2] values(37,25)", cu_seqlens_k: "int32[3] lengths(50,9)", available: [warp_rows]}
    appended: {param: {causal: true, alignment: TOP_LEFT, appended_keys: 2}, scores: "float32[2,3,10,12]", bias: "float16[10,12]", seqlens_k: "int32[2] values(10,0)", lse: null}
    half-scores: {scores: "float16[1,1,2,2]", refused: dtype must be float32}

SequenceGather:
  cases:
    padded: {param: {repeat_heads: 3}, src: "float16[3,9,2,5]", seqlens: "int32[3] values(9,0,4)", dst: "float16[3,9,6,5] order(0,2,1,3)", available: [rows]}
    packed: {param: {max_seqlen: 8}, src: "float32[14,2,40]", cu_seqlens: "int32[4] lengths(5,8,1)", dst: "float32[3,8,2,40]"}
    paged: {src: "qint8(0.1)[6,4,2,8]", seqlens: "int32[2] values(12,5)", page_table: "int32[2,3] permutation", dst: "bfloat16[2,12,2,8]"}
    too-long: {param: {max_seqlen: 4}, src: "float32[6,1,2]", cu_seqlens: "int32[3] lengths(1,5)", refused: length}

SequenceScatter:
  cases:
    packed: {src: "bfloat16[3,8,2,40] order(0,2,1,3)", cu_seqlens: "int32[4] lengths(5,8,0)", dst: "bfloat16[13,2,40]", available: [rows]}
    no-layout: {src: "float32[1,2,1,1]", cu_seqlens: "int32[2] lengths(2)", refused: dst is missing}
