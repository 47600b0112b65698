# What every operator must do. pytest runs each case on each algorithm and device. Format: docs/reference/testing.md.
version: 1

templates:
  - &half {T: [float16, bfloat16]}
  - &floats {T: [float32, float16, bfloat16]}
  - &all [wgmma, mma, cudnn, proxy]
  - &own [wgmma, mma, proxy]
  - &qkv {q: "bfloat16[2,150,4,64]", k: "bfloat16[2,300,2,64]", v: "bfloat16[2,300,2,64]"}
  - &packed {q: "bfloat16[400,4,64]", k: "bfloat16[400,2,64]", v: "bfloat16[400,2,64]"}
  - &tiny {q: "float16[2,3,4,8]", k: "float16[2,5,2,8]", v: "float16[2,5,2,8]"}
  - &functions {score_mod: capped_relative, mask_mod: documents}
  - &tables
    param: *functions
    table0: "float32[3,4] uniform(0.5,1.5)"
    table1: "float32[4,81]"
    table2: "int32[3] values(300,70,1000)"
    available: *own
  - &dense_functions {<<: *tables, q: "bfloat16[2,410,4,64]", k: "bfloat16[2,530,2,64]", v: "bfloat16[2,530,2,64]"}
  - &packed_functions
    <<: *tables
    q: "bfloat16[700,4,64]"
    k: "bfloat16[800,2,64]"
    v: "bfloat16[800,2,64]"
    cu_seqlens_q: "int32[4] values(3,403,690,690)"
    cu_seqlens_k: "int32[4] lengths(450,300,20)"
  - &paged_functions
    <<: *tables
    q: "bfloat16[3,150,4,64]"
    k: "bfloat16[84,16,2,64]"
    v: "bfloat16[84,16,2,64]"
    page_table: "int32[3,28] permutation"
    seqlens_k: "int32[3] values(440,135,0)"
  # Values with the keys' strides are a view of them.
  - &latents [latent, latent_mma]
  - &latent_pages
    k: "bfloat16[40,64,1,576]"
    v: "bfloat16[40,64,1,512] strides(36864,576,576,1)"
    page_table: "int32[4,10] permutation"
    seqlens_k: "int32[4] values(640,1,0,333)"
    gpu_only: true
    available: *latents
  - &latent_cache
    k_cache: "bfloat16[40,64,1,576]"
    v_cache: "bfloat16[40,64,1,512] strides(36864,576,576,1)"
    page_table: "int32[4,10] permutation"
    cache_seqlens: "int32[4] values(637,0,-1,319)"
    available: *latents
  - &dtables {dtable0: float32, dtable1: float32}
  - &layer
    num_heads: 2
    embedding_size: 64
    k_size: 48
    v_size: 40
    qproj_size: 64
    kproj_size: 64
    vproj_size: 128
    oproj_size: 64
    sm_scaler: 0.18
  - &biases {qbias: true, kbias: true, vbias: true, obias: true}
  # A 16-bit layer rounds Q, K, V and the context on the way, so it gets 8 units in the last place, not 4.
  - &layer_dtypes {T TOL: [[float32, 0], [float16, 0.0078], [bfloat16, 0.0625]]}
  - &layer_inputs
    sweep: *layer_dtypes
    tolerance: TOL
    queries: "T[2,140,64]"
    keys: "T[2,200,48]"
    values: "T[2,200,40]"
    qkvo_weight_bias: "T[20480] normal(0,0.14)"
  - &layer_tiny
    queries: "float32[2,3,64]"
    keys: "float32[2,5,48]"
    values: "float32[2,5,40]"
    qkvo_weight_bias: "float32[20480]"
  - &decoders [split_kv, proxy]
  - &matrix {<<: *floats, D: [32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256]}
  - &matrix_new
    k: "T[2,1,2,D]"
    v: "T[2,1,2,D]"
    q_bias: "T[4,D]"
    k_bias: "T[2,D]"
    v_bias: "T[2,D]"
    rotary_cos: "float32[288,12] uniform(-1,1)"
    rotary_sin: "float32[288,12] uniform(-1,1)"
  - &matrix_linear
    sweep: *matrix
    q: "T[2,1,4,D]"
    k_cache: "T[2,288,2,D]"
    v_cache: "T[2,288,2,D]"
    cache_seqlens: "int32[2] values(283,16)"
    available: *decoders
  - &matrix_paged
    <<: *matrix_linear
    k_cache: "T[36,16,2,D]"
    v_cache: "T[36,16,2,D]"
    page_table: "int32[2,18] permutation"
  - &linear
    q: "bfloat16[3,1,8,64]"
    k_cache: "bfloat16[3,640,2,64]"
    v_cache: "bfloat16[3,640,2,64]"
    cache_seqlens: "int32[3] values(600,0,47)"
    k: "bfloat16[3,1,2,64]"
    v: "bfloat16[3,1,2,64]"
    available: *decoders
  - &paged
    <<: *linear
    k_cache: "bfloat16[120,16,2,64]"
    v_cache: "bfloat16[120,16,2,64]"
    page_table: "int32[3,40] permutation"
  - &draft {q: "bfloat16[3,4,8,64]", k: "bfloat16[3,4,2,64]", v: "bfloat16[3,4,2,64]"}
  - &rotary {rotary_cos: "float32[640,32] uniform(-1,1)", rotary_sin: "float32[640,32] uniform(-1,1)"}
  - &step
    q: "float16[2,1,4,8]"
    k_cache: "float16[2,6,2,8]"
    v_cache: "float16[2,6,2,8]"
    cache_seqlens: "int32[2] values(5,2)"
    k: "float16[2,1,2,8]"
    v: "float16[2,1,2,8]"
  # A prompt, a draft, two single tokens, a sequence with no query, one with no key at all, and a chunk of a prompt.
  - &mix
    param: {causal: true}
    q: "bfloat16[120,8,64]"
    k: "bfloat16[60,16,2,64]"
    v: "bfloat16[60,16,2,64]"
    cu_seqlens_q: "int32[8] lengths(80,5,1,1,0,0,30)"
    seqlens_k: "int32[7] values(80,133,380,1,90,0,290)"
    page_table: "int32[7,24] integers(0,59)"
    available: [step, mma, proxy]
  - &fp8_pages {k: "qfloat8(0.5)[60,16,2,64] normal(0,40)", v: "qfloat8(2)[60,16,2,64] normal(0,40)"}
  - &token_scales {k_scale: "float32[60,16,2] uniform(0.02,0.08)", v_scale: "float32[60,16,2] uniform(0.001,0.02)"}
  - &prefixed
    <<: *mix
    q: "bfloat16[47,8,64]"
    cu_seqlens_q: "int32[6] lengths(1,1,5,0,40)"
    seqlens_k: "int32[5] values(331,500,345,0,512)"
    k: "bfloat16[20,64,2,64]"
    v: "bfloat16[20,64,2,64]"
    page_table: "int32[5,8] values(7,2,9,4,11,0,1,3,7,2,9,4,11,5,6,8,7,2,9,4,11,10,12,13,7,2,9,4,11,14,15,16,7,2,9,4,11,17,18,19)"
    shared_prefix: "int32[1] values(320)"
  - &tiny_pages
    <<: *tiny
    k: "qint8(1)[2,5,2,8]"
    seqlens_k: "int32[2] values(5,5)"
    page_table: "int32[2,1] values(0,1)"
  - &slots
    k_cache: "bfloat16[12,16,2,64]"
    v_cache: "bfloat16[12,16,2,64]"
    k: "bfloat16[7,2,64]"
    v: "bfloat16[7,2,64]"
    slots: "int64[7] values(191,0,-1,17,18,-1,100)"
    available: [slots]
  - &sides {out_a: "float16[5,2,8]", lse_a: "float32[2,5]", out_b: "float16[5,2,8]", lse_b: "float32[2,5]"}
  - &same {pad_h: 1, pad_w: 1}
  - &nhwc {format: NHWC, pad_h: 1, pad_w: 1}
  - &via [fallback_nchw_qs8, fallback_nhwc_qs8, simt]
  - &int8_nchw
    param: *same
    src: "qint8(0.02)[2,6,9,7]"
    filter: "qint8(0.01)[5,6,3,3]"
    bias: "qint32(0.0002)[1,5,1,1] integers(-20000,20000)"
    dst: "qint8(0.2)"
    available: *via
  - &int8_nhwc
    param: *nhwc
    src: "qint8(0.02)[3,9,11,32]"
    filter: "qint8(0.01)[80,3,3,32]"
    bias: "qint32(0.0002)[1,1,1,80] integers(-90000,90000)"
    dst: "qint8(0.4)"
    available: [wgmma, mma, dp4a, simt]
  - &float_conv {src: "float32[1,4,8,8]", filter: "float32[6,4,3,3]"}
  - &activations [IDENTITY, RELU, H_SWISH, SIGMOID]

FusedAttnForward:
  cases:
    # Shapes
    deduced:
      <<: *tiny
      v: "float16[2,5,2,16]"
      out: "float16[2,3,4,16]"
      lse: "float32[2,4,3]"
      reservespace: "uint8[0]"
      available: *all
    dense:
      sweep: {<<: *half, D: [32, 64, 128, 256], C: [false, true]}
      param: {causal: C}
      q: "T[2,397,2,D]"
      k: "T[2,397,2,D]"
      v: "T[2,397,2,D]"
      available: *all
    head-sizes:
      sweep: {D: [8, 24, 72, 80, 96, 136, 192, 248]}
      param: {causal: true}
      q: "bfloat16[1,150,2,D]"
      k: "bfloat16[1,210,1,D]"
      v: "bfloat16[1,210,1,D]"
      available: *own
    value-sizes:
      sweep: {D E: [[192, 128], [64, 256], [128, 40]]}
      q: "float16[1,140,2,D]"
      k: "float16[1,270,2,D]"
      v: "float16[1,270,2,E]"
      available: *own
    odd-head-sizes:
      sweep: {D: [1, 20, 584]}
      q: "float16[2,37,2,D]"
      k: "float16[2,70,1,D]"
      v: "float16[2,70,1,D]"
      available: [proxy]
      unavailable: {mma: head size, wgmma: head size}
    odd-heads:
      sweep: {T D E P: [[bfloat16, 36, 36, 0], [bfloat16, 20, 64, 0.2], [bfloat16, 64, 5, 0], [float32, 22, 5, 0]]}
      param: {causal: true, dropout_prob: P}
      q: "T[2,70,4,D]"
      k: "T[2,90,2,D]"
      v: "T[2,90,2,E]"
      seqlens_k: "int32[2] values(90,41)"
      available: [padded, proxy]
    odd-strides:
      <<: *qkv
      q: "bfloat16[2,150,4,64] order(3,0,1,2)"
      v: "bfloat16[2,300,2,64] alignment(2)"
      available: [padded, proxy]
    float32:
      sweep: {C: [false, true]}
      param: {causal: C}
      q: "float32[2,270,4,64]"
      k: "float32[2,301,2,64]"
      v: "float32[2,301,2,48]"
      available: [mma, proxy]
      unavailable: {wgmma: float32, cudnn: float32}
    float32-heads:
      sweep: {D E: [[4, 36], [128, 128], [256, 200]]}
      param: {causal: true}
      q: "float32[2,100,2,D]"
      k: "float32[2,130,1,D]"
      v: "float32[2,130,1,E] alignment(16)"
      seqlens_k: "int32[2] values(130,77)"
      available: [mma, proxy]
    float32-heads-512:
      param: {causal: true}
      q: "float32[2,100,2,512]"
      k: "float32[2,130,1,512]"
      v: "float32[2,130,1,512] alignment(16)"
      seqlens_k: "int32[2] values(130,77)"
      available: [mma, proxy]
      needs_shared_bytes: 166912  # an A100's
    wide-heads:
      sweep: {T D E: [[float16, 512, 512], [bfloat16, 264, 40], [bfloat16, 72, 392], [bfloat16, 576, 512]]}
      param: {causal: true}
      q: "T[2,100,2,D]"
      k: "T[2,130,1,D]"
      v: "T[2,130,1,E]"
      available: [mma, proxy]
    wide-dropout:
      param: {dropout_prob: 0.2, window_left: 70, softcap: 4}
      q: "bfloat16[180,2,320]"
      k: "bfloat16[200,2,320]"
      v: "bfloat16[200,2,320]"
      cu_seqlens_q: "int32[4] lengths(130,0,45)"
      cu_seqlens_k: "int32[4] lengths(140,9,45)"
      available: [mma, proxy]
    tile-edges:
      sweep: {S K: [[1, 1], [1, 129], [63, 64], [65, 127], [128, 128], [192, 257], [193, 1]]}
      q: "bfloat16[1,S,2,64]"
      k: "bfloat16[1,K,2,64]"
      v: "bfloat16[1,K,2,64]"
      available: *own
    one-query:
      sweep: {T D K: [[float16, 64, 1], [bfloat16, 128, 2500], [float32, 32, 300]]}
      param: {causal: true}
      q: "T[3,1,8,D]"
      k: "T[3,K,2,D] order(0,2,1,3)"
      v: "T[3,K,2,D] order(0,2,1,3)"
      available: [split_kv, proxy]
    one-query-rules:
      param: {window_left: 200, softcap: 8, scale: 0.2}
      q: "float16[3,1,6,64]"
      k: "float16[3,400,2,64]"
      v: "float16[3,400,2,96]"
      bias: "float16[1,6,1,400]"
      seqlens_k: "int32[3] values(400,0,133)"
      alibi_slopes: "float32[6] uniform(0,0.1)"
      sinks: "float32[6]"
      available: [split_kv, wgmma, mma, proxy]
    one-query-pages:
      param: {max_seqlen_k: 150}
      q: "bfloat16[2,1,4,64]"
      k: "qint8(0.015625)[20,16,2,64]"
      v: "qint8(0.02)[20,16,2,64]"
      page_table: "int32[2,10] permutation"
      seqlens_k: "int32[2] values(150,83)"
      available: [split_kv, mma, proxy]
    many-heads-one-query:
      sweep: {D H: [[64, 71], [128, 32], [256, 150]]}
      q: "bfloat16[3,1,H,D]"
      k: "bfloat16[270,16,1,D]"
      v: "bfloat16[270,16,1,D]"
      page_table: "int32[3,90] permutation"
      seqlens_k: "int32[3] values(1440,0,700)"
      sinks: "float32[H]"
      available: [split_kv, wgmma, mma, proxy]
    many-heads-one-query-dense:
      q: "float16[2,1,40,64]"
      k: "float16[2,3000,2,64] order(0,2,1,3)"
      v: "float16[2,3000,2,64] order(0,2,1,3)"
      available: [split_kv, wgmma, mma, proxy]
    many-parts:
      sweep: {S: [3, 300]}
      param: {causal: true}
      q: "float16[1,S,4,64]"
      k: "float16[1,9000,1,64]"
      v: "float16[1,9000,1,64]"
      available: *own
    one-query-top-left:
      param: {window_right: 20, alignment: TOP_LEFT}
      q: "float16[2,1,2,64]"
      k: "float16[2,90,2,64]"
      v: "float16[2,90,2,64]"
      available: *own
      unavailable: {split_kv: level with the last key}
    short-first-tile:
      sweep: {D: [64, 96, 128], S: [200, 270, 330, 400], C: [false, true]}
      param: {causal: C}
      q: "bfloat16[2,S,2,D]"
      k: "bfloat16[2,S,1,D]"
      v: "bfloat16[2,S,1,D]"
      available: *all
    many-tiles:
      sweep: {D C: [[32, false], [64, true], [256, true]]}
      param: {causal: C}
      q: "bfloat16[7,200,21,D]"
      k: "bfloat16[7,200,3,D]"
      v: "bfloat16[7,200,3,D]"
      available: *all
    many-tiles-ungrouped:
      param: {causal: true}
      q: "bfloat16[100,40,4,64]"
      k: "bfloat16[100,40,4,64]"
      v: "bfloat16[100,40,4,64]"
      available: *all
    long-keys: {sweep: *half, q: "T[1,70,2,128]", k: "T[1,4100,1,128]", v: "T[1,4100,1,128]", available: *all}
    grouped:
      sweep: {H G: [[14, 2], [12, 2], [32, 2], [3, 1]]}
      param: {causal: true}
      q: "bfloat16[1,140,H,64]"
      k: "bfloat16[1,140,G,64]"
      v: "bfloat16[1,140,G,64]"
      available: *all
    no-lse: {<<: *qkv, lse: null, available: *all}
    empty:
      sweep: {B S K: [[0, 5, 5], [2, 0, 5], [2, 5, 0]]}
      q: "bfloat16[B,S,2,64]"
      k: "bfloat16[B,K,2,64]"
      v: "bfloat16[B,K,2,64]"
      available: *own

    # Strides
    heads-outside:
      q: "bfloat16[2,150,4,64] order(0,2,1,3)"
      k: "bfloat16[2,300,2,64] order(0,2,1,3)"
      v: "bfloat16[2,300,2,64] order(0,2,1,3)"
      out: "bfloat16[2,150,4,64] order(0,2,1,3)"
      available: *all
    sequence-major:
      q: "bfloat16[2,150,4,64] order(1,0,2,3)"
      k: "bfloat16[2,300,2,64] order(1,0,2,3)"
      v: "bfloat16[2,300,2,64] order(1,0,2,3)"
      cu_seqlens_q: "int32[3] lengths(150,31)"
      cu_seqlens_k: "int32[3] lengths(129,300)"
      out: "bfloat16[2,150,4,64] order(1,0,2,3)"
      available: *own
    gaps:
      <<: *qkv
      q: "bfloat16[2,150,4,64] strides(50000,320,72,1) alignment(16)"
      out: "bfloat16[2,150,4,64] strides(50000,320,72,1) alignment(16)"
      lse: "float32[2,4,150] strides(3,1000,6) alignment(4)"
      available: *own
    shared-keys: {<<: *qkv, k: "bfloat16[2,300,2,64] strides(0,64,0,1)", available: *own}
    reversed:
      <<: *qkv
      k: "bfloat16[2,300,2,64] strides(38400,-128,64,1)"
      available: [mma, proxy]
      unavailable: {wgmma: negative stride}
    misaligned:
      <<: *qkv
      v: "bfloat16[2,300,2,64] alignment(2)"
      available: [proxy]
      unavailable: {mma: aligned, wgmma: aligned}
    channels-outside: {<<: *qkv, k: "bfloat16[2,300,2,64] order(0,2,3,1)", available: [proxy]}

    # Masks
    causal:
      sweep: {A: [BOTTOM_RIGHT, TOP_LEFT], S K: [[2, 5], [150, 420], [420, 150]]}
      param: {causal: true, alignment: A}
      q: "float16[2,S,2,64]"
      k: "float16[2,K,2,64]"
      v: "float16[2,K,2,64]"
      available: *own
    window:
      sweep: {D: [64, 128], L R: [[0, 0], [100, 0], [37, 200], [150, -1], [-1, 9]]}
      param: {window_left: L, window_right: R}
      q: "bfloat16[1,500,2,D]"
      k: "bfloat16[1,560,1,D]"
      v: "bfloat16[1,560,1,D]"
      available: *own
    window-causal:
      sweep: {D: [32, 64, 128, 256]}
      param: {causal: true, window_left: 130}
      q: "float16[1,600,2,D]"
      k: "float16[1,600,1,D]"
      v: "float16[1,600,1,D]"
      available: *all
    window-past-keys:
      param: {window_left: 20, alignment: TOP_LEFT}
      q: "bfloat16[1,400,2,64]"
      k: "bfloat16[1,90,2,64]"
      v: "bfloat16[1,90,2,64]"
      available: *own
    window-huge: {<<: *qkv, param: {window_left: 2147483647, window_right: 2147483647}, available: *own}
    key-windows:
      <<: *qkv
      key_windows: "int32[2,150] integers(-20,330)"
      seqlens_k: "int32[2] values(300,140)"
      available: *own
    windows-by-sequence:
      <<: *qkv
      key_windows: "int32[2,2,150] integers(-20,330) order(1,2,0)"
      seqlens_k: "int32[2] values(300,140)"
      available: *own
    windows-by-sequence-packed:
      <<: *packed
      key_windows: "int32[2,3,270] integers(-20,280)"
      cu_seqlens_q: "int32[4] lengths(130,0,260)"
      cu_seqlens_k: "int32[4] lengths(140,5,255)"
      available: *own
    windows-by-token:
      sweep: {M: [null, 260]}
      <<: *packed
      param: {max_seqlen_q: M}
      key_windows: "int32[2,400] integers(-20,280)"
      cu_seqlens_q: "int32[4] values(4,134,134,394)"
      cu_seqlens_k: "int32[4] lengths(140,5,255)"
      available: *own
    windows-by-token-paged:
      q: "bfloat16[200,4,64]"
      k: "bfloat16[40,16,2,64]"
      v: "bfloat16[40,16,2,64]"
      page_table: "int32[2,20] permutation"
      seqlens_k: "int32[2] values(310,170)"
      cu_seqlens_q: "int32[3] lengths(30,170)"
      key_windows: "int32[2,200] integers(0,320) order(1,0)"
      available: *own
    windows-by-position-packed:
      <<: *packed
      key_windows: "int32[2,270] integers(-20,280)"
      cu_seqlens_q: "int32[3] lengths(130,270)"
      cu_seqlens_k: "int32[3] lengths(140,255)"
      available: *own
    windows-by-another-batch: {<<: *tiny, key_windows: "int32[2,3,3]", refused: "must be [2, 3] or [2, 2, 3]"}

    # Score and mask functions. Most cases share one pair, since each pair is compiled anew.
    function-dense: *dense_functions
    function-head-size:
      sweep: {T D: [[float16, 128], [bfloat16, 256]]}
      <<: *tables
      q: "T[1,390,2,D]"
      k: "T[1,450,1,D]"
      v: "T[1,450,1,D]"
    function-band:
      sweep: {A: [BOTTOM_RIGHT, TOP_LEFT]}
      <<: *dense_functions
      param: {<<: *functions, causal: true, window_left: 200, alignment: A}
    function-padded:
      <<: *dense_functions
      param: {<<: *functions, softcap: 5}
      seqlens_q: "int32[2] values(385,90)"
      seqlens_k: "int32[2] values(290,530)"
      alibi_slopes: "float32[4] uniform(0,0.02)"
      sinks: "float32[4]"
      key_windows: "int32[2,2,410] integers(0,530)"
    function-packed: *packed_functions
    function-paged: *paged_functions
    function-one-query:
      <<: *tables
      q: "bfloat16[3,1,4,64]"
      k: "bfloat16[3,1100,2,64]"
      v: "bfloat16[3,1100,2,64]"
    function-one-query-paged: {<<: *paged_functions, q: "bfloat16[3,1,4,64]"}
    function-everything:
      <<: *dense_functions
      param: {<<: *functions, causal: true, dropout_prob: 0.2}
      bias: "bfloat16[410,530] normal(0,0.5)"
      sinks: "float32[4]"
    function-score-alone:
      <<: *qkv
      param: {score_mod: distance}
      table0: "float32[4] uniform(0,0.05)"
      available: *own
    function-mask-alone:
      <<: *dense_functions
      param: {mask_mod: stripes}
      table0: null
      table1: null
      table2: null
    function-mask-by-head:
      <<: *dense_functions
      param: {mask_mod: prefix}
      table0: "int64[4] values(0,140,300,600) strides(3)"
      table1: null
      table2: null
    function-float32:
      <<: *tables
      param: {<<: *functions, causal: true}
      q: "float32[3,140,4,24]"
      k: "float32[3,170,2,24]"
      v: "float32[3,170,2,24]"
      bias: "bool[140,170] bernoulli(0.8)"
      available: [mma, proxy]
    function-without-table: {<<: *tiny, param: {score_mod: distance}, refused: "tables lacks 'slopes'"}
    function-extra-table: {<<: *tiny, param: {mask_mod: stripes}, table0: "int32[2]", refused: "table0 is int32[2]"}
    function-table-axes: {<<: *tiny, param: {score_mod: distance}, table0: "float32[4,2]", refused: slopes}
    function-block-mask-alone: {<<: *tiny, block_mask: "int32[8]", refused: needs the mask_mod}
    function-block-mask-size:
      <<: *tiny
      param: {mask_mod: stripes}
      block_mask: "int32[8]"
      refused: "from CreateBlockMask with batch=2, heads=4, queries=3, keys=5"

    # Lengths
    padded:
      sweep: {D: [32, 64, 128, 256], C: [false, true]}
      param: {causal: C}
      q: "float16[4,300,2,D]"
      k: "float16[4,300,1,D]"
      v: "float16[4,300,1,D]"
      seqlens_q: "int32[4] values(300,1,0,130)"
      seqlens_k: "int32[4] values(300,200,7,0)"
      available: *own
    padded-keys: {<<: *qkv, seqlens_k: "int32[2] strides(3) values(17,257)", available: *all}
    padded-queries: {<<: *qkv, param: {causal: true}, seqlens_q: "int32[2] values(17,150)", available: *all}
    packed:
      sweep: {D: [32, 64, 128, 256], C: [false, true]}
      param: {causal: C}
      q: "bfloat16[700,4,D]"
      k: "bfloat16[700,2,D]"
      v: "bfloat16[700,2,D]"
      cu_seqlens_q: "int32[6] lengths(1,129,0,400,170)"
      cu_seqlens_k: "int32[6] lengths(1,129,0,400,170)"
      available: *all
    packed-empty:
      sweep: {D: [64, 256], C: [false, true]}
      param: {causal: C}
      q: "float16[9,2,D]"
      k: "float16[10,2,D]"
      v: "float16[10,2,D]"
      cu_seqlens_q: "int32[4] lengths(0,9,0)"
      cu_seqlens_k: "int32[4] lengths(6,0,4)"
      available: *all
    packed-uneven:
      <<: *packed
      param: {causal: true, window_left: 70, max_seqlen_q: 260, max_seqlen_k: 300}
      cu_seqlens_q: "int32[4] lengths(40,260,100)"
      cu_seqlens_k: "int32[4] lengths(300,90,10)"
      available: *own
    packed-spare-tokens:
      <<: *packed
      cu_seqlens_q: "int32[3] values(7,150,290)"
      cu_seqlens_k: "int32[3] values(100,130,399)"
      available: *all
    packed-no-sequence:
      <<: *packed
      cu_seqlens_q: "int32[1] values(0)"
      cu_seqlens_k: "int32[1] values(0)"
      available: *own
    packed-many:
      <<: *packed
      param: {causal: true, max_seqlen_q: 200, max_seqlen_k: 200}
      cu_seqlens_q: &many "int32[71] lengths(3,0,9,1,2,0,0,7,5,1,3,0,9,1,2,0,0,7,5,1,3,0,9,1,2,0,0,7,5,1,0,0,0,0,0,0,0,\
        0,0,0,3,0,9,1,2,0,0,7,5,1,3,0,9,1,2,0,0,7,5,1,3,0,9,1,2,0,0,7,5,200)"
      cu_seqlens_k: *many
      available: *all
    packed-over-dense:
      <<: *qkv
      q: "bfloat16[200,4,64]"
      cu_seqlens_q: "int32[3] lengths(60,140)"
      param: {causal: true}
      available: *own
    packed-float32:
      param: {causal: true}
      q: "float32[502,2,24]"
      k: "float32[502,1,24]"
      v: "float32[502,1,24]"
      cu_seqlens_q: "int32[4] lengths(1,1,500)"
      cu_seqlens_k: "int32[4] lengths(1,1,500)"
      available: [mma, proxy]

    # Pages
    paged:
      sweep: {D: [72, 128], P N M: [[1, 300, 150], [16, 20, 10], [48, 8, 4]]}
      param: {causal: true}
      q: "bfloat16[2,70,14,D]"
      k: "bfloat16[N,P,2,D]"
      v: "bfloat16[N,P,2,D]"
      page_table: "int32[2,M] permutation"
      seqlens_k: "int32[2] values(150,83)"
      available: *own
    paged-tiles:
      sweep:
        D P N M:
          - [64, 1, 1200, 600]
          - [64, 24, 50, 25]
          - [96, 2, 600, 300]
          - [256, 7, 200, 100]
          - [128, 16, 80, 40]
          - [128, 320, 4, 2]
          - [192, 64, 20, 10]
          - [256, 256, 6, 3]
      param: {causal: true}
      q: "bfloat16[2,140,2,D]"
      k: "bfloat16[N,P,1,D]"
      v: "bfloat16[N,P,1,D]"
      page_table: "int32[2,M] permutation"
      seqlens_k: "int32[2] values(597,257)"
      available: *own
    paged-packed:
      sweep: *floats
      param: {causal: true, window_left: 50}
      q: "T[100,4,64]"
      k: "T[30,16,2,64] order(0,2,1,3)"
      v: "T[30,16,2,64] order(0,2,1,3)"
      cu_seqlens_q: "int32[4] lengths(1,99,0)"
      page_table: "int32[3,10] permutation"
      seqlens_k: "int32[3] values(33,160,5)"
      available: [proxy]
    paged-unused-entries:
      q: "float16[2,5,2,64]"
      k: "float16[3,8,2,64]"
      v: "float16[3,8,2,64]"
      page_table: "int32[2,3] values(2,0,-7,1,99999,-1)"
      seqlens_k: "int32[2] values(11,8)"
      available: *own
    paged-int8:
      param: {causal: true}
      q: "bfloat16[2,70,4,64]"
      k: "qint8(0.012)[20,16,2,64]"
      v: "qint8(0.02)[20,16,2,64]"
      page_table: "int32[2,10] permutation"
      seqlens_k: "int32[2] values(150,83)"
      lse: null
      available: [mma, proxy]
      unavailable: {wgmma: does not take}
    paged-fp8:
      q: "float16[2,70,4,64]"
      k: "qfloat8(0.5)[20,16,2,64] normal(0,2)"
      v: "qfloat8(4)[20,16,2,64] normal(0,0.05)"
      page_table: "int32[2,10] permutation"
      seqlens_k: "int32[2] values(150,83)"
      available: [mma, proxy]

    # Latent heads, wide heads and chosen slots
    latent:
      sweep: {Q H: [[1, 128], [2, 128], [1, 16], [3, 1], [5, 40]]}
      <<: *latent_pages
      param: {causal: true, scale: 0.07}
      q: "bfloat16[4,Q,H,576]"
    latent-long:
      gpu_only: true
      sweep: {H N: [[8, 5000], [128, 1300]]}
      q: "bfloat16[1,1,H,576]"
      k: "bfloat16[1,N,1,576]"
      v: "bfloat16[1,N,1,512] strides(0,576,576,1)"
      available: *latents
    latent-equal:
      gpu_only: true
      sweep: {B: [65, 90]}
      q: "bfloat16[B,1,128,576]"
      k: "bfloat16[40,64,1,576]"
      v: "bfloat16[40,64,1,512] strides(36864,576,576,1)"
      page_table: "int32[B,4] integers(0,39)"
      seqlens_k: "int32[B] constant(250)"
      available: *latents
    latent-many:
      gpu_only: true
      q: "bfloat16[300,1,4,576]"
      k: "bfloat16[40,64,1,576]"
      v: "bfloat16[40,64,1,512] strides(36864,576,576,1)"
      page_table: "int32[300,4] integers(0,39)"
      seqlens_k: "int32[300] integers(0,256)"
      available: *latents
    latent-pages:
      sweep: {T P N S: [[float16, 16, 20, 9216], [bfloat16, 1, 320, 576], [bfloat16, 50, 7, 28800]]}
      param: {causal: true}
      q: "T[2,2,24,576]"
      k: "T[30,P,1,576]"
      v: "T[30,P,1,512] strides(S,576,576,1)"
      page_table: "int32[2,N] integers(0,29)"
      seqlens_k: "int32[2] values(317,70)"
      available: *latents
    latent-step:
      <<: *latent_pages
      param: {causal: true}
      q: "bfloat16[90,16,576]"
      cu_seqlens_q: "int32[5] values(2,72,73,73,78)"
      sinks: "float32[16]"
    latent-draft:
      <<: *latent_pages
      q: "bfloat16[4,6,16,576]"
      seqlens_q: "int32[4] values(6,1,0,4)"
      draft_mask: "bool[4,6,6]"
    latent-rules:
      <<: *latent_pages
      param: {causal: true, window_left: 150, softcap: 3}
      q: "bfloat16[4,3,8,576]"
      bias: "bfloat16[4,8,3,640]"
      alibi_slopes: "float32[8] uniform(0,0.02)"
    latent-8-bit:
      sweep: {T K X: [[bfloat16, qfloat8(0.5), "normal(0,2)"], [float16, qint8(0.0078125), ""]]}
      <<: *latent_pages
      q: "T[4,2,40,576]"
      k: "K[40,64,1,576] X"
      v: "K[40,64,1,512] strides(36864,576,576,1)"
    latent-scales:
      sweep: {S: ["", "40,64,1"]}
      <<: *latent_pages
      q: "float16[4,1,16,576]"
      k: "qint8(1)[40,64,1,576]"
      v: "qint8(1)[40,64,1,512] strides(36864,576,576,1)"
      k_scale: "float32[S] uniform(0.0001,0.02)"
      v_scale: "float32[S] uniform(0.0001,0.02)"
    latent-narrow:
      q: "bfloat16[2,3,10,320]"
      k: "bfloat16[2,400,2,320]"
      v: "bfloat16[2,400,2,256] strides(256000,640,320,1)"
      available: *latents
    latent-wide-heads:
      sweep: {T D E: [[float16, 512, 512], [bfloat16, 264, 40], [bfloat16, 72, 392]]}
      param: {causal: true}
      q: "T[2,200,4,D]"
      k: "T[2,260,2,D]"
      v: "T[2,260,2,E]"
      available: *latents
    latent-wide-packed:
      q: "float16[400,2,512]"
      k: "float16[400,2,512]"
      v: "float16[400,2,512]"
      cu_seqlens_q: "int32[4] lengths(100,130,170)"
      cu_seqlens_k: "int32[4] lengths(170,130,100)"
      available: *latents
    slots-latent:
      sweep: {H: [5, 128]}
      param: {causal: true}
      q: "bfloat16[2,3,H,576]"
      k: "bfloat16[2,64,1,576]"
      v: "bfloat16[2,64,1,512] strides(36864,576,576,1)"
      key_slots: "int32[2,3,200] integers(-1,127)"
      max_logits: "float32[2,H,3]"
      available: [latent, latent_mma, simt]
    slots-packed:
      param: {softcap: 4}
      q: "float16[30,8,128]"
      k: "float16[7,2,128]"
      v: "float16[7,2,64]"
      cu_seqlens_q: "int32[3] values(1,9,27)"
      key_slots: "int32[30,2] integers(-1,1)"
      sinks: "float32[8]"
      available: [latent, latent_mma, simt]
    slots-8-bit:
      q: "bfloat16[3,2,8,128]"
      k: "qfloat8(1)[9,5,2,128]"
      v: "qint8(1)[9,5,2,128]"
      k_scale: "float32[2] uniform(0.5,1)"
      v_scale: "float32[9,5,2] uniform(0.001,0.02)"
      seqlens_q: "int32[3] values(2,0,1)"
      key_slots: "int32[3,2,700] integers(-1,44)"
      available: [latent, latent_mma, simt]
    slots-any-head:
      sweep: {T D: [[float32, 64], [float16, 3], [float32, 600]]}
      q: "T[2,3,4,D]"
      k: "T[5,4,2,D] order(3,0,1,2)"
      v: "T[5,4,2,D]"
      key_slots: "int32[2,3,9] integers(-1,19)"
      available: [simt]
    slots-none: {<<: *tiny, key_slots: "int32[2,3,0]", available: [latent, latent_mma, simt]}
    slots-outside:
      sweep: {N: [-2, 10]}
      <<: *tiny
      key_slots: "int32[2,3,1] values(0,1,2,3,N,9)"
      refused: key_slots
    slots-shape: {<<: *tiny, key_slots: "int32[2,4]", refused: the tokens of q}
    slots-window: {<<: *tiny, key_slots: "int32[2,3,1] constant(0)", param: {window_left: 2}, refused: no position}

    # Scores
    bias:
      sweep:
        B: ["2,4,150,300", "1,4,150,300", "2,1,1,300", "150,300", "150,1", ""]
        K: [POST_SCALE_BIAS, PRE_SCALE_BIAS]
      <<: *qkv
      param: {bias_type: K}
      bias: "bfloat16[B] normal(0,2)"
      available: *own
    bias-blocks:
      sweep: {D B: [[128, bfloat16], [128, float32], [192, bfloat16], [256, float32]]}
      q: "bfloat16[1,70,2,D]"
      k: "bfloat16[1,270,2,D]"
      v: "bfloat16[1,270,2,D]"
      bias: "B[2,70,270] normal(0,5)"
      available: *own
    # Rows of whole 16-byte words, which TMA reads.
    bias-staged:
      sweep:
        Q H D B: [
          [150, 4, 64, "2,4,150,312"], [410, 2, 64, "410,312"], [410, 2, 128, "2,1,410,312"], [70, 6, 96, "6,70,312"],
          [1, 8, 32, "2,8,1,312"], [3, 16, 32, "16,3,312"],
        ]
      q: "bfloat16[2,Q,H,D]"
      k: "bfloat16[2,312,2,D]"
      v: "bfloat16[2,312,2,D]"
      bias: "bfloat16[B] normal(0,2) hide(0.1)"
      available: *own
    bias-staged-copy:
      sweep: {X: ["", "strides(0,0,1,301)"]}
      q: "bfloat16[12,301,8,32]"
      k: "bfloat16[12,301,8,32]"
      v: "bfloat16[12,301,8,32]"
      bias: "bfloat16[1,8,301,301] X"
      available: *own
    bias-staged-padded:
      sweep: {K: [POST_SCALE_BIAS, PRE_SCALE_BIAS]}
      <<: *qkv
      param: {bias_type: K, causal: true, window_left: 140}
      bias: "float16[2,4,150,300] normal(0,2) strides(304,608,2432,1)"
      seqlens_q: "int32[2] values(150,37)"
      seqlens_k: "int32[2] values(171,300)"
      available: *own
    bias-staged-packed:
      <<: *packed
      cu_seqlens_q: "int32[4] lengths(100,130,170)"
      cu_seqlens_k: "int32[4] lengths(170,130,100)"
      bias: "bfloat16[3,4,180,176]"
      param: {max_seqlen_q: 170}
      available: *own
    bias-staged-listed:
      sweep: {P: [0, 0.2]}
      q: "bfloat16[2,410,4,64]"
      k: "bfloat16[2,536,2,64]"
      v: "bfloat16[2,536,2,64]"
      param: {mask_mod: stripes, dropout_prob: P}
      bias: "bfloat16[4,410,536]"
      available: *own
    bias-float32: {<<: *qkv, bias: "float32[4,150,300] order(2,1,0) hide(0.3)", param: {causal: true}, available: *own}
    bias-hides-rows: {<<: *qkv, bias: "bfloat16[2,4,150,1] hide(0.3)", available: *own}
    bias-lowest-float:
      <<: *tiny
      bias: "float32[3,5] values(0,-3.4e38,0,-3.4e38,0,-3.4e38,-3.4e38,-3.4e38,-3.4e38,-3.4e38,0,0,0,0,0)"
      lse: null
      available: *own
    bias-packed:
      <<: *packed
      cu_seqlens_q: "int32[4] lengths(100,130,170)"
      cu_seqlens_k: "int32[4] lengths(170,130,100)"
      bias: "bfloat16[3,1,180,171]"
      param: {max_seqlen_q: 170}
      available: *own
    boolean-mask:
      sweep: {B: ["2,1,150,300", "2,4,1,300", "4,150,1"]}
      <<: *qkv
      bias: "bool[B] bernoulli(0.7)"
      available: *own
    boolean-mask-capped:
      sweep: {K: [POST_SCALE_BIAS, PRE_SCALE_BIAS]}
      <<: *qkv
      param: {bias_type: K, softcap: 2}
      bias: "bool[150,300] bernoulli(0.5)"
      available: *own
    alibi:
      sweep: {B: ["4", "2,4"], C: [false, true]}
      <<: *qkv
      param: {causal: C}
      alibi_slopes: "float32[B] uniform(0.004,0.5)"
      available: *own
    softcap:
      sweep: {D: [64, 128, 256]}
      param: {softcap: 5, causal: true}
      q: "float16[1,200,2,D] normal(0,4)"
      k: "float16[1,200,2,D]"
      v: "float16[1,200,2,D]"
      available: *own
    softcap-huge:
      sweep: {<<: *floats, X: [50, 1e4, 3e38]}
      param: {softcap: X}
      q: "T[1,70,2,64]"
      k: "T[1,90,2,64]"
      v: "T[1,90,2,64]"
      available: [proxy]
    sinks:
      <<: *qkv
      param: {causal: true}
      sinks: "float32[4] values(-30,0,4,9)"
      seqlens_k: "int32[2] values(300,100)"
      available: *own
    scales: {sweep: {X: [0, -0.1, 0.4]}, <<: *qkv, param: {scale: X, causal: true}, available: *own}
    low-logits:
      sweep: {S: [1, 130]}
      param: {scale: 1}
      q: "bfloat16[1,S,2,64] constant(30)"
      k: "bfloat16[1,192,2,64] constant(-31.25)"
      v: "bfloat16[1,192,2,64]"
      available: *all
    everything:
      sweep: *floats
      param: {causal: true, window_left: 180, softcap: 8, bias_type: PRE_SCALE_BIAS, scale: 0.2}
      q: "T[3,200,6,40]"
      k: "T[3,280,2,40]"
      v: "T[3,280,2,96]"
      bias: "T[1,6,200,280]"
      seqlens_q: "int32[3] values(200,70,9)"
      seqlens_k: "int32[3] values(280,60,133)"
      alibi_slopes: "float32[6] uniform(0,0.1)"
      sinks: "float32[6]"
      available: [proxy]

    # Dropout
    dropout:
      sweep: {T D C: [[float16, 32, true], [bfloat16, 64, false], [float16, 128, true], [bfloat16, 256, false]]}
      param: {causal: C, dropout_prob: 0.2, seed: 7}
      q: "T[2,150,4,D]"
      k: "T[2,210,2,D]"
      v: "T[2,210,2,D]"
      reservespace: "uint8[16]"
      available: *own
      unavailable: {cudnn: dropout}
    dropout-packed:
      <<: *packed
      param: {dropout_prob: 0.5, window_left: 70, softcap: 9}
      cu_seqlens_q: "int32[4] lengths(40,260,100)"
      cu_seqlens_k: "int32[4] lengths(300,90,10)"
      rng_state: "int64[2] strides(3) values(-5,4294967296)"
      available: *own
    dropout-float32:
      param: {dropout_prob: 0.3, seed: 18446744073709551615}
      q: "float32[3,70,2,8]"
      k: "float32[3,45,1,8]"
      v: "float32[3,45,1,8]"
      sinks: "float32[2]"
      available: [mma, proxy]

    # The serving step
    freed-pages:
      param: {causal: true, window_left: 40}
      q: "bfloat16[3,30,4,64]"
      k: "bfloat16[10,16,2,64]"
      v: "bfloat16[10,16,2,64]"
      seqlens_q: "int32[3] values(30,9,0)"
      seqlens_k: "int32[3] values(157,70,100)"
      page_table: "int32[3,10] values(-1,-1,-1,-1,-1,3,9,1,7,5,2,4,6,8,0,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1)"
      available: [mma, proxy]
    step:
      sweep:
        T H G D P N:
          - [bfloat16, 2, 2, 64, 16, 24]
          - [float16, 8, 2, 128, 1, 380]
          - [bfloat16, 7, 1, 96, 24, 16]
          - [float16, 32, 1, 64, 256, 2]
          - [bfloat16, 4, 1, 256, 16, 24]
          - [bfloat16, 8, 2, 128, 256, 2]
      <<: *mix
      q: "T[120,H,D]"
      k: "T[40,P,G,D]"
      v: "T[40,P,G,D]"
      page_table: "int32[7,N] integers(0,39)"
    step-long:
      <<: *mix
      q: "bfloat16[24,4,64]"
      cu_seqlens_q: "int32[4] lengths(1,20,3)"
      seqlens_k: "int32[3] values(4000,2100,17)"
      page_table: "int32[3,250] integers(0,59)"
    step-rules:
      sweep: {W C: [[-1, 6], [0, 0], [100, 6]]}
      <<: *mix
      param: {causal: true, window_left: W, softcap: C}
      sinks: "float32[8] normal(2,2)"
    step-alibi: {<<: *mix, param: {}, alibi_slopes: "float32[7,8] uniform(0,0.02)"}
    step-freed-pages:
      <<: *mix
      param: {causal: true, window_left: 40}
      q: "bfloat16[39,8,64]"
      cu_seqlens_q: "int32[4] lengths(30,9,0)"
      seqlens_k: "int32[3] values(157,70,100)"
      page_table: "int32[3,10] values(-1,-1,-1,-1,-1,3,9,1,7,5,2,4,6,8,0,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1,-1)"
    step-fp8-pages: {<<: [*fp8_pages, *mix], param: {causal: true, scale: 0.006}}
    step-scales:
      sweep: {K X: [[qfloat8, 40], [qint8, 30]], S: ["", "2", "60,16,2"]}
      <<: *mix
      k: "K(0.5)[60,16,2,64] normal(0,X)"
      v: "K(2)[60,16,2,64] normal(0,X)"
      k_scale: "float32[S] uniform(0.02,0.08)"
      v_scale: "float32[S] uniform(0.001,0.02)"
    step-scales-sizes:
      sweep: {T D P N: [[float16, 128, 24, 16], [bfloat16, 96, 1, 380], [float16, 256, 256, 2]]}
      <<: *mix
      q: "T[120,7,D]"
      k: "qfloat8(1)[30,P,1,D] normal(0,40)"
      v: "qfloat8(1)[30,P,1,D] normal(0,40)"
      page_table: "int32[7,N] integers(0,29)"
      k_scale: "float32[30,P,1] uniform(0.01,0.04)"
      v_scale: "float32[30,P,1] uniform(0.001,0.04)"
    step-scales-mixed:
      <<: [*fp8_pages, *mix]
      param: {causal: true, window_left: 200, softcap: 10}
      v: "qint8(1)[60,16,2,64]"
      k_scale: "float32[60,16,2] order(2,0,1) uniform(0.02,0.08)"
      v_scale: "float32[2] strides(3) uniform(0.005,0.02)"
      sinks: "float32[8]"
      available: [mma, proxy]
      unavailable: {step: stored alike}
    step-scales-values-only:
      <<: *mix
      v: "qint8(1)[60,16,2,64]"
      v_scale: "float32[60,16,2] uniform(0.005,0.02)"
      available: [mma, proxy]
    step-scales-one-query:
      <<: [*fp8_pages, *token_scales, *mix]
      q: "bfloat16[7,1,8,64]"
      cu_seqlens_q: null
      available: [split_kv, mma, proxy]
    step-scales-float32: {<<: [*fp8_pages, *token_scales, *mix], q: "float32[120,2,64]", available: [mma, proxy]}
    step-fp8-queries:
      sweep: *half
      <<: [*fp8_pages, *token_scales, *mix]
      q: "qfloat8(0.03)[120,8,64] normal(0,30)"
      out: T
      available: [step, proxy]
    step-fp8-queries-plain-pages: {<<: *mix, q: "qfloat8(0.03)[120,8,64] normal(0,30)", available: [step, proxy]}
    step-draft:
      sweep: {N C: [[1, true], [5, false], [8, true]]}
      <<: *mix
      param: {causal: C}
      draft_mask: "bool[7,N,N]"
    step-draft-widest:
      <<: [*fp8_pages, *token_scales, *mix]
      param: {window_left: 50, softcap: 10}
      q: "bfloat16[170,4,64]"
      cu_seqlens_q: "int32[8] lengths(64,65,33,3,0,2,3)"
      draft_mask: "bool[7,64,64] order(0,2,1) bernoulli(0.3)"
      alibi_slopes: "float32[4] uniform(0,0.02)"
    step-draft-dense:
      sweep: *floats
      q: "T[2,6,4,64]"
      k: "T[2,130,2,64]"
      v: "T[2,130,2,64]"
      seqlens_k: "int32[2] values(130,6)"
      draft_mask: "bool[2,6,6]"
      available: [proxy]
    step-prefix: {sweep: {N: [0, 100, 320]}, <<: *prefixed, shared_prefix: "int32[1] values(N)"}
    step-prefix-large-pages:
      <<: *prefixed
      q: "float16[47,7,128]"
      k: "float16[7,256,1,128]"
      v: "float16[7,256,1,128]"
      seqlens_k: "int32[5] values(513,700,530,0,768)"
      page_table: "int32[5,3] values(3,1,0,3,1,2,3,1,4,3,1,5,3,1,6)"
      shared_prefix: "int32[1] values(512)"
    step-prefix-small-pages:
      sweep: {P N: [[1, 512], [16, 32], [24, 22]]}
      <<: *prefixed
      k: "bfloat16[90,P,2,64]"
      v: "bfloat16[90,P,2,64]"
      page_table: "int32[5,N] strides(0,1) integers(0,89)"
      shared_prefix: "int32[1] values(300)"
    step-prefix-window: {<<: *prefixed, param: {causal: true, window_left: 150}}
    step-everything:
      <<: *prefixed
      param: {softcap: 10}
      k: "qfloat8(0.5)[20,64,2,64] normal(0,40)"
      v: "qfloat8(2)[20,64,2,64] normal(0,40)"
      k_scale: "float32[20,64,2] uniform(0.02,0.08)"
      v_scale: "float32[20,64,2] uniform(0.001,0.02)"
      draft_mask: "bool[5,8,8]"
      sinks: "float32[8]"

    # Refused
    scale-unquantised: {<<: *tiny_pages, v_scale: "float32[]", refused: it is for a quantised cache}
    scale-shape: {<<: *tiny_pages, k_scale: "float32[4]", refused: "shape must be [] or [2] or [2, 5, 2]"}
    scale-dtype: {<<: *tiny_pages, k_scale: "float16[2]", refused: dtype must be float32}
    bad-scale:
      sweep: {X: [0, -1, inf, nan]}
      <<: *tiny_pages
      k_scale: "float32[2] values(1,X)"
      refused: k_scale
    fp8-queries-dense: {<<: *tiny, q: "qfloat8(1)[2,3,4,8]", refused: dtype must be float32 or float16 or bfloat16}
    fp8-queries-pages: {<<: *tiny_pages, q: "qfloat8(1)[2,3,4,8]", refused: its dtype must be bfloat16}
    draft-shape:
      sweep: {S: ["2,3,4", "1,3,3", "2,0,0", "2,65,65"]}
      <<: *tiny
      draft_mask: "bool[S]"
      refused: "[2, T, T]"
    draft-dtype: {<<: *tiny, draft_mask: "uint8[2,3,3]", refused: dtype must be bool}
    draft-top-left: {<<: *tiny, param: {alignment: TOP_LEFT}, draft_mask: "bool[2,3,3]", refused: BOTTOM_RIGHT}
    draft-window: {<<: *tiny, param: {window_right: 1}, draft_mask: "bool[2,3,3]", refused: no window_right}
    prefix-without-pages: {<<: *tiny, shared_prefix: "int32[1] values(0)", refused: it needs page_table}
    prefix-shape: {<<: *tiny_pages, shared_prefix: "int32[2] constant(0)", refused: "shape must be [1]"}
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
    lengths-twice:
      <<: *tiny
      seqlens_k: "int32[2] constant(5)"
      cu_seqlens_k: "int32[3] lengths(5,5)"
      refused: not both
    packed-without-lengths: {<<: *packed, refused: cu_seqlens_q is absent}
    pages-without-lengths: {<<: *tiny, page_table: "int32[2,1] permutation", refused: seqlens_k is absent}
    hint-under-dense: {<<: *tiny, param: {max_seqlen_q: 2}, refused: max_seqlen_q is 2}
    out-shape: {<<: *tiny, out: "float16[2,5,4,8]", refused: "shape must be [2, 3, 4, 8]"}
    out-broadcast: {<<: *tiny, out: "float16[2,3,4,8] strides(0,32,8,1)", refused: must not overlap}
    negative-softcap: {<<: *tiny, param: {softcap: -1}, refused: softcap is -1}
    certain-dropout: {<<: *tiny, param: {dropout_prob: 1}, refused: below 1}
    state-shape: {<<: *tiny, param: {dropout_prob: 0.1}, rng_state: "int64[3]", refused: "shape must be [2]"}
    bad-length: {sweep: {N: [-1, 6, 2147483647]}, <<: *tiny, seqlens_k: "int32[2] values(5,N)", refused: length}
    bad-page:
      sweep: {N: [-1, 2]}
      <<: *tiny
      seqlens_k: "int32[2] values(5,5)"
      page_table: "int32[2,1] values(0,N)"
      refused: page_table

FusedAttnBackward:
  # Equal keys make dq cancel to zero; tests/test_backward_pitfalls.py has low logits with keys that differ.
  forward_cases:
    except: [low-logits, no-lse, step, latent, slots, function-dense, function-packed, function-paged, function-float32]
    gpu_only: [
      dense, head-sizes, value-sizes, many-tiles, long-keys, grouped, window-64, window-128, window-causal, padded-32,
      padded-128, padded-256, packed-32, packed-64, packed-128, packed-256, paged-128, paged-tiles, bias-2, bias-1,
      bias-blocks, bias-staged, bias-staged-copy, bias-staged-listed,
      float32-heads, wide, dropout-bfloat16, function-head-size, function-band,
    ]
    available: *own
  cases:
    odd-outputs:
      q: "float16[2,70,4,36]"
      k: "float16[2,90,2,36]"
      v: "float16[2,90,2,64]"
      dv: "float16[2,90,2,64] alignment(2)"
      available: [padded, proxy]
    plain:
      sweep: {T D C: [[float16, 64, false], [bfloat16, 128, true]]}
      param: {causal: C}
      q: "T[2,256,4,D]"
      k: "T[2,256,2,D]"
      v: "T[2,256,2,D]"
      dq: "T[2,256,4,D]"
      dk: "T[2,256,2,D]"
      dv: "T[2,256,2,D]"
      available: *own
    strided-gradients:
      <<: *qkv
      diff: "bfloat16[2,150,4,64] order(0,2,1,3)"
      dq: "bfloat16[2,150,4,64] strides(50000,320,72,1) alignment(16)"
      dk: "bfloat16[2,300,2,64] order(1,0,2,3)"
      dv: "bfloat16[2,300,2,64] order(2,0,1,3)"
      available: *own
    awkward-diff:
      sweep: {X: ["strides(0,0,0,0)", "order(3,2,1,0)", "alignment(2)"]}
      <<: *qkv
      diff: "bfloat16[2,150,4,64] X"
      available: *own
    only-dq: {<<: *qkv, dk: null, dv: null, available: *own, unavailable: {cudnn: unwanted}}
    only-dk: {<<: *qkv, dq: null, dv: null, available: *own}
    only-dv: {<<: *qkv, dq: null, dk: null, bias: "bfloat16[300]", available: *own}
    dlse:
      <<: *qkv
      param: {causal: true}
      dlse: "float32[2,4,150] order(2,0,1)"
      seqlens_q: "int32[2] values(150,31)"
      sinks: "float32[4]"
      available: *own
      unavailable: {cudnn: does not take}
    many-queries:
      sweep: {T H C: [[float16, 16, false], [bfloat16, 32, true]]}
      param: {causal: C}
      q: "T[1,270,H,128]"
      k: "T[1,300,1,128]"
      v: "T[1,300,1,128]"
      available: *own
    no-heads: {q: "float16[2,5,0,64]", k: "float16[2,5,1,64]", v: "float16[2,5,1,64]", available: [proxy]}
    int8-large-logits:
      q: "bfloat16[1,70,2,64] normal(2,1)"
      k: "qint8(0.0317)[10,16,2,64] integers(60,127)"
      v: "qint8(0.02)[10,16,2,64]"
      page_table: "int32[1,10] permutation"
      seqlens_k: "int32[1] values(150)"
      dq: null
      dk: null
      available: [mma, proxy]
    shared-pages:
      q: "float16[3,20,2,64]"
      k: "float16[4,8,2,64]"
      v: "float16[4,8,2,64]"
      page_table: "int32[3,2] values(2,0,2,1,2,2)"
      seqlens_k: "int32[3] values(11,16,13)"
      available: *own
    dbias:
      sweep:
        B K:
          - ["2,4,150,300", POST_SCALE_BIAS]
          - ["1,4,150,300", PRE_SCALE_BIAS]
          - ["2,1,1,300", POST_SCALE_BIAS]
          - ["150,300", POST_SCALE_BIAS]
          - ["300", PRE_SCALE_BIAS]
      <<: *qkv
      param: {bias_type: K, need_dbias: true}
      bias: "bfloat16[B] normal(0,2)"
      available: *own
    dbias-of-rows:
      sweep: {B: ["150,1", ""]}
      <<: *qkv
      param: {need_dbias: true}
      bias: "float32[B]"
      sinks: "float32[4] constant(6)"
      available: *own
    dbias-alone:
      <<: *qkv
      param: {need_dbias: true, causal: true}
      bias: "float32[4,150,300] hide(0.3)"
      dq: null
      dk: null
      dv: null
      dbias: "float32[4,150,300] order(2,1,0)"
      available: *own
    dbias-packed:
      <<: *packed
      param: {need_dbias: true, max_seqlen_q: 170}
      cu_seqlens_q: "int32[4] lengths(100,130,170)"
      cu_seqlens_k: "int32[4] lengths(170,130,100)"
      bias: "bfloat16[1,180,171]"
      available: *own
    dbias-paged:
      param: {need_dbias: true, max_seqlen_k: 13}
      q: "float16[2,5,2,64]"
      k: "float16[4,8,2,64]"
      v: "float16[4,8,2,64]"
      page_table: "int32[2,2] permutation"
      seqlens_k: "int32[2] values(11,8)"
      bias: "float16[2,5,16]"
      available: *own
    dbias-everything:
      sweep:
        T K E:
          - [float32, PRE_SCALE_BIAS, 96]
          - [float16, POST_SCALE_BIAS, 96]
          - [bfloat16, PRE_SCALE_BIAS, 256]
          - [float16, POST_SCALE_BIAS, 512]
      param: {need_dbias: true, causal: true, window_left: 80, softcap: 3, bias_type: K, dropout_prob: 0.1}
      q: "T[3,100,4,E]"
      k: "T[3,140,2,E]"
      v: "T[3,140,2,E]"
      bias: "T[4,100,140]"
      seqlens_q: "int32[3] values(100,70,9)"
      seqlens_k: "int32[3] values(140,60,133)"
      alibi_slopes: "float32[4] uniform(0,0.1)"
      sinks: "float32[4]"
      dlse: "float32[3,4,100]"
      available: [mma, proxy]

    # The gradients of tables
    function-dense: {<<: [*dense_functions, *dtables], dlse: "float32[2,4,410]"}
    function-packed: {<<: [*packed_functions, *dtables]}
    function-paged: {<<: [*paged_functions, *dtables]}
    function-one-gradient: {<<: *dense_functions, dq: null, dk: null, dv: null, dtable1: "float32[4,81] order(1,0)"}
    function-float32:
      <<: [*tables, *dtables]
      param: {<<: *functions, causal: true, softcap: 5, need_dbias: true, dropout_prob: 0.2}
      q: "float32[3,140,4,24]"
      k: "float32[3,170,2,24]"
      v: "float32[3,170,2,24]"
      bias: "float32[140,170] normal(0,0.5)"
      sinks: "float32[4]"
      available: [mma, proxy]
    function-wide:
      <<: [*tables, *dtables]
      q: "bfloat16[2,140,4,320]"
      k: "bfloat16[2,170,2,320]"
      v: "bfloat16[2,170,2,320]"
      available: [mma, proxy]

    # Refused
    without-lse:
      <<: &tiny_backward {<<: *tiny, diff: "float16[2,3,4,8]", out: "float16[2,3,4,8]", lse: "float32[2,4,3]"}
      lse: null
      refused: must keep it for training
    diff-shape: {<<: *tiny_backward, diff: "float16[2,5,4,8]", refused: "[2, 3, 4, 8]"}
    diff-dtype: {<<: *tiny_backward, diff: "float32[2,3,4,8]", refused: dtype must be float16}
    fp8-queries: {<<: *tiny_backward, q: "qfloat8(1)[2,3,4,8]", refused: dtype must be float32 or float16 or bfloat16}
    without-reserve: {<<: *tiny_backward, param: {dropout_prob: 0.1}, refused: reservespace is absent}
    reserve-size:
      <<: *tiny_backward
      param: {dropout_prob: 0.1}
      reservespace: "uint8[32]"
      refused: "reservespace is uint8[32]"
    forgotten-dropout: {<<: *tiny_backward, reservespace: "uint8[16]", refused: dropout_prob}
    dbias-of-a-mask: {<<: *tiny_backward, param: {need_dbias: true}, bias: "bool[3,5]", refused: needs a float one}
    function-gradient-of-a-mask:
      <<: *tiny_backward
      param: {mask_mod: prefix}
      table0: "float32[4]"
      dtable0: float32
      refused: only mask_mod reads
    dbias-unrequested: {<<: *tiny_backward, bias: "float16[3,5]", dbias: "float16[3,5]", refused: does not produce it}
    bad-length: {<<: *tiny_backward, seqlens_k: "int32[2] values(5,6)", refused: length}

AttnWeights:
  cases:
    plain:
      sweep: {T D K: [[float16, 64, 256], [bfloat16, 128, 197], [float16, 256, 72], [bfloat16, 24, 1]]}
      q: "T[2,130,4,D]"
      k: "T[2,K,2,D]"
      weights: "T[2,4,130,K]"
      available: [mma, proxy]
    band:
      param: {causal: true, window_left: 70}
      q: "float16[1,300,2,64]"
      k: "float16[1,264,2,64]"
      available: [mma, proxy]
    strided:
      q: "float16[2,70,2,64]"
      k: "float16[2,80,2,64]"
      weights: "float16[2,2,70,80] order(3,0,2,1)"
      available: [mma, proxy]
    lowest-float:
      q: "float16[2,3,4,8]"
      k: "float16[2,5,2,8]"
      bias: "float32[3,1] values(0,-3.4e38,0)"
      available: [mma, proxy]
    everything:
      sweep: *floats
      param: {softcap: 4, dropout_prob: 0.3}
      q: "T[3,100,2,40]"
      k: "T[3,144,1,40]"
      bias: "float32[2,100,144] hide(0.2)"
      seqlens_q: "int32[3] values(100,9,70)"
      seqlens_k: "int32[3] values(144,0,61)"
      alibi_slopes: "float32[2] uniform(0,0.1)"
      sinks: "float32[2]"
      rng_state: "int64[2] values(4,5)"
      key_windows: "int32[2,100] integers(0,144)"
      available: [proxy]
    function:
      <<: *tables
      q: "bfloat16[2,100,4,64]"
      k: "bfloat16[2,144,2,64]"
      key_windows: "int32[2,2,100] integers(0,144)"
      available: [proxy]
    packed: {q: "float16[3,4,8]", k: "float16[5,4,8]", refused: "[batch, tokens, heads, head_size]"}
    without-state:
      param: {dropout_prob: 0.1}
      q: "float16[2,3,4,8]"
      k: "float16[2,5,2,8]"
      refused: rng_state is absent

DecodeAttn:
  cases:
    # Every head size and dtype
    self-linear: {<<: [*matrix_linear, *matrix_new]}
    self-paged: {<<: [*matrix_paged, *matrix_new]}
    cross-linear: {<<: *matrix_linear, param: {causal: false}}
    cross-paged: {<<: *matrix_paged, param: {causal: false}}

    # Latent heads, wide heads and chosen slots
    latent: {<<: *latent_cache, q: "bfloat16[4,2,128,576]"}
    latent-append: {<<: *latent_cache, q: "bfloat16[4,3,16,576]", k: "bfloat16[4,3,1,576]"}
    latent-rotated:
      <<: *latent_cache
      q: "bfloat16[4,1,16,576]"
      k: "bfloat16[4,1,1,576]"
      rotary_cos: "float32[640,32]"
      rotary_sin: "float32[640,32]"
    latent-scales:
      <<: *latent_cache
      q: "float16[4,1,16,576]"
      k: "float16[4,1,1,576]"
      k_cache: "qint8(1)[40,64,1,576]"
      v_cache: "qint8(1)[40,64,1,512] strides(36864,576,576,1)"
      k_scale: "float32[40,64,1] uniform(0.0001,0.02)"
      v_scale: "float32[40,64,1] uniform(0.0001,0.02)"
    latent-narrow:
      q: "float16[2,1,8,96]"
      k_cache: "float16[2,100,1,96]"
      v_cache: "float16[2,100,1,64] strides(9600,96,96,1)"
      cache_seqlens: "int32[2] values(99,3)"
      k: "float16[2,1,1,96]"
      available: [wgmma, proxy]
      unavailable: {split_kv: k without v}
    latent-wide-heads:
      param: {window_left: 100}
      q: "float16[2,2,8,512]"
      k_cache: "float16[2,300,2,512]"
      v_cache: "float16[2,300,2,512]"
      cache_seqlens: "int32[2] values(298,9)"
      k: "float16[2,2,2,512]"
      v: "float16[2,2,2,512]"
      available: *latents
    latent-linear-8-bit:
      q: "bfloat16[2,1,16,576]"
      k_cache: "qfloat8(0.5)[2,300,1,576] normal(0,2)"
      v_cache: "qfloat8(0.5)[2,300,1,512] strides(172800,576,576,1)"
      cache_seqlens: "int32[2] values(299,9)"
      k: "bfloat16[2,1,1,576]"
      available: *latents
    latent-needs-a-view: {<<: *step, v: null, refused: view of k_cache}
    slots-append:
      <<: *latent_cache
      q: "bfloat16[4,1,16,576]"
      k: "bfloat16[4,1,1,576]"
      key_slots: "int32[4,1,900] integers(-1,2559)"
      available: [latent, latent_mma, simt]
    slots-pool:
      sweep: {T: [float16, float32]}
      q: "T[3,2,8,128]"
      k_cache: "T[9,5,2,128]"
      v_cache: "T[9,5,2,128]"
      cache_seqlens: "int32[3] values(4000,0,-1)"
      key_slots: "int32[3,2,70] integers(-1,44)"
      available: [simt]

    # Shapes
    deduced:
      <<: *step
      v_cache: "float16[2,6,2,16]"
      v: "float16[2,1,2,16]"
      out: "float16[2,1,4,16]"
      lse: "float32[2,4,1]"
      available: *decoders
    plain-linear: {<<: [*linear, *rotary], available: [split_kv, cudnn, proxy]}
    plain-paged: {<<: [*paged, *rotary], lse: null, available: [split_kv, cudnn, proxy]}
    other-sizes:
      sweep: {T D E: [[float16, 8, 8], [bfloat16, 72, 72], [float32, 24, 40], [float16, 192, 128], [bfloat16, 40, 248]]}
      q: "T[2,1,8,D]"
      k_cache: "T[2,300,4,D]"
      v_cache: "T[2,300,4,E]"
      cache_seqlens: "int32[2] values(299,9)"
      k: "T[2,1,4,D]"
      v: "T[2,1,4,E]"
      available: *decoders
    odd-sizes:
      sweep: {D: [3, 20, 264]}
      q: "float16[2,1,4,D]"
      k_cache: "float16[2,40,2,D]"
      v_cache: "float16[2,40,2,D]"
      cache_seqlens: "int32[2] values(39,9)"
      k: "float16[2,1,2,D]"
      v: "float16[2,1,2,D]"
      rotary_cos: "float16[40,1]"
      rotary_sin: "float16[40,1]"
      available: [proxy]
      unavailable: {split_kv: head size}
    adjacent-heads:
      sweep:
        T K D G:
          - [bfloat16, bfloat16, 80, 8]
          - [bfloat16, bfloat16, 72, 16]
          - [float16, qint8(0.02), 80, 8]
          - [float32, float32, 8, 4]
          - [float32, qfloat8(0.02), 48, 8]
      q: "T[2,1,16,D]"
      k_cache: "K[38,16,G,D]"
      v_cache: "K[38,16,G,D]"
      page_table: "int32[2,19] permutation"
      cache_seqlens: "int32[2] values(290,15)"
      k: "T[2,1,G,D]"
      v: "T[2,1,G,D]"
      available: *decoders
    grouped:
      sweep:
        T H G:
          - [bfloat16, 14, 2]
          - [bfloat16, 12, 2]
          - [bfloat16, 32, 2]
          - [bfloat16, 71, 1]
          - [bfloat16, 3, 3]
          - [float32, 20, 1]
          - [bfloat16, 150, 150]
      q: "T[2,1,H,64]"
      k_cache: "T[2,280,G,64]"
      v_cache: "T[2,280,G,64]"
      cache_seqlens: "int32[2] values(279,30)"
      k: "T[2,1,G,64]"
      v: "T[2,1,G,64]"
      available: *decoders
    wide-groups:
      sweep: {S H: [[1, 80], [4, 16]]}
      param: {softcap: 12}
      q: "bfloat16[3,S,H,128]"
      k_cache: "bfloat16[450,16,2,128]"
      v_cache: "bfloat16[450,16,2,128]"
      page_table: "int32[3,150] permutation"
      cache_seqlens: "int32[3] values(2400,-1,2)"
      alibi_slopes: "float32[H] uniform(0,0.01)"
      sinks: "float32[H]"
      available: [wgmma, split_kv, proxy]
    page-sizes:
      sweep: {P N M: [[1, 900, 300], [8, 120, 40], [48, 21, 7], [512, 3, 1]]}
      q: "bfloat16[3,1,14,72]"
      k_cache: "bfloat16[N,P,2,72]"
      v_cache: "bfloat16[N,P,2,72]"
      page_table: "int32[3,M] permutation"
      cache_seqlens: "int32[3] values(288,95,0)"
      k: "bfloat16[3,1,2,72]"
      v: "bfloat16[3,1,2,72]"
      available: *decoders
    draft:
      sweep: {C: [true, false]}
      <<: [*draft, *paged, *rotary]
      param: {causal: C}
      cache_seqlens: "int32[3] values(510,0,45)"
    draft-without-append: {<<: [*draft, *linear, *rotary], k: null, v: null, cache_seqlens: "int32[3] values(640,0,2)"}
    many-queries:
      sweep: *floats
      q: "T[2,21,4,64]"
      k_cache: "T[2,300,2,64]"
      v_cache: "T[2,300,2,64]"
      cache_seqlens: "int32[2] values(245,0)"
      k: "T[2,21,2,64]"
      v: "T[2,21,2,64]"
      available: *decoders
    long:
      sweep: *floats
      q: "T[2,1,4,32]"
      k_cache: "T[2,12000,1,32]"
      v_cache: "T[2,12000,1,32]"
      cache_seqlens: "int32[2] values(3,11999)"
      k: "T[2,1,1,32]"
      v: "T[2,1,1,32]"
      available: *decoders
    many-sequences:
      q: "float16[150,1,8,8]"
      k_cache: "float16[150,400,4,8]"
      v_cache: "float16[150,400,4,8]"
      cache_seqlens: "int32[150] integers(-60,399)"
      k: "float16[150,1,4,8]"
      v: "float16[150,1,4,8]"
      available: *decoders
    idle: {<<: *paged, cache_seqlens: "int32[3] values(-1,77,-2147483648)"}
    empty:
      sweep: {B S N: [[0, 1, 5], [2, 0, 5], [2, 1, 0]]}
      q: "float16[B,S,2,64]"
      k_cache: "float16[B,N,2,64]"
      v_cache: "float16[B,N,2,64]"
      cache_seqlens: "int32[B] constant(0)"
      available: *decoders

    # Strides
    heads-outside:
      <<: *paged
      k_cache: "bfloat16[120,16,2,64] order(0,2,1,3)"
      v_cache: "bfloat16[120,16,2,64] order(0,2,1,3)"
      available: [split_kv, cudnn, proxy]
    two-tables: {<<: *paged, v_page_table: "int32[3,40] order(1,0) permutation", unavailable: {cudnn: v_page_table}}
    any-strides:
      <<: *linear
      q: "bfloat16[3,1,8,64] order(3,2,1,0) alignment(2)"
      k: "bfloat16[3,1,2,64] strides(777,0,130,2)"
      k_cache: "bfloat16[3,640,2,64] strides(100000,-144,72,1) alignment(16)"
      cache_seqlens: "int32[3] strides(-2) values(600,0,47)"
      out: "bfloat16[3,1,8,64] order(3,2,1,0) alignment(2)"
      lse: "float32[3,8,1] order(1,0,2)"
    misaligned:
      <<: *linear
      v_cache: "bfloat16[3,640,2,64] alignment(2)"
      available: [proxy]
      unavailable: {split_kv: aligned}
    shared-cache: {<<: *linear, k: null, v: null, k_cache: "bfloat16[3,640,2,64] strides(0,128,64,1)"}
    unused-entries:
      <<: *step
      k_cache: "float16[3,4,2,8]"
      v_cache: "float16[3,4,2,8]"
      page_table: "int32[2,3] values(2,0,-7,1,99999,-1)"
      available: *decoders

    # New tokens
    rotary:
      sweep: {I: [false, true], T R: [[float32, 32], [bfloat16, 5]]}
      <<: [*draft, *linear]
      param: {rotary_interleaved: I}
      rotary_cos: "T[604,R] uniform(-1,1)"
      rotary_sin: "T[604,R] uniform(-1,1)"
    flat-biases: {<<: *linear, q_bias: "bfloat16[512]", k_bias: "bfloat16[128] strides(2)", v_bias: "bfloat16[128]"}
    quantised:
      sweep:
        T D: [[float16, 128], [bfloat16, 128], [float32, 64], [bfloat16, 80], [float16, 72], [bfloat16, 256]]
        K S: [[qint8(0.015), 37], [qfloat8(0.01), 60]]
      q: "T[2,2,8,D]"
      k_cache: "K[38,16,4,D] uniform(-128,127)"
      v_cache: "K[38,16,4,D] uniform(-S,S)"
      page_table: "int32[2,19] permutation"
      cache_seqlens: "int32[2] values(290,15)"
      k: "T[2,2,4,D] normal(0,2)"
      v: "T[2,2,4,D] normal(0,0.4)"
      available: *decoders
    mixed-caches: {<<: *linear, v_cache: "qfloat8(2)[3,640,2,64] normal(0,0.05)", v: "bfloat16[3,1,2,64] normal(0,0.1)"}

    # Scores
    alibi:
      sweep: {B: ["8", "3,8"], C: [true, false]}
      <<: [*draft, *paged]
      param: {causal: C}
      alibi_slopes: "float32[B] uniform(0.004,0.5)"
    bias:
      sweep:
        B: [
          "float32[3,8,4,640] hide(0.2)", "float32[640]", "float32[8,4,1] hide(0.3)", "bfloat16[3,1,1,640]",
          "bool[3,1,4,640]",
        ]
      <<: [*draft, *paged]
      bias: B
    bias-lowest-float: {<<: *step, bias: "float32[6] constant(-3.4e38)", lse: null, available: *decoders}
    softcap: {<<: *paged, param: {softcap: 5}, q: "bfloat16[3,1,8,64] normal(0,4)"}
    sinks: {<<: *paged, sinks: "float32[8] values(-30,0,4,9,1,2,3,20)"}
    scales: {sweep: {X: [0, -0.1, 0.4]}, <<: *linear, param: {scale: X}}
    window:
      sweep: {W S: [[0, 0], [37, 0], [300, 4], [100, 30], [2147483647, 3]]}
      <<: *paged
      param: {window_left: W, sink_tokens: S}
    window-draft:
      sweep: {W S C: [[0, 0, true], [300, 4, true], [20, 46, false]]}
      <<: [*draft, *paged]
      param: {window_left: W, sink_tokens: S, causal: C}
    window-freed-pages:
      <<: *step
      param: {window_left: 1}
      k_cache: "float16[3,4,2,8]"
      v_cache: "float16[3,4,2,8]"
      page_table: "int32[2,2] values(-1,0,1,-1)"
      available: *decoders
    cyclic:
      sweep: {W S: [[636, 0], [631, 5], [50, 4]]}
      <<: [*draft, *paged]
      param: {cyclic: true, window_left: W, sink_tokens: S}
      cache_seqlens: "int32[3] values(638,100000,47)"
      bias: "float32[640]"
    beams:
      sweep: {W G N: [[3, 1, 2], [1, 3, 0]]}
      <<: *linear
      cache_seqlens: "int32[3] constant(500)"
      cache_indirection: "int32[G,W,640] integers(0,N)"
    beams-paged:
      <<: [*draft, *paged]
      cache_seqlens: "int32[3] constant(500)"
      cache_indirection: "int32[1,3,640] integers(0,2)"
    everything:
      sweep: *floats
      param: {cyclic: true, window_left: 280, sink_tokens: 3, softcap: 8, scale: 0.2, rotary_interleaved: true}
      q: "T[4,2,6,40]"
      k_cache: "qint8(0.02)[100,12,2,40]"
      v_cache: "T[100,12,2,96]"
      cache_seqlens: "int32[4] values(700,700,9,9)"
      k: "T[4,2,2,40]"
      v: "T[4,2,2,96]"
      page_table: "int32[4,25] permutation"
      v_page_table: "int32[4,25] permutation"
      q_bias: "T[6,40]"
      k_bias: "T[2,40]"
      v_bias: "T[2,96]"
      rotary_cos: "T[702,8] uniform(-1,1)"
      rotary_sin: "T[702,8] uniform(-1,1)"
      alibi_slopes: "float32[6] uniform(0,0.01)"
      bias: "T[1,6,2,300]"
      sinks: "float32[6]"
      cache_indirection: "int32[2,2,300] integers(0,1)"
      available: *decoders

    # Scales on the device, drafts and positions
    scales-forms:
      sweep: {T K X: [[bfloat16, qfloat8, 40], [float16, qint8, 30]], S: ["", "2", "120,16,2"]}
      <<: [*rotary, *paged]
      q: "T[3,1,8,64]"
      k: "T[3,1,2,64]"
      v: "T[3,1,2,64]"
      k_cache: "K(0.5)[120,16,2,64] normal(0,X)"
      v_cache: "K(2)[120,16,2,64] normal(0,X)"
      k_scale: "float32[S] uniform(0.02,0.08)"
      v_scale: "float32[S] uniform(0.001,0.02)"
    scales-by-token:
      sweep: {T H G D: [[float16, 32, 8, 128], [bfloat16, 8, 1, 256], [float32, 4, 4, 40], [float16, 8, 8, 64]]}
      q: "T[2,4,H,D]"
      k: "T[2,4,G,D]"
      v: "T[2,4,G,D]"
      k_cache: "qfloat8(1)[2,500,G,D] normal(0,40)"
      v_cache: "qfloat8(1)[2,500,G,D] normal(0,40)"
      cache_seqlens: "int32[2] values(494,14)"
      k_scale: "float32[2,500,G] uniform(0.01,0.04)"
      v_scale: "float32[2,500,G] order(0,2,1) uniform(0.001,0.04)"
      available: *decoders
    scales-tiny:
      q: "float16[3,1,8,64]"
      k_cache: "float16[3,640,2,64]"
      v_cache: "qint8(1000000)[3,640,2,64]"
      cache_seqlens: "int32[3] values(600,0,47)"
      v_scale: "float32[3,640,2] uniform(1e-9,2e-8)"
      available: *decoders
    scales-keys-only: {<<: *linear, k_cache: "qint8(1)[3,640,2,64]", k_scale: "float32[3,640,2] uniform(0.005,0.02)"}
    scales-idle-row:
      <<: *linear
      cache_seqlens: "int32[3] values(600,-1,47)"
      v_cache: "qint8(1)[3,640,2,64]"
      v_scale: "float32[2] uniform(0.005,0.02)"
    tree:
      sweep: {N C: [[3, false], [4, true], [64, false]]}
      <<: [*draft, *paged]
      param: {causal: C}
      draft_mask: "bool[3,N,N]"
    tree-widest:
      <<: *linear
      q: "bfloat16[3,64,4,64]"
      k: null
      v: null
      cache_seqlens: "int32[3] values(600,64,47)"
      draft_mask: "bool[3,64,64] bernoulli(0.3)"
    positions:
      sweep: {I: [int32, int64]}
      <<: [*draft, *paged]
      rotary_cos: "float32[50,32] uniform(-1,1)"
      rotary_sin: "float32[50,32] uniform(-1,1)"
      positions: "I[3,4] integers(0,49)"
    positions-only-q: {<<: [*rotary, *linear], k: null, v: null, positions: "int32[3,1] values(639,0,5)"}
    serving-everything:
      sweep: *floats
      param: {cyclic: true, window_left: 280, sink_tokens: 3, softcap: 8, rotary_interleaved: true}
      q: "T[4,3,6,40]"
      k_cache: "qint8(0.5)[100,12,2,40]"
      v_cache: "qfloat8(0.25)[100,12,2,96] normal(0,40)"
      cache_seqlens: "int32[4] values(700,700,9,9)"
      k: "T[4,3,2,40]"
      v: "T[4,3,2,96]"
      page_table: "int32[4,25] permutation"
      v_page_table: "int32[4,25] permutation"
      k_bias: "T[2,40]"
      v_bias: "T[2,96]"
      rotary_cos: "T[30,8] uniform(-1,1)"
      rotary_sin: "T[30,8] uniform(-1,1)"
      alibi_slopes: "float32[6] uniform(0,0.01)"
      sinks: "float32[6]"
      cache_indirection: "int32[2,2,300] integers(0,1)"
      k_scale: "float32[2] uniform(0.02,0.04)"
      v_scale: "float32[100,12,2] uniform(0.01,0.1)"
      positions: "int64[4,3] order(1,0) integers(0,29)"
      draft_mask: "bool[4,5,5]"
      available: *decoders

    # Refused
    scale-unquantised: {<<: *step, k_scale: "float32[]", refused: it is for a quantised cache}
    bad-scale:
      sweep: {S X: [["", 0], ["2", inf], ["2,6,2", -1], ["2,6,2", nan]]}
      <<: *step
      v_cache: "qint8(1)[2,6,2,8]"
      v_scale: "float32[S] constant(X)"
      refused: v_scale
    broadcast-scales:
      <<: *step
      v_cache: "qint8(1)[2,6,2,8]"
      v_scale: "float32[2,6,2] strides(0,2,1) constant(1)"
      refused: must not overlap itself
    tree-shape: {<<: *step, draft_mask: "bool[1,1]", refused: "[2, T, T]"}
    positions-without-tables: {<<: *step, positions: "int32[2,1] constant(0)", refused: positions needs it}
    bad-position:
      sweep: {N: [-1, 3, 4294967296]}
      <<: *step
      rotary_cos: "float32[3,4]"
      rotary_sin: "float32[3,4]"
      positions: "int64[2,1] values(2,N)"
      refused: positions
    rank: {<<: *step, q: "float16[2,4,8]", refused: "[batch, queries, heads, head_size]"}
    cache-dtype: {<<: *step, k_cache: "bfloat16[2,6,2,8]", refused: dtype must be float16}
    cache-batch: {<<: *step, cache_seqlens: "int32[3] constant(1)", refused: a row for each of the 3 lengths}
    kv-heads: {<<: *step, q: "float16[2,1,3,8]", refused: multiple of k_cache's 2}
    k-without-v: {<<: *step, v: null, refused: v is absent; k needs it}
    new-token-count: {<<: *step, k: "float16[2,2,2,8]", refused: "shape must be [2, 1, 2, 8]"}
    bias-without-tokens: {<<: *step, k: null, v: null, k_bias: "float16[2,8]", refused: k_bias needs it}
    rotary-width: {<<: *step, rotary_cos: "float32[6,8]", rotary_sin: "float32[6,8]", refused: "[positions, R/2]"}
    value-table-alone: {<<: *step, v_page_table: "int32[2,1] permutation", refused: needs page_table}
    broadcast-cache: {<<: *step, k_cache: "float16[2,6,2,8] strides(0,16,8,1)", refused: must not overlap itself}
    cyclic-without-window: {<<: *step, param: {cyclic: true}, refused: needs a window_left}
    cyclic-too-small: {<<: *step, param: {cyclic: true, window_left: 4, sink_tokens: 2}, refused: "7 tokens, not 6"}
    beam-shape: {<<: *step, cache_indirection: "int32[1,3,6] constant(0)", refused: "[2 / beams, beams, 6]"}
    full: {sweep: {N: [6, 2147483647]}, <<: *step, cache_seqlens: "int32[2] values(2,N)", refused: cache_seqlens}
    past-rotary: {<<: *step, rotary_cos: "float32[5,4]", rotary_sin: "float32[5,4]", refused: rotary tables}
    bad-page: {sweep: {N: [-1, 2]}, <<: *step, page_table: "int32[2,1] values(0,N)", refused: page_table}
    bad-beam:
      sweep: {N: [-1, 2]}
      <<: *step
      cache_indirection: "int32[1,2,6] constant(N)"
      refused: cache_indirection

KVCacheAppend:
  cases:
    slots-latent:
      k_cache: "bfloat16[4,8,1,576]"
      v_cache: "bfloat16[4,8,1,512] strides(4608,576,576,1)"
      k: "bfloat16[3,1,576]"
      slots: "int32[3] values(31,-1,9)"
    dense:
      sweep: *floats
      q: "T[2,50,4,64]"
      k_cache: "T[2,70,2,64]"
      v_cache: "T[2,70,2,64]"
      cache_seqlens: "int32[2] values(20,0)"
      k: "T[2,50,2,64]"
      v: "T[2,50,2,64]"
      q_bias: "T[4,64]"
      k_bias: "T[2,64]"
      v_bias: "T[2,64]"
      <<: *rotary
      out: "T[2,50,4,64]"
      seqlens_k: "int32[2]"
      available: [rows]
    padded:
      <<: [*draft, *paged, *rotary]
      seqlens: "int32[3] values(4,0,1)"
      cache_seqlens: "int32[3] values(-1,640,47)"
      available: [rows]
    packed:
      <<: [*paged, *rotary]
      param: {rotary_interleaved: true}
      q: "bfloat16[100,8,64]"
      k: "bfloat16[100,2,64]"
      v: "bfloat16[100,2,64]"
      cu_seqlens: "int32[4] values(3,43,43,95)"
      v_page_table: "int32[3,40] permutation"
      available: [rows]
    no-q: {<<: *step, q: null, seqlens_k: null, available: [rows]}
    only-q:
      <<: [*draft, *linear, *rotary]
      k: null
      v: null
      cache_seqlens: "int32[3] values(640,0,2)"
      available: [rows]
    no-tokens: {<<: *step, q: "float16[2,0,4,8]", k: "float16[2,0,2,8]", v: "float16[2,0,2,8]", available: [rows]}
    cyclic-long-prompt:
      param: {cyclic: true, sink_tokens: 3}
      k_cache: "float32[2,20,1,5]"
      v_cache: "float32[2,20,1,7]"
      cache_seqlens: "int32[2] values(1,33)"
      k: "float32[2,60,1,5]"
      v: "float32[2,60,1,7]"
      available: [rows]
    quantised:
      sweep: {K: [qint8(0.013), qint8(0.5), qfloat8(0.004), qfloat8(64)]}
      k_cache: "K[1,64,2,64]"
      v_cache: "K[1,64,2,64]"
      cache_seqlens: "int32[1] values(0)"
      k: "bfloat16[1,64,2,64] hide(0.01)"
      v: "bfloat16[1,64,2,64] normal(0,20)"
      available: [rows]
    scales:
      sweep: {K: [qint8(0.013), qfloat8(64)], S: ["", "2", "120,16,2"]}
      <<: [*paged, *rotary]
      q: "bfloat16[100,8,64]"
      k: "bfloat16[100,2,64]"
      v: "bfloat16[100,2,64] hide(0.001)"
      cu_seqlens: "int32[4] values(3,43,43,95)"
      k_cache: "K[120,16,2,64]"
      v_cache: "K[120,16,2,64]"
      k_scale: "float32[S] uniform(0.5,2)"
      v_scale: "float32[S] uniform(0.001,0.01)"
      available: [rows]
    scales-of-zeros:
      <<: *step
      k: "float16[2,1,2,8] constant(0)"
      k_cache: "qfloat8(1)[2,6,2,8]"
      k_scale: "float32[2,6,2] constant(nan)"
      available: [rows]
    positions:
      <<: [*draft, *paged]
      seqlens: "int32[3] values(4,0,1)"
      rotary_cos: "float32[9,32] uniform(-1,1)"
      rotary_sin: "float32[9,32] uniform(-1,1)"
      positions: "int64[3,4] values(8,0,3,3,-1,-1,99,-1,2,99,-1,-1)"
      available: [rows]
    slots:
      sweep:
        T I G D: [[bfloat16, int64, 8, 128], [float16, int32, 1, 96], [float32, int32, 3, 256], [float16, int64, 2, 8]]
      k_cache: "T[12,16,G,D]"
      v_cache: "T[12,16,G,D] order(0,2,1,3)"
      k: "T[150,G,D]"
      v: "T[150,G,D]"
      slots: "I[150] permutation"
      available: [slots]
    slots-skipped: *slots
    slots-dense:
      sweep: {S: ["2,5", "10"]}
      <<: *slots
      k: "bfloat16[2,5,2,64]"
      v: "bfloat16[2,5,2,64]"
      slots: "int32[S] permutation"
    slots-no-tokens: {<<: *slots, k: "bfloat16[0,2,64]", v: "bfloat16[0,2,64]", slots: "int32[0]"}
    slots-scales:
      sweep: {K: [qint8(0.013), qfloat8(64)], S: ["", "2", "12,16,2"]}
      <<: *slots
      v: "bfloat16[7,2,64] hide(0.005)"
      k_cache: "K[12,16,2,64]"
      v_cache: "K[12,16,2,64]"
      k_scale: "float32[S] uniform(0.5,2)"
      v_scale: "float32[S] uniform(0.001,0.01)"
    slots-everything:
      sweep:
        T R D N C:
          - [bfloat16, float32, 96, 24, false]
          - [float16, float16, 64, 16, true]
          - [float32, float32, 42, 5, false]
          - [bfloat16, bfloat16, 320, 32, true]
      <<: *slots
      param: {rotary_interleaved: C}
      k_cache: "qfloat8(1)[12,16,2,D]"
      v_cache: "qint8(0.5)[12,16,2,40]"
      q: "T[7,6,D]"
      k: "T[7,2,D]"
      v: "T[7,2,40]"
      q_bias: "T[6,D]"
      k_bias: "T[2,D]"
      v_bias: "T[80]"
      rotary_cos: "R[30,N] uniform(-1,1)"
      rotary_sin: "R[30,N] uniform(-1,1)"
      positions: "int32[7] integers(0,29)"
      k_scale: "float32[12,16,2]"
      v_scale: "float32[12,16,2]"
    slots-strided: {<<: *slots, k: "bfloat16[7,2,64] order(2,1,0)", slots: "int64[7] strides(2) permutation"}
    slots-and-lengths: {<<: *slots, cache_seqlens: "int32[1] values(0)", refused: slots replaces it}
    slots-without-positions: {<<: [*slots, *rotary], refused: rotation needs it}
    slots-shape: {<<: *slots, slots: "int32[6] permutation", refused: "shape must be [7]"}
    slots-nor-lengths: {<<: *slots, slots: null, refused: cache_seqlens is missing}
    bad-slot: {sweep: {N: [-2, 192, 4294967296]}, <<: *slots, slots: "int64[7] values(0,1,2,N,4,5,6)", refused: token 3}
    bad-position: {<<: [*slots, *rotary], positions: "int32[7] constant(640)", refused: position}
    bad-scale: {<<: *slots, k_cache: "qint8(1)[12,16,2,64]", k_scale: "float32[] constant(0)", refused: scale}
    nothing: {<<: *step, q: null, k: null, v: null, refused: "needs k and v, or q"}
    full: {<<: *step, cache_seqlens: "int32[2] values(6,2)", refused: cache_seqlens}
    bad-page: {<<: *step, page_table: "int32[2,1] values(0,2)", refused: page_table}

KVCacheRead:
  cases:
    cyclic:
      param: {cyclic: true, window_left: 9, sink_tokens: 2, appended: true}
      q: "float16[2,2,4,5]"
      k_cache: "qint8(0.1)[8,4,2,5]"
      v_cache: "float16[8,4,2,3]"
      cache_seqlens: "int32[2] values(40,4)"
      page_table: "int32[2,4] permutation"
      alibi_slopes: "float32[4]"
      k: "float16[2,16,2,5]"
      v: "float16[2,16,2,3]"
      mask: "float32[2,4,2,16]"
      available: [rows]
    scales-and-draft:
      param: {window_left: 9, widen: true}
      q: "float16[2,3,4,5]"
      k_cache: "qint8(0.1)[8,4,2,5]"
      v_cache: "qfloat8(2)[8,4,2,3]"
      cache_seqlens: "int32[2] values(16,2)"
      page_table: "int32[2,4] permutation"
      k_scale: "float32[8,4,2] uniform(0.1,1)"
      v_scale: "float32[2] uniform(0.1,1)"
      draft_mask: "bool[2,4,4]"
      available: [rows]
    too-long: {<<: *step, k: float16, v: float16, cache_seqlens: "int32[2] values(7,2)", refused: cache_seqlens}

MergeAttn:
  cases:
    packed:
      sweep: {T D: [[bfloat16, 128], [float16, 96], [float32, 256], [float16, 5], [bfloat16, 512]]}
      out_a: "T[70,3,D]"
      lse_a: "float32[3,70] normal(0,3) hide(0.3)"
      out_b: "T[70,3,D]"
      lse_b: "float32[3,70] normal(0,3) hide(0.3)"
      available: [rows]
    dense-strided:
      out_a: "float16[2,9,3,64] order(0,2,1,3)"
      lse_a: "float32[2,3,9] order(0,2,1) normal(5000,2)"
      out_b: "float16[2,9,3,64] alignment(2)"
      lse_b: "float32[2,3,9] normal(5000,2)"
      available: [rows]
    empty-side: {<<: *sides, out_b: "float16[5,2,8] constant(nan)", lse_b: "float32[2,5] constant(-inf)"}
    no-lse: {<<: *sides, lse: null}
    other-dtype: {<<: *sides, out_b: "float32[5,2,8]", refused: dtype must be float16}
    lse-shape: {<<: *sides, lse_b: "float32[5,2]", refused: "shape must be [2, 5]"}

WindowStarts:
  cases:
    packed:
      sweep: {W: [-1, 0, 10]}
      param: {window_left: W}
      seqlens_k: "int32[4] values(50,8,30,2)"
      cu_seqlens_q: "int32[5] lengths(5,1,0,4)"
      available: [threads]
    dense: {param: {window_left: 3, queries: 2}, seqlens_k: "int32[2] values(50,4)"}
    bad-length: {seqlens_k: "int32[1] values(-1)", refused: length}

MultiHeadAttnForward:
  cases:
    deduced:
      <<: *layer_tiny
      qkvo_weight_bias: "float32[1,20480] normal(0,0.14)"
      param: {<<: *layer, need_weights: true, add_zero_attn: true, training: false}
      out: "float32[2,3,64]"
      attn_weight: "float32[4,3,6]"
      mask_reservespace: "uint8[0]"
      othr_reservespace: "float32[0]"
    plain: {<<: *layer_inputs, param: *layer, available: [fused, proxy]}
    half:
      <<: *layer_inputs
      sweep: {R: [false, true], T TOL: [[float16, 0.0078], [bfloat16, 0.0625]], M: [NO_MASK, DEFAULT_MASK]}
      param: {<<: [*layer, *biases], attn_mask_type: M, training: R}
      qkvo_weight_bias: "T[20800] normal(0,0.14)"
      available: [fused, cudnn, proxy]
    weights:
      <<: *layer_inputs
      param: {<<: *layer, need_weights: true, attn_mask_type: DEFAULT_MASK}
      available: [proxy]
    weights-half:
      <<: *layer_inputs
      sweep: {T TOL: [[float16, 0.0078]]}
      param:
        <<: *layer
        need_weights: true
        attn_prob: 0.2
        attn_mask_type: CUDNN_STYLE_MASK
        tensor_combination_type: ONLY_MASK
      attn_mask: "int32[284] integers(0,140)"
      available: [fused, proxy]
    weights-float32:
      <<: *layer_tiny
      qkvo_weight_bias: "float32[20480] normal(0,0.14)"
      param: {<<: *layer, need_weights: true}
      unavailable: {fused: need_weights, cudnn: need_weights}
    empty-appended:
      param: {<<: *layer, tensor_combination_type: ONLY_BIASKV}
      queries: "float32[0,3,64]"
      keys: "float32[0,5,48]"
      values: "float32[0,5,40]"
      qkvo_weight_bias: "float32[20480]"
      bias_k: "float32[1,1,64]"
      bias_v: "float32[1,1,128]"
      available: [fused, proxy]
    time-major-mixed:
      <<: *layer_tiny
      param: {<<: *layer, input_order: 3}
      queries: "float32[2,3,64] order(1,0,2)"
      out: "float32[2,3,64]"
      refused: as queries does
    mask-2d:
      <<: *layer_inputs
      param: {<<: *layer, attn_mask_type: USER_DEFINED_MASK, tensor_combination_type: ONLY_MASK}
      attn_mask: "T[140,200] hide(0.2)"
      available: [fused, proxy]
      unavailable: {cudnn: USER_DEFINED_MASK}
    mask-3d:
      <<: *layer_inputs
      param: {<<: *layer, attn_mask_type: USER_DEFINED_MASK, tensor_combination_type: ALL, add_zero_attn: true}
      attn_mask: "float32[4,140,202] hide(0.2)"
      bias_k: "T[1,1,64]"
      bias_v: "T[1,1,128]"
      available: [fused, proxy]
    mask-windows:
      <<: *layer_inputs
      param:
        <<: [*layer, *biases]
        attn_mask_type: CUDNN_STYLE_MASK
        tensor_combination_type: ONLY_MASK
        reslink: true
      qkvo_weight_bias: "T[20800] normal(0,0.14)"
      attn_mask: "int32[284] integers(0,140)"
      available: [fused, proxy]
      unavailable: {cudnn: CUDNN_STYLE_MASK}
    mask-windows-appended:
      <<: *layer_inputs
      param: {<<: *layer, attn_mask_type: CUDNN_STYLE_MASK, tensor_combination_type: ALL, need_weights: true}
      attn_mask: "int32[284] integers(0,140)"
      bias_k: "T[1,1,64]"
      bias_v: "T[1,1,128]"
      available: [proxy]
    causal-appended:
      <<: *layer_inputs
      param: {<<: *layer, attn_mask_type: DEFAULT_MASK, add_zero_attn: true}
      available: [proxy]
      unavailable: {fused: add_zero_attn}
    time-major: {<<: *layer_inputs, param: {<<: *layer, input_order: 4, reslink: true}, available: [fused, proxy]}
    time-major-views:
      <<: *layer_inputs
      param: {<<: *layer, input_order: 3}
      queries: "T[2,140,64] order(1,0,2)"
      out: "T[2,140,64] order(1,0,2)"
      available: [fused, proxy]
    strided:
      <<: *layer_inputs
      param: *layer
      keys: "T[2,200,48] order(2,1,0)"
      values: "T[2,200,40] strides(9000,41,1)"
      out: "T[2,140,64] strides(20000,130,2)"
      available: [fused, proxy]
    no-projections:
      sweep: *layer_dtypes
      tolerance: TOL
      param: {num_heads: 3, embedding_size: 32, k_size: 32, v_size: 16, sm_scaler: 0.2}
      queries: "T[2,70,32]"
      keys: "T[2,150,32]"
      values: "T[2,150,16]"
      out: "T[2,70,48]"
      available: [fused, proxy]
    dropout-off-in-inference:
      <<: *layer_inputs
      param: {<<: *layer, training: false, attn_prob: 0.5, out_prob: 0.5}
      available: [fused, proxy]
    dropout:
      <<: *layer_inputs
      param: {<<: *layer, attn_prob: 0.2, out_prob: 0.3, reslink: true, input_order: 3, seed: 5}
      mask_reservespace: "uint8[16]"
      available: [fused, proxy]
      unavailable: {cudnn: dropout}
    dropout-weights:
      <<: *layer_inputs
      param: {<<: *layer, attn_prob: 0.4, need_weights: true, add_zero_attn: true}
      rng_state: "int64[2] values(3,9)"
      available: [proxy]
    dropout-output: {<<: *layer_inputs, param: {<<: *layer, out_prob: 0.1}, available: [fused, proxy]}
    self:
      <<: &self_inputs
        sweep: *layer_dtypes
        tolerance: TOL
        queries: "T[2,128,64]"
        qkvo_weight_bias: "T[16640] normal(0,0.12)"
      param:
        <<: [&self_layer {k_size: 64, v_size: 64, vproj_size: 64}, *layer, *biases]
        attn_mask_type: DEFAULT_MASK
        reslink: true
      available: [fused, proxy]
    self-time-major:
      <<: *self_inputs
      param: {<<: [*self_layer, *layer], input_order: 3, obias: true}
      qkvo_weight_bias: "T[16448] normal(0,0.12)"
      available: [fused, proxy]
    self-lengths:
      <<: *self_inputs
      param: {<<: [*self_layer, *layer, *biases], attn_mask_type: CUDNN_STYLE_MASK, tensor_combination_type: ONLY_MASK}
      attn_mask: "int32[260] integers(0,128)"
      available: [fused, proxy]
    self-uneven:
      <<: *self_inputs
      param: {<<: [*self_layer, *layer], vproj_size: 0, kbias: true, add_zero_attn: true}
      qkvo_weight_bias: "T[16448] normal(0,0.12)"
      available: [fused, proxy]
    empty:
      sweep: {N L S: [[0, 3, 5], [2, 0, 5], [2, 3, 0]]}
      param: {<<: [*layer, *biases]}
      queries: "float32[N,L,64]"
      keys: "float32[N,S,48]"
      values: "float32[N,S,40]"
      qkvo_weight_bias: "float32[20800]"
      available: [fused, proxy]

    keys-without-values: {<<: *layer_tiny, param: *layer, values: null, refused: leave out both}
    sizes-unset: {<<: *layer_tiny, refused: embedding_size is 0}
    width: {<<: *layer_tiny, param: *layer, keys: "float32[2,5,64]", refused: "shape must be [2, 5, 48]"}
    weight-count: {<<: *layer_tiny, param: {<<: *layer, obias: true}, refused: must have 20544 elements}
    heads-do-not-divide: {<<: *layer_tiny, param: {<<: *layer, num_heads: 3}, refused: multiple of num_heads}
    head-widths: {<<: *layer_tiny, param: {<<: *layer, kproj_size: 32}, refused: must make them equal}
    bias-without-projection:
      <<: *layer_tiny
      param: {<<: *layer, oproj_size: 0, obias: true}
      refused: needs its projection
    reslink-width: {<<: *layer_tiny, param: {<<: *layer, oproj_size: 32, reslink: true}, refused: reslink}
    mask-missing:
      <<: *layer_tiny
      param: {<<: *layer, attn_mask_type: USER_DEFINED_MASK, tensor_combination_type: ONLY_MASK}
      refused: attn_mask is absent
    mask-undeclared:
      <<: *layer_tiny
      param: {<<: *layer, attn_mask_type: USER_DEFINED_MASK}
      attn_mask: "float32[3,5]"
      refused: needs ONLY_MASK or ALL
    mask-per-item:
      <<: *layer_tiny
      param: {<<: *layer, attn_mask_type: USER_DEFINED_MASK, tensor_combination_type: ONLY_MASK}
      attn_mask: "float32[2,3,5]"
      refused: "[3, 5] or [4, 3, 5]"
    mask-bad-length:
      <<: *layer_tiny
      param: {<<: *layer, attn_mask_type: CUDNN_STYLE_MASK, tensor_combination_type: ONLY_MASK}
      attn_mask: "int32[10] values(0,0,0,5,5,5,3,3,5,6)"
      refused: len
    bias-kv-undeclared:
      <<: *layer_tiny
      param: *layer
      bias_k: "float32[1,1,64]"
      bias_v: "float32[1,1,128]"
      refused: ONLY_BIASKV
    weights-unrequested: {<<: *layer_tiny, param: *layer, attn_weight: "float32[4,3,5]", refused: does not produce it}
    reserve-size:
      <<: *layer_tiny
      param: *layer
      othr_reservespace: "float32[7]"
      refused: "othr_reservespace is float32[7]"
    input-order: {<<: *layer_tiny, param: {<<: *layer, input_order: 6}, refused: from 0 to 5}
    probability: {<<: *layer_tiny, param: {<<: *layer, attn_prob: 1}, refused: below 1}

MultiHeadAttnBackward:
  forward_cases: {except: [deduced, half-False, dropout-off-in-inference], available: [fused, proxy]}
  cases:
    plain-half:
      sweep: {T TOL: [[float16, 0.0078], [bfloat16, 0.0625]]}
      tolerance: TOL
      param: {<<: [*self_layer, *layer], num_heads: 1, sm_scaler: 0.125}
      queries: "T[2,256,64]"
      qkvo_weight_bias: "T[16384] normal(0,0.12)"
      available: [fused, proxy]
    frozen-weights:
      <<: *layer_inputs
      param: *layer
      dqkvo_weight_bias: null
      dvalues: null
      available: [fused, proxy]
    first-layer:
      <<: *self_inputs
      param: {<<: [*self_layer, *layer, *biases], reslink: true}
      dqueries: null
      available: [fused, proxy]
    from-a-sum:
      <<: *layer_inputs
      param: {<<: *layer, reslink: true}
      diff: "T[2,140,64] strides(0,0,0)"
      dkeys: "T[2,200,48] order(2,1,0)"
      dqkvo_weight_bias: "T[20480] strides(2)"
      available: [fused, proxy]

    not-training:
      <<: &layer_backward {<<: *layer_tiny, param: *layer, diff: "float32[2,3,64]"}
      param: {<<: *layer, training: false}
      refused: training is False
    without-reserve: {<<: *layer_backward, refused: othr_reservespace is absent}
    reserve-size: {<<: *layer_backward, othr_reservespace: "float32[64]", refused: "othr_reservespace is float32[64]"}
    diff-shape: {<<: *layer_backward, diff: "float32[2,5,64]", refused: "[2, 3, 64]"}

DropoutForward:
  cases:
    planes:
      sweep: *floats
      param: {drop_prob: 0.3, seed: 1, first_plane: 5}
      src: "T[2,3,37,50]"
      reservespace: "uint8[16]"
      available: [strided]
    any-strides:
      param: {drop_prob: 0.5}
      src: "float32[2,3,9,20] order(1,3,0,2)"
      dst: "float32[2,3,9,20] order(2,0,1,3)"
      rng_state: "int64[2] values(-1,-1)"
    few-axes: {sweep: {S: ["", "70", "0,4"]}, param: {drop_prob: 0.5}, src: "float16[S]"}
    infinities: {param: {drop_prob: 0.5}, src: "float32[20,20] hide(0.5)"}
    none: {src: "float32[5,7]", reservespace: "uint8[0]"}
    certain: {param: {drop_prob: 1}, src: "float32[2]", refused: below 1}
    negative-seed: {param: {drop_prob: 0.1, seed: -1}, src: "float32[2]", refused: seed is -1}

DropoutBackward:
  forward_cases: {available: [strided]}
  cases:
    without-reserve: {param: {drop_prob: 0.1}, diff: "float32[2]", refused: reservespace is absent}

ReduceSum:
  cases:
    columns:
      sweep: {<<: *floats, R C: [[3000, 768], [5, 8], [700, 13]]}
      src: "T[R,C]"
      dst: "T[C]"
      available: [strided]
    axes:
      sweep: {S: ["4,1,6,1", "5,1,33", "1", "4,5,6,33"]}
      src: "float32[4,5,6,33] order(2,0,3,1)"
      dst: "bfloat16[S]"
    rows: {src: "float16[3,20000]", dst: "float32[3,1] strides(2,1)"}
    nothing: {src: "float32[0,4]", dst: "float32[4]"}
    no-layout: {src: "float32[2]", refused: dst is missing}
    shapes: {src: "float32[2,3]", dst: "float32[2]", refused: must broadcast}

MatrixMul:
  cases:
    plain: {sweep: *floats, a: "T[70,130]", b: "T[130,90]", c: "T[70,90]", available: [cublaslt, simt]}
    transposed:
      sweep: *floats
      a: "T[3,72,136] order(0,2,1)"
      b: "T[3,136,88] order(0,2,1)"
      bias: "T[88]"
      available: [cublaslt, simt]
    shared-b: {sweep: *floats, a: "T[3,5,40,64]", b: "T[64,32]", bias: "T[32]", available: [cublaslt, simt]}
    wide-result: {sweep: *half, a: "T[2,3,33,64]", b: "T[2,3,64,51]", c: float32, available: [cublaslt, simt]}
    long-sum: {a: "float32[4,20000]", b: "float32[20000,8]", available: [cublaslt, simt]}
    vectors:
      sweep: {M K N: [[1, 7, 1], [5, 1, 3], [1, 9, 4], [3, 0, 4]]}
      a: "float32[2,M,K]"
      b: "float32[2,K,N]"
      bias: "float32[N]"
      available: [simt]
    misaligned:
      a: "float16[9,7] alignment(2)"
      b: "float16[7,5] alignment(2)"
      bias: "float16[5] alignment(2)"
      c: "float16[9,5] strides(11,1) alignment(2)"
      available: [simt]
    broadcast:
      a: "float32[2,1,5,7]"
      b: "float32[3,7,4]"
      c: "float32[2,3,5,4]"
      available: [simt]
      unavailable: {cublaslt: batch axes}
    any-strides:
      a: "float32[5,7] strides(-20,2)"
      b: "float32[7,4] strides(0,3)"
      bias: "float32[4] strides(2)"
      c: "float32[5,4] order(1,0)"
      available: [simt]
    bias-rows:
      sweep: *floats
      a: "T[150,72]"
      b: "T[3,72,200]"
      bias: "T[3,1,200]"
      c: "T[3,150,200] order(1,0,2)"
      available: [cublaslt, simt]
    bias-rows-shared-b: {a: "float16[2,3,8,16]", b: "float16[16,24]", bias: "float16[2,1,1,24]", available: [simt]}
    small:
      sweep:
        T X Y:
          - [float16, "0,1,2", "0,1,2"]
          - [bfloat16, "0,2,1", "0,1,2"]
          - [bfloat16, "0,1,2", "0,2,1"]
          - [float16, "0,2,1", "0,2,1"]
        K: [8, 840]
      a: "T[2,136,K] order(X)"
      b: "T[2,K,200] order(Y)"
      bias: "T[200] alignment(2)"
      available: [wgmma, simt]
    small-ragged:
      a: "float16[3,13] strides(16,1)"
      b: "float16[13,5] strides(8,1)"
      bias: "float16[5]"
      c: "float16[3,5] strides(24,1)"
      available: [simt]
      unavailable: {wgmma: 16 bytes}
    long-sum-many-tiles:
      a: "float16[330,1032] uniform(-0.2,0.2)"
      b: "float16[1032,776]"
      available: [cublaslt, simt]
      unavailable: {wgmma: K = 1032}
    large: {a: "bfloat16[1100,16]", b: "bfloat16[16,1104]", available: [cublaslt, simt], unavailable: {wgmma: tiles}}
    bias-shape:
      sweep: {B: ["1", "2,5", "3,1,5", ""]}
      a: "float32[2,3]"
      b: "float32[3,5]"
      bias: "float32[B]"
      refused: a value a column
    inner-size: {a: "float32[2,3]", b: "float32[4,5]", refused: "[..., 3, N]"}
    batches: {a: "float32[2,2,3]", b: "float32[3,3,5]", refused: broadcast}

Relayout:
  cases:
    permute:
      sweep: {T: [uint8, bool, float16, float32, int64, qint8(0.5)]}
      src: "T[3,5,7,16] order(2,0,1,3)"
      dst: "T[3,5,7,16]"
      available: [strided]
    transpose: {src: "float32[65,33]", dst: "float32[65,33] order(1,0)"}
    odd-runs: {src: "float16[4,7] alignment(2)", dst: "float16[4,7] strides(12,1)"}
    reversed-and-broadcast: {src: "int32[4,3,8] strides(-8,0,1)"}
    scalar: {src: "float32[]"}
    zero-point: {src: "quint8(0.5,7)[5,9] order(1,0)"}
    other-dtype: {src: "float32[2]", dst: "float16[2]", refused: dtype must be float32}

Add:
  cases:
    same: {sweep: *floats, a: "T[3,50,7]", b: "T[3,50,7] order(2,1,0)", available: [strided]}
    broadcast: {a: "float32[3,50,7]", b: "float32[50,1]"}
    shapes: {a: "float32[3]", b: "float32[2]", refused: broadcast}
    runs-and-a-rest: {sweep: *floats, a: "T[5,207]", b: "T[5,207]"}
    quantised:
      sweep:
        A B D:
          - ["qint8(0.05,-128)", "qint8(0.11,9)", "qint8(0.13,-40)"]
          - ["quint8(0.5,131)", "qint8(0.25)", "quint8(1,120)"]
          - ["qint8(1e-30)", "quint8(2e-30,255)", "qint8(3e-30,100)"]
      a: "A[7,1031]"
      b: "B[7,1031]"
      dst: D
      available: [strided]
    quantised-by-channel: {a: "qint8(0.1,3)[3,9,48] strides(640,64,1)", b: "quint8(0.02,7)[48]"}
    quantised-any-strides: {a: "qint8(0.1,3)[9,48] alignment(1)", b: "qint8(0.3)[9,48] order(1,0)"}
    mixed: {a: "qint8(0.1)[3]", b: "float32[3]", refused: must be qint8 or quint8}
    plain-bytes: {a: "uint8[3]", b: "uint8[3]", refused: Give it a scale with Quantized8Asymm}

TypeCvt:
  cases:
    quantise:
      sweep: {<<: *floats, D: ["qint8(0.023,-7)", "quint8(0.015625,128)", qint32(0.00001)]}
      src: "T[5,811] hide(0.01)"
      dst: D
      available: [strided]
    dequantise:
      sweep: {<<: *floats, S: ["qint8(0.023,-7)", "quint8(0.4,255)", qint32(0.001)]}
      src: "S[5,811]"
      dst: T
    requantise:
      sweep:
        S D:
          - ["qint8(0.1,-128)", "quint8(0.1,0)"]
          - ["quint8(0.5,100)", "qint8(1,-3)"]
          - ["qint8(1e30,5)", qint8(1e-30)]
          - ["quint8(0.3,9)", qint32(0.0007)]
      src: "S[3,1001]"
      dst: D
    wide: {sweep: {D: [qint32(1), qint32(0.7), "qint8(1e7,3)"]}, src: "qint32(1)[999] integers(-2147483648,2147483647)", dst: D}
    floats: {sweep: {S D: [[float32, float16], [float16, bfloat16], [bfloat16, float32]]}, src: "S[3,333] hide(0.1)", dst: D}
    not-a-number: {sweep: {D: ["qint8(0.5,9)", qint32(1)]}, src: "float32[8] values(nan,inf,-inf,0.25,-0.25,0.75,3e38,-0)", dst: D}
    any-strides: {src: "float32[2,3,9,11]", dst: "qint8(0.02,5)[2,3,9,11] order(0,2,3,1) alignment(1)"}
    scalar: {src: "float32[]", dst: "quint8(0.1,3)"}
    no-dtype: {src: "float32[3]", refused: dst is missing}
    plain-integers: {src: "float32[3]", dst: int32, refused: its dtype must be}

Fill:
  cases:
    strided:
      sweep: {<<: *floats, X: [0, 1.5, -.inf]}
      param: {value: X}
      dst: "T[3,9] strides(40,2)"
      available: [strided]
    no-layout: {dst: float32, refused: dst is missing}

SoftmaxForward:
  cases:
    axes:
      sweep: {<<: *floats, A: [0, 1, -1]}
      param: {axis: A}
      src: "T[3,70,45] normal(0,3) hide(0.1)"
      available: [warp_rows]
    large: {src: "float32[2,5000] normal(1e4,2)", dst: "float32[2,5000] order(1,0)"}
    all-hidden: {src: "float32[2,5] constant(-inf)"}
    no-axis: {param: {axis: 2}, src: "float32[2,5]", refused: no axis 2}

SoftmaxBackward:
  forward_cases: {available: [warp_rows]}
  cases:
    shapes: {dst: "float32[2,5]", diff: "float32[5,2]", refused: "[2, 5]"}

AttnSoftmax:
  cases:
    chunk:
      sweep: *floats
      param: {causal: true, scale: 0.5, queries_before: 20, queries_after: 7}
      scores: "float32[2,3,10,50]"
      weights: T
      seqlens_q: "int32[2] values(37,25)"
      cu_seqlens_k: "int32[3] lengths(50,9)"
      available: [warp_rows]
    appended:
      param: {causal: true, alignment: TOP_LEFT, appended_keys: 2}
      scores: "float32[2,3,10,12]"
      bias: "float16[10,12]"
      seqlens_k: "int32[2] values(10,0)"
      lse: null
    dropout:
      param: {dropout_prob: 0.3, queries_before: 9, sequences_before: 4}
      scores: "float32[2,3,10,50]"
      rng_state: "int64[2] values(1,2)"
    draft:
      param: {queries_before: 2}
      scores: "float32[2,3,4,50]"
      seqlens_q: "int32[2] values(6,4)"
      draft_mask: "bool[2,5,5]"
      available: [warp_rows]
    function:
      <<: &softmax_functions
        <<: *tables
        param: {<<: *functions, queries_before: 60, sequences_before: 1}
        scores: "float32[2,4,20,90]"
        available: [warp_rows]
    windows-by-token:
      param: {windows_by_token: true, queries_before: 3}
      scores: "float32[2,3,10,50]"
      cu_seqlens_q: "int32[3] values(2,15,22)"
      key_windows: "int32[2,25] integers(0,50)"
      available: [warp_rows]
    dropout-without-state: {param: {dropout_prob: 0.3}, scores: "float32[1,1,2,2]", refused: rng_state is absent}
    half-scores: {scores: "float16[1,1,2,2]", refused: dtype must be float32}

AttnSoftmaxBackward:
  forward_cases: {except: [chunk, draft, function], available: [warp_rows]}
  cases:
    function: {<<: [*softmax_functions, *dtables]}
    everything:
      sweep: *floats
      param: {causal: true, scale: 0.5, softcap: 2, queries_before: 20, queries_after: 7}
      scores: "float32[2,3,10,50]"
      bias: "T[3,10,50]"
      sinks: "float32[3]"
      seqlens_q: "int32[2] values(37,25)"
      dlse: "float32[2,3,10]"
      dscores: T
      available: [warp_rows]

SequenceGather:
  cases:
    padded:
      param: {repeat_heads: 3}
      src: "float16[3,9,2,5]"
      seqlens: "int32[3] values(9,0,4)"
      dst: "float16[3,9,6,5] order(0,2,1,3)"
      available: [rows]
    packed:
      param: {max_seqlen: 8}
      src: "float32[14,2,40]"
      cu_seqlens: "int32[4] lengths(5,8,1)"
      dst: "float32[3,8,2,40]"
    paged:
      src: "qint8(0.1)[6,4,2,8]"
      seqlens: "int32[2] values(12,5)"
      page_table: "int32[2,3] permutation"
      dst: "bfloat16[2,12,2,8]"
    widened: {param: {widen: true}, src: "bfloat16[3,9,2,5]", available: [rows]}
    scales-and-starts:
      src: "qfloat8(0.1)[6,4,2,8]"
      seqlens: "int32[3] values(12,5,3)"
      page_table: "int32[3,3] values(-1,4,0,2,5,-1,-1,-1,-1)"
      src_scale: "float32[6,4,2] uniform(0.5,2)"
      starts: "int32[3] values(6,-1,7)"
      available: [rows]
    too-long: {param: {max_seqlen: 4}, src: "float32[6,1,2]", cu_seqlens: "int32[3] lengths(1,5)", refused: length}

SequenceScatter:
  cases:
    packed:
      src: "bfloat16[3,8,2,40] order(0,2,1,3)"
      cu_seqlens: "int32[4] lengths(5,8,0)"
      dst: "bfloat16[13,2,40]"
      available: [rows]
    no-layout: {src: "float32[1,2,1,1]", cu_seqlens: "int32[2] lengths(2)", refused: dst is missing}

PageScatter:
  cases:
    many-uses:
      src: "float32[40,80,1,3]"
      seqlens: "int32[40] integers(60,80)"
      page_table: "int32[40,40] integers(0,1)"
      dst: "float32[3,2,1,3]"
    starts:
      src: "float32[3,12,2,5]"
      seqlens: "int32[3] values(12,5,3)"
      page_table: "int32[3,3] values(-1,4,0,4,5,-1,-1,-1,-1)"
      starts: "int32[3] values(6,-1,7)"
      dst: "float32[6,4,2,5]"
      available: [pages]
    large-pages:
      src: "float16[2,140,2,72]"
      seqlens: "int32[2] values(140,75)"
      page_table: "int32[2,2] values(1,0,1,2)"
      dst: "float16[3,70,2,72]"
    shared:
      sweep: *floats
      src: "float32[3,8,2,5]"
      seqlens: "int32[3] values(8,0,7)"
      page_table: "int32[3,2] values(2,0,-1,99,2,2)"
      dst: "T[4,4,2,5] order(0,2,1,3)"
      available: [pages]
    bad-page:
      src: "float32[1,4,1,1]"
      seqlens: "int32[1] values(4)"
      page_table: "int32[1,1] values(2)"
      dst: "float32[2,4,1,1]"
      refused: page_table

RelayoutFormat:
  cases:
    nchw-nchw4:
      sweep: {T: [qint8(0.5), qint32(0.5), float16], C G B: [[7, 1, 2], [6, 2, 2], [15, 3, 6], [8, 1, 2]]}
      param: {mode: NCHW_NCHW4, group: G}
      src: "T[2,C,5,8]"
      dst: "T[2,B,5,8,4]"
      available: [tiled]
    nchw4-nchw:
      sweep: {T: [qint8(0.5), float32], O G C: [[0, 1, 24], [15, 3, 15], [21, 1, 21], [2, 2, 2]]}
      param: {mode: NCHW4_NCHW, oc: O, group: G}
      src: "T[2,6,3,7,4]"
      dst: "T[2,C,3,7]"
      available: [tiled]
    weight:
      param: {mode: NCHW_NCHW4_WEIGHT, group: 7, oc: 9}
      src: "qint8(1)[5,3,3,2]"
      dst: "qint8(1)[8,1,3,2,4]"
      available: [tiled]
    weight-groups:
      param: {mode: NCHW_NCHW4_WEIGHT}
      src: "qint8(1)[3,2,5,1,3]"
      dst: "qint8(1)[3,4,2,1,3,4]"
      available: [tiled]
    chwn4:
      sweep: {M: [NCHW4_CHWN4, CHWN4_NCHW4], T: [qint8(1), float32]}
      param: {mode: M}
      src: "T[35,3,4,37,4]"
      available: [tiled]
    nhwc:
      sweep: {M: [NCHW_NHWC, NHWC_NCHW], T: [qint8(1), bfloat16, float32, int64], S: ["2,3,9,7", "2,80,12,16"]}
      param: {mode: M}
      src: "T[S]"
      available: [tiled]
    any-strides:
      sweep: {M: [NCHW_NCHW4, NCHW_NHWC]}
      param: {mode: M}
      src: "qint8(1)[2,6,4,8] strides(0,-70,17,2) alignment(1)"
    strided-dst:
      param: {mode: NCHW_NCHW4}
      src: "qint8(1)[2,6,4,8]"
      dst: "qint8(1)[2,2,4,8,4] order(4,3,2,1,0) alignment(1)"
    rescaled: {sweep: {X: [0.25, 1, 0.3]}, param: {mode: NCHW_NCHW4}, src: "qint8(0.5)[2,6,8,8]", dst: "qint8(X)"}
    large-int32:
      sweep: {X: [1, 3, 0.5]}
      param: {mode: NCHW_NCHW4, group: 2}
      src: "qint32(1)[1,6,4,4] integers(-2147483648,2147483647)"
      dst: "qint32(X)"
    empty: {param: {mode: NCHW_NCHW4}, src: "qint8(1)[0,6,4,4]"}
    tiles-pack:
      sweep: {T: [qint8(1), float16, float32], S: ["3,232,7,7", "2,3,96,96", "2,7,91,91", "1,4,7,7"]}
      param: {mode: NCHW_NCHW4}
      src: "T[S]"
      available: [tiled]
    tiles-unpack:
      sweep:
        T: [qint8(1), float16, float32]
        S O: [["3,58,7,7", 0], ["2,1,96,96", 3], ["2,3,91,91", 7], ["1,1,7,7", 0]]
      param: {mode: NCHW4_NCHW, oc: O}
      src: "T[S,4]"
      available: [tiled]
    tiles-to-nhwc:
      sweep:
        T: [qint8(1), float16, float32]
        S: ["2,784,7,7", "2,144,14,14", "2,256,28,28", "2,40,33,33", "2,3,112,112", "90,3,12,12"]
      param: {mode: NCHW_NHWC}
      src: "T[S]"
      available: [tiled]
    tiles-from-nhwc:
      sweep:
        T: [qint8(1), float16, float32]
        S: ["2,7,7,784", "2,14,14,144", "2,28,28,256", "2,33,33,40", "2,112,112,3", "90,12,12,3"]
      param: {mode: NHWC_NCHW}
      src: "T[S]"
      available: [tiled]
    tiles-unaligned:
      sweep:
        M S:
          - [NCHW_NHWC, "2,32,20,20"]
          - [NHWC_NCHW, "2,20,20,32"]
          - [NCHW_NCHW4, "2,6,20,20"]
          - [NCHW4_NCHW, "2,2,20,20,4"]
      param: {mode: M}
      src: "qint8(1)[S] alignment(1)"
      available: [tiled]
    tiles-unaligned-dst:
      param: {mode: NHWC_NCHW}
      src: "qint8(1)[2,20,20,32]"
      dst: "qint8(1)[2,32,20,20] alignment(1)"
      available: [tiled]
    no-mode: {src: "float32[1,1,1,1]", refused: mode}
    rank: {param: {mode: NCHW4_NCHW}, src: "qint8(1)[2,6,4,3,2]", refused: "[N, C, H, W, 4]"}
    groups: {param: {mode: NCHW_NCHW4, group: 4}, src: "qint8(1)[2,6,4,4]", refused: "multiple of group, 4"}
    too-many-channels: {param: {mode: NCHW4_NCHW, oc: 9}, src: "qint8(1)[2,2,4,4,4]", refused: oc is 9}
    other-dtype: {param: {mode: NCHW_NHWC}, src: "qint8(1)[2,2,4,4]", dst: float32, refused: dtype must be qint8}
    zero-point-padding:
      sweep: {T: ["qint8(0.1,-128)", "quint8(0.1,200)"], A: [1, 16]}
      param: {mode: NCHW_NCHW4, group: 2}
      src: "T[2,10,5,7] alignment(A)"
    other-zero-point:
      sweep: {S D: [["qint8(0.1,-128)", "quint8(0.1,0)"], ["quint8(0.5,100)", "qint8(1,-3)"], ["qint8(1,4)", "qint8(1,5)"]]}
      param: {mode: NCHW_NCHW4}
      src: "S[2,7,5,7]"
      dst: D

PoolingForward:
  cases:
    stem:
      sweep:
        T: [float32, float16, bfloat16, "qint8(0.1,-128)", "quint8(0.1,77)"]
        M: &pooling_modes [MAX, AVERAGE, AVERAGE_COUNT_EXCLUDE_PADDING]
      param: {format: NHWC, mode: M, window_h: 3, window_w: 3, pad_h: 1, pad_w: 1}
      src: "T[3,12,11,48]"
      available: [windows]
    planar:
      sweep: {T: [float16, "qint8(0.1,5)"], M: *pooling_modes}
      param: {mode: M, window_w: 3, stride_w: 1, pad_bottom: 1, pad_w: 2, pad_right: 0}
      src: "T[2,5,9,14]"
    packed:
      sweep: {F S: [[NCHW4, "2,3,9,8,4"], [NCHW32, "2,2,9,8,32"], [CHWN4, "3,9,8,6,4"]], M: [MAX, AVERAGE]}
      param: {format: F, mode: M}
      src: "qint8(0.1,-9)[S]"
    global:
      sweep:
        F S H W: [[NHWC, "3,7,7,80", 7, 7], [NHWC, "1,40,33,6", 40, 33], [NCHW, "3,21,14,14", 14, 14]]
        T D: [["qint8(0.1,-128)", "qint8(0.07,-100)"], ["quint8(0.1,128)", "qint8(0.01,3)"], [bfloat16, bfloat16]]
      param: {format: F, mode: AVERAGE, window_h: H, window_w: W}
      src: "T[S]"
      dst: D
    large-windows:
      sweep: {T: [float32, "quint8(1,3)"], M: *pooling_modes}
      param: {format: NHWC, mode: M, window_h: 9, window_w: 13, pad_h: 4, pad_w: 6, stride_h: 1, stride_w: 3}
      src: "T[2,10,11,20]"
    channels-last: {src: "float16[2,16,9,9] order(0,2,3,1)", dst: "float16[2,16,4,4] order(0,2,3,1)"}
    any-strides: {param: {format: NHWC}, src: "qint8(1)[2,8,8,16] strides(-2100,260,-32,2) alignment(1)"}
    broadcast-pixels: {param: {format: NHWC}, src: "qint8(1)[2,8,8,16] strides(128,16,0,1)"}
    not-a-number: {src: "float32[1,1,2,6] values(nan,1,-inf,-inf,1,2,2,3,-inf,-inf,inf,nan)"}
    only-padding: {param: {mode: AVERAGE, pad_h: 3, pad_w: 2}, src: "quint8(1,9)[2,3,2,2]"}
    no-images: {src: "float32[0,3,4,4]"}
    empty-window: {param: {pad_bottom: 2}, src: "float32[1,1,4,4]", refused: wholly in its padding}
    large-window: {param: {window_h: 5}, src: "float32[1,1,4,4]", refused: must hold the 5x2 window}
    huge-window: {param: {window_h: 4096, window_w: 4096}, src: "float32[1,1,4,4]", refused: at most 8388608 pixels}
    rescaled-maximum: {src: "qint8(1)[1,1,4,4]", dst: qint8(2), refused: dtype must be qint8(1.0)}
    lanes: {param: {format: NCHW4}, src: "float32[1,1,4,4]", refused: "[N, C/4, H, W, 4]"}

ConvBiasForward:
  cases:
    # int8 in NCHW
    rgb-stem:
      param: *same
      src: "qint8(0.02)[2,3,9,9]"
      filter: "qint8(0.01)[5,3,3,3]"
      dst: "qint8(0.1)[2,5,9,9]"
      available: *via
    channels:
      sweep: {C O: [[1, 1], [4, 4], [17, 70], [64, 32]]}
      <<: *int8_nchw
      src: "qint8(0.02)[2,C,9,7]"
      filter: "qint8(0.01)[O,C,3,3]"
      bias: null
    activations:
      sweep: {A X: [[RELU, 0.2], [H_SWISH, 0.1], [SIGMOID, 0.008]]}
      <<: *int8_nchw
      param: {<<: *same, nonline_mode: A}
      z: "qint8(0.07)[2,5,9,7]"
      dst: "qint8(X)"
    groups:
      param: {sparse: GROUP, mode: CONVOLUTION, stride_w: 2, dilate_h: 2}
      src: "qint8(0.02)[2,15,9,8]"
      filter: "qint8(0.01)[3,2,5,3,2]"
      bias: "qint32(0.0002)[1,6,1,1]"
      filter_scale: "float32[6] uniform(0.5,2)"
      z: "qint8(0.1)[2,6,5,4]"
      dst: "qint8(0.2)[2,6,5,4]"
      available: [fallback_nchw_qs8, simt]
      unavailable: {depthwise: 5 input channels}
    full-bias: {<<: *int8_nchw, bias: "qint32(0.0002)[2,5,9,7] integers(-20000,20000)"}
    to-float:
      <<: *int8_nchw
      bias: "float32[1,5,1,1]"
      z: "float32[2,5,9,7]"
      filter_scale: "float32[5] strides(2) uniform(0.5,2)"
      dst: float32
    to-int32:
      <<: *int8_nchw
      param: {<<: *same, nonline_mode: RELU}
      bias: "qint32(0.0002)[1,5,1,1] integers(-2000000000,2000000000)"
      z: "qint32(0.0002)[2,5,9,7]"
      dst: "qint32(0.0002)[2,5,9,7]"
    to-rescaled-int32: {sweep: {X: [0.003, 1.0e-9]}, <<: *int8_nchw, dst: "qint32(X)"}
    nchw-any-strides:
      <<: *int8_nchw
      src: "qint8(0.02)[2,6,9,7] strides(0,-200,17,2) alignment(1)"
      filter: "qint8(0.01)[5,6,3,3] order(3,2,1,0)"
      dst: "qint8(0.2)[2,5,9,7] order(3,0,2,1) alignment(1)"

    # int8 in NHWC
    nhwc:
      sweep: {A X: [[IDENTITY, 0.4], [RELU, 0.4], [H_SWISH, 0.2], [SIGMOID, 0.008]]}
      <<: *int8_nhwc
      param: {<<: *nhwc, nonline_mode: A}
      z: "qint8(0.1)[3,9,11,80]"
      filter_scale: "float32[80] uniform(0.5,2)"
      dst: "qint8(X)"
    wide:
      sweep: {C R P: [[128, 3, 1], [64, 1, 0], [400, 1, 0]]}
      param: {format: NHWC, pad_h: P, pad_w: P, nonline_mode: RELU}
      src: "qint8(0.02)[2,14,14,C]"
      filter: "qint8(0.01)[272,R,R,C]"
      dst: "qint8(0.5)"
      available: [wgmma, mma, cudnn, dp4a]
    shared-rows:
      sweep: {C S P U: [[64, 3, 1, 1], [192, 2, 0, 2], [256, 3, 2, 1], [32, 7, 3, 1], [128, 5, 1, 3]]}
      param: {format: NHWC, pad_h: 1, pad_w: P, stride_h: U}
      src: "qint8(0.02)[3,13,17,C]"
      filter: "qint8(0.01)[80,2,S,C]"
      dst: "qint8(0.5)"
      available: [wgmma, mma]
    many-turns:
      sweep: {C R P: [[256, 1, 0], [64, 3, 1], [3, 3, 1]]}
      param: {format: NHWC, pad_h: P, pad_w: P}
      src: "qint8(0.02)[5,150,151,C]"
      filter: "qint8(0.01)[16,R,R,C]"
      dst: "qint8(0.4)"
      available: [wgmma, mma]
    many-tiles:
      param: {format: NHWC}
      src: "qint8(0.02)[2,47,46,16]"
      filter: "qint8(0.01)[1040,1,1,16]"
      z: "qint8(0.1)[2,47,46,1040]"
      dst: "qint8(0.15)"
      available: [wgmma, mma]
    many-deep-tiles:
      param: *nhwc
      src: "qint8(0.02)[1,50,47,256]"
      filter: "qint8(0.01)[1024,3,3,256]"
      dst: "qint8(1.2)"
      available: [wgmma, mma]
    geometry:
      sweep:
        R S P Q U V D M:
          - [3, 2, 0, 1, 2, 1, 1, CONVOLUTION]
          - [1, 1, 0, 0, 2, 2, 1, CROSS_CORRELATION]
          - [2, 4, 5, 0, 3, 8, 2, CROSS_CORRELATION]
          - [9, 1, 0, 3, 1, 1, 1, CONVOLUTION]
      <<: *int8_nhwc
      param: {format: NHWC, pad_h: P, pad_w: Q, stride_h: U, stride_w: V, dilate_h: D, dilate_w: D, mode: M}
      filter: "qint8(0.01)[80,R,S,32]"
    few-channels:
      sweep: {C R U V: [[3, 7, 2, 2], [1, 3, 1, 1], [4, 5, 3, 2], [3, 4, 4, 4], [13, 1, 2, 2], [3, 16, 8, 8]]}
      param: {format: NHWC, pad_h: 3, pad_w: 2, stride_h: U, stride_w: V, mode: CONVOLUTION}
      src: "qint8(0.02)[2,29,32,C]"
      filter: "qint8(0.01)[64,R,R,C]"
      dst: "qint8(0.2)"
      available: [wgmma, mma]
    odd-channels:
      sweep: {C O: [[19, 7], [100, 130]]}
      <<: *int8_nhwc
      src: "qint8(0.02)[3,9,11,C]"
      filter: "qint8(0.01)[O,3,3,C]"
      bias: null
      available: [wgmma, mma, simt]
    nhwc-groups:
      sweep: {O: [48, 5]}
      <<: *int8_nhwc
      param: {<<: *nhwc, sparse: GROUP}
      filter: "qint8(0.01)[2,O,3,3,16]"
      bias: null
    narrow-groups:
      sweep: {G I C O: [[16, 4, 64, 4], [6, 8, 48, 16], [9, 3, 27, 5], [2, 24, 48, 24]]}
      param: {<<: *nhwc, sparse: GROUP}
      src: "qint8(0.02)[2,9,11,C]"
      filter: "qint8(0.01)[G,O,3,3,I]"
      dst: "qint8(0.2)"
      available: [mma]
    tile-edges:
      sweep: {W O: [[255, 112], [256, 128], [257, 144], [129, 132], [33, 24]]}
      param: {format: NHWC, pad_w: 1}
      src: "qint8(0.02)[1,1,W,96]"
      filter: "qint8(0.01)[O,1,3,96]"
      dst: "qint8(0.5)"
      available: [wgmma, mma]
    ring-depths:
      sweep: {C: [16, 128, 192, 256, 272, 528, 1296]}
      param: {format: NHWC}
      src: "qint8(0.02)[1,5,7,C]"
      filter: "qint8(0.01)[80,1,1,C]"
      dst: "qint8(0.6)"
      available: [wgmma, mma]
    nhwc-outputs:
      sweep: {T B: [[float32, float32], [qint32(0.0002), qint32(0.0002)]]}
      <<: *int8_nhwc
      bias: "B[3,9,11,80]"
      dst: T
    cancelling-bias:
      param: {format: NHWC}
      src: "qint8(1)[1,1,1,1024] constant(127)"
      filter: "qint8(1)[16,1,1,1024] constant(127)"
      bias: "qint32(1)[1,1,1,16] integers(-16516104,-16516088)"
      dst: "qint8(0.07)"
      available: [wgmma, mma, dp4a]
    extreme-bias:
      sweep: {L U: [[2147483000, 2147483647], [-2147483647, -2147483000]]}
      <<: *int8_nhwc
      bias: "qint32(0.0002)[1,1,1,80] integers(L,U)"
      z: "qint8(3000)[3,9,11,80]"
      dst: "qint8(6500)"
    one-pixel: {<<: *int8_nhwc, src: "qint8(0.02)[1,1,1,32]"}
    slices:
      <<: *int8_nhwc
      src: "qint8(0.02)[3,9,11,32] strides(8000,640,48,1) alignment(16)"
      z: "qint8(0.1)[3,9,11,80] strides(9504,1056,96,1)"
      dst: "qint8(0.4)[3,9,11,80] strides(12672,1408,128,1) alignment(16)"
    mirrored:
      <<: *int8_nhwc
      src: "qint8(0.02)[3,9,11,32] strides(0,-352,-32,1)"
      dst: "qint8(0.4)[3,9,11,80] strides(-7920,880,-80,1)"
    nhwc-only-padding: {<<: *int8_nhwc, param: {format: NHWC, pad_h: 2}, src: "qint8(0.02)[2,0,5,32]", available: [mma]}
    nhwc-any-strides:
      <<: *int8_nhwc
      src: "qint8(0.02)[3,9,11,32] order(0,3,1,2) alignment(1)"
      dst: "qint8(0.4)[3,9,11,80] alignment(1)"
      available: [wgmma, mma, simt]
      unavailable: {dp4a: aligned fours}
    long-stride:
      <<: *int8_nhwc
      param: {format: NHWC, stride_w: 9}
      available: [mma, dp4a]
      unavailable: {wgmma: strides, cudnn: strides}
    far-padding:
      <<: *int8_nhwc
      param: {format: NHWC, pad_h: 128, stride_h: 8}
      available: [mma, dp4a]
      unavailable: {wgmma: padding}

    # Zero points and uint8
    zero-points:
      sweep:
        S Z D A:
          - ["qint8(0.02,19)", "qint8(0.1,-30)", "qint8(0.4,-128)", RELU]
          - ["quint8(0.02,140)", "qint8(0.01,5)", "quint8(0.04,50)", RELU6]
          - ["quint8(0.02,0)", "quint8(0.1,255)", "qint8(0.6,11)", SILU]
          - ["qint8(0.02,-128)", "quint8(0.1,100)", "quint8(0.5,20)", GELU]
      param: {<<: *nhwc, nonline_mode: A}
      src: "S[3,9,11,32]"
      filter: "qint8(0.01)[80,3,3,32]"
      bias: "qint32(0.0002)[1,1,1,80] integers(-90000,90000)"
      filter_scale: "float32[80] uniform(0.5,2)"
      z: "Z[3,9,11,80]"
      dst: D
      available: [wgmma, mma, cudnn, dp4a, simt]
    zero-point-borders:
      sweep:
        H W R S P Q B E U D M:
          - [9, 11, 3, 3, 0, 0, 1, 1, 2, 1, CROSS_CORRELATION]
          - [9, 11, 5, 3, 2, 0, 1, 2, 1, 1, CONVOLUTION]
          - [1, 2, 3, 3, 1, 1, 1, 1, 1, 1, CROSS_CORRELATION]
          - [9, 11, 3, 3, 6, 6, 6, 6, 1, 6, CONVOLUTION]
          - [4, 5, 2, 1, 4, 2, 3, 0, 1, 1, CROSS_CORRELATION]
      param:
        {format: NHWC, pad_h: P, pad_w: Q, pad_bottom: B, pad_right: E, stride_h: U, stride_w: U, dilate_h: D, dilate_w: D, mode: M}
      src: "qint8(0.02,-77)[3,H,W,32]"
      filter: "qint8(0.01)[48,R,S,32]"
      dst: "qint8(0.5,3)"
      available: [wgmma, mma, dp4a]
    zero-point-wide:
      param: {<<: *nhwc, nonline_mode: RELU}
      src: "qint8(0.02,19)[2,14,14,128]"
      filter: "qint8(0.01)[272,3,3,128]"
      dst: "qint8(0.5,-128)"
      available: [wgmma, mma]
    zero-point-stem:
      sweep: {S: ["qint8(0.02,-14)", "quint8(0.02,114)"]}
      param: {format: NHWC, pad_h: 2, pad_w: 3, pad_bottom: 3, stride_h: 2, stride_w: 2}
      src: "S[2,29,32,3]"
      filter: "qint8(0.01)[64,7,7,3]"
      dst: "qint8(0.2)"
      available: [wgmma, mma]
    zero-point-groups:
      param: {<<: *nhwc, sparse: GROUP}
      src: "quint8(0.02,200)[2,9,11,48]"
      filter: "qint8(0.01)[3,20,3,3,16]"
      dst: "quint8(0.5,128)"
      available: [wgmma, mma, dp4a]
    zero-point-extreme-bias:
      <<: *int8_nhwc
      src: "qint8(0.02,127)[3,9,11,32]"
      bias: "qint32(0.0002)[1,1,1,80] integers(-2147483647,2147483647)"
      dst: "qint8(4000,9)"
    zero-point-outputs:
      sweep: {T B: [[float32, float32], [qint32(0.0002), qint32(0.0002)]]}
      <<: *int8_nhwc
      src: "quint8(0.02,31)[3,9,11,32]"
      bias: "B[1,1,1,80]"
      dst: T
    zero-point-nchw:
      sweep: {S: ["qint8(0.02,-128)", "quint8(0.02,99)"]}
      <<: *int8_nchw
      param: {<<: *same, pad_right: 0, nonline_mode: H_SWISH}
      src: "S[2,6,9,7]"
      z: "quint8(0.07,128)[2,5,9,6]"
      dst: "qint8(0.2,-100)"
    zero-point-packed:
      sweep: {F L I: [[NCHW4, 4, 3], [NCHW32, 32, 1]]}
      param: {<<: *same, format: F, pad_bottom: 2}
      src: "quint8(0.02,99)[2,I,9,7,L]"
      filter: "qint8(0.01)[32,I,3,3,L]"
      dst: "quint8(0.3,128)"
      available: [mma, dp4a, simt]
    inner-rounding:
      sweep: {A X: [[RELU, 0.2], [H_SWISH, 0.3]]}
      <<: *int8_nhwc
      param: {<<: *nhwc, nonline_mode: A, inner_scale: 0.23, inner_zero_point: -40}
      src: "qint8(0.02,19)[3,9,11,32]"
      z: "qint8(0.1,7)[3,9,11,80]"
      dst: "qint8(X,-100)"
    inner-rounding-depthwise:
      param: {<<: *same, sparse: GROUP, nonline_mode: SILU, inner_scale: 0.02}
      src: "qint8(0.02,19)[2,6,9,7]"
      filter: "qint8(0.01)[6,1,1,3,3]"
      dst: "quint8(0.03,10)"
      available: [sliding, depthwise, fallback_nchw_qs8]
    zero-point-many-borders:
      param: {format: NHWC, pad_h: 8, pad_w: 8}
      src: "qint8(0.02,5)[1,4,4,16]"
      filter: "qint8(0.01)[16,17,17,16]"
      dst: "qint8(0.3)"
      available: [mma, dp4a]
      unavailable: {wgmma: kinds of border}
    odd-outputs:
      sweep: {O: [24, 255, 192]}
      param: {format: NHWC}
      src: "qint8(0.02,-128)[2,13,14,96]"
      filter: "qint8(0.01)[O,1,1,96]"
      z: "qint8(0.1,7)[2,13,14,O]"
      dst: "qint8(0.5,-3)"
      available: [wgmma, mma]

    # Packed formats
    nchw4:
      param: {<<: *same, format: NCHW4, sparse: GROUP, dilate_w: 2}
      src: "qint8(0.02)[2,4,9,7,4]"
      filter: "qint8(0.01)[2,6,2,3,3,4]"
      bias: "qint32(0.0002)[1,3,1,1,4]"
      dst: "qint8(0.2)[2,3,9,5,4]"
      available: [mma, dp4a, simt]
    nchw32:
      param: {format: NCHW32, dilate_h: 3}
      src: "qint8(0.02)[2,4,9,7,32]"
      filter: "qint8(0.01)[96,4,3,3,32]"
      dst: "qint8(0.8)[2,3,3,5,32]"
      available: [mma, dp4a, simt]
    packed-residual:
      sweep: {F L I O: [[NCHW4, 4, 18, 24], [NCHW32, 32, 2, 3]]}
      param: {<<: *same, format: F, nonline_mode: RELU, stride_w: 2}
      src: "qint8(0.02)[3,I,9,21,L]"
      filter: "qint8(0.01)[96,I,3,3,L]"
      bias: "qint32(0.0002)[1,O,1,1,L] integers(-90000,90000)"
      z: "qint8(0.1)[3,O,9,11,L]"
      dst: "qint8(0.5)"
      available: [mma, dp4a]
    nchw4-stem:
      param: {format: NCHW4, pad_h: 3, pad_w: 3, stride_h: 2, stride_w: 2}
      src: "qint8(0.02)[2,1,19,22,4]"
      filter: "qint8(0.01)[24,1,7,7,4]"
      dst: "qint8(0.4)"
      available: [mma, dp4a]
    nchw32-groups:
      sweep: {T: [qint8(0.4), float32]}
      param: {format: NCHW32, sparse: GROUP}
      src: "qint8(0.02)[2,4,5,7,32]"
      filter: "qint8(0.01)[2,48,2,1,1,32]"
      dst: T
      available: [mma, dp4a]
    chwn4-groups:
      param: {format: CHWN4, sparse: GROUP, dilate_h: 2}
      src: "qint8(0.02)[6,7,6,5,4]"
      filter: "qint8(0.01)[3,2,3,3,4,4]"
      bias: "qint32(0.0002)[3,1,1,1,4]"
      z: "qint8(0.1)[3,3,4,5,4]"
      dst: "qint8(0.2)[3,3,4,5,4]"
      available: [dp4a, simt]
      unavailable: {mma: CHWN4}
    packed-floats: {param: {format: NCHW4}, src: "float16[2,2,5,5,4]", filter: "float16[8,2,3,3,4]", available: [simt]}

    # Depthwise
    depthwise:
      sweep: {M: [1, 2]}
      param: {<<: *same, sparse: GROUP, stride_h: 2, dilate_w: 2, mode: CONVOLUTION, nonline_mode: H_SWISH}
      src: "qint8(0.02)[2,7,9,13]"
      filter: "qint8(0.01)[7,M,1,3,3]"
      dst: "qint8(0.05)"
      available: [depthwise, fallback_nchw_qs8]
    depthwise-nhwc:
      sweep: *floats
      param: {<<: *nhwc, sparse: GROUP, stride_w: 2}
      src: "T[2,9,13,24]"
      filter: "T[24,1,5,5,1]"
      bias: "T[1,1,1,24]"
      available: [sliding, depthwise]
    sliding:
      sweep:
        S C R U D:
          - ["qint8(0.02,-128)", 40, 3, 1, 1]
          - ["quint8(0.02,99)", 40, 3, 2, 1]
          - ["qint8(0.02,19)", 6, 7, 1, 1]
          - [qint8(0.02), 5, 3, 1, 3]
      param: {<<: *nhwc, sparse: GROUP, stride_h: U, stride_w: U, dilate_h: D, dilate_w: D, pad_right: 2, nonline_mode: RELU6}
      src: "S[3,21,14,C]"
      filter: "qint8(0.01)[C,1,R,R,1]"
      bias: "qint32(0.0002)[1,1,1,C] integers(-9000,9000)"
      filter_scale: "float32[C] uniform(0.5,2)"
      dst: "qint8(0.03,-100)"
      available: [sliding, depthwise]
    sliding-any-strides:
      param: {<<: *nhwc, sparse: GROUP, mode: CONVOLUTION, stride_h: 3, nonline_mode: SILU}
      src: "bfloat16[2,9,13,8] strides(-2000,220,-16,2) alignment(2)"
      filter: "bfloat16[8,1,2,3,1]"
      bias: "bfloat16[2,4,13,8]"
      z: "bfloat16[2,4,13,8] order(0,3,1,2)"
      available: [sliding]
    sliding-planar:
      sweep: {F S W: [[NCHW, "3,6,17,19", "6,2,1,3,3"], [NHWC, "3,17,19,6", "6,2,3,3,1"]]}
      param: {<<: *same, format: F, sparse: GROUP}
      src: "float16[S]"
      filter: "float16[W]"
      available: [sliding]
    sliding-to-float:
      param: {<<: *nhwc, sparse: GROUP}
      src: "quint8(0.02,7)[2,9,13,8]"
      filter: "qint8(0.01)[8,1,3,3,1]"
      z: "float32[2,9,13,8]"
      dst: float32
      available: [sliding]
    depthwise-large-filter:
      param: {<<: *nhwc, sparse: GROUP}
      src: "qint8(0.02,9)[1,19,19,4]"
      filter: "qint8(0.01)[4,1,17,17,1]"
      dst: "qint8(0.2)"
      available: [depthwise]
      unavailable: {sliding: too few registers}

    # Narrow groups
    sliding-groups:
      sweep:
        S G I C U:
          - ["qint8(0.02,19)", 10, 4, 40, 1]
          - ["quint8(0.02,99)", 8, 8, 64, 2]
          - [qint8(0.02), 2, 32, 64, 1]
      param: {<<: *nhwc, sparse: GROUP, stride_h: U, stride_w: U, nonline_mode: RELU}
      src: "S[3,13,11,C]"
      filter: "qint8(0.01)[G,I,3,3,I]"
      bias: "qint32(0.0002)[1,1,1,C] integers(-9000,9000)"
      dst: "qint8(0.1,-128)"
      available: [sliding_mma]
    sliding-groups-halves:
      sweep: {T G I C D: [[float16, 5, 8, 40, 1], [bfloat16, 3, 4, 12, 2], [float16, 2, 16, 32, 1]]}
      param: {format: NHWC, sparse: GROUP, pad_h: D, pad_w: D, dilate_h: D, dilate_w: D, mode: CONVOLUTION}
      src: "T[3,13,11,C]"
      filter: "T[G,I,3,3,I] normal(0,0.1)"
      bias: "T[1,1,1,C]"
      z: "T[3,13,11,C]"
      available: [sliding_mma]
    sliding-groups-any-strides:
      param: {format: NHWC, sparse: GROUP}
      src: "quint8(0.02,3)[2,7,9,16] order(0,3,1,2) alignment(1)"
      filter: "qint8(0.01)[4,4,1,2,4] order(4,3,2,1,0)"
      bias: "qint32(0.0002)[2,7,8,16]"
      available: [sliding_mma]

    # Floats
    floats:
      sweep: {<<: *floats, A: *activations}
      param: {<<: *same, nonline_mode: A, stride_w: 2}
      src: "T[2,8,9,11]"
      filter: "T[16,8,3,3] normal(0,0.12)"
      bias: "T[1,16,1,1]"
      z: "T[2,16,9,6]"
      available: [cudnn, simt]
      unavailable: {mma: NHWC, dp4a: qint8, fallback_nchw_qs8: qint8}
    floats-nhwc:
      sweep: {<<: *floats, M: [CROSS_CORRELATION, CONVOLUTION]}
      param: {<<: *nhwc, mode: M, dilate_h: 2, compute_mode: FLOAT32}
      src: "T[2,9,11,64]"
      filter: "T[72,3,3,64]"
      available: [simt]
    halves:
      sweep: {T A: [[float16, RELU], [float16, SIGMOID], [bfloat16, H_SWISH]]}
      param: {<<: *nhwc, nonline_mode: A}
      src: "T[3,9,11,40]"
      filter: "T[136,3,3,40] normal(0,0.05)"
      bias: "T[1,1,1,136]"
      z: "T[3,9,11,136]"
      available: [wgmma, mma]
    halves-wide:
      sweep: {T O A: [[float16, 320, SILU], [bfloat16, 256, GELU]]}
      param: {<<: *nhwc, nonline_mode: A, pad_bottom: 0}
      src: "T[2,15,14,128]"
      filter: "T[O,3,3,128] normal(0,0.03)"
      z: "T[2,14,14,O]"
      available: [wgmma, mma]
    halves-wide-groups:
      param: {<<: *nhwc, sparse: GROUP, nonline_mode: RELU6}
      src: "float16[2,9,11,96]"
      filter: "float16[3,24,3,3,32] normal(0,0.2)"
      available: [wgmma, mma]
    later-activations:
      sweep: {A: [RELU6, SILU, GELU]}
      <<: *float_conv
      param: {nonline_mode: A, pad_h: 1, pad_bottom: 2, pad_right: 1}
      available: [cudnn, simt]
    halves-few-channels:
      sweep: {C R U O: [[3, 7, 2, 40], [3, 4, 4, 20], [10, 3, 1, 7]]}
      param: {<<: *nhwc, stride_h: U, stride_w: U}
      src: "float16[2,17,19,C]"
      filter: "float16[O,R,R,C]"
      available: [wgmma, mma]
    halves-few-strips:
      sweep: {T C R S U V: [[float16, 4, 7, 8, 2, 2], [bfloat16, 1, 3, 7, 1, 2], [float16, 7, 11, 4, 2, 1], [float16, 3, 1, 7, 2, 2]]}
      param: {<<: *nhwc, stride_h: U, stride_w: V, pad_h: 1, pad_w: 3, pad_right: 1}
      src: "T[3,21,26,C]"
      filter: "T[64,R,S,C]"
      available: [wgmma]
    halves-few-strips-many:
      param: {<<: *nhwc, stride_h: 2, stride_w: 2, pad_h: 3, pad_w: 3, nonline_mode: RELU}
      src: "float16[24,160,150,3]"
      filter: "float16[8,7,7,3]"
      available: [wgmma]
      gpu_only: true
    halves-groups:
      sweep: {I C O: [[8, 24, 40], [2, 6, 2]]}
      param: {<<: *nhwc, sparse: GROUP}
      src: "bfloat16[2,9,11,C]"
      filter: "bfloat16[3,O,3,3,I]"
      available: [mma]
    halves-any-strides:
      param: *nhwc
      src: "float16[2,9,11,16] strides(-2000,200,-18,1) alignment(2)"
      filter: "float16[40,3,3,16] order(3,2,1,0)"
      bias: "float16[2,9,11,40]"
      dst: "float16[2,9,11,40] order(0,3,1,2)"
      available: [mma]
    float-groups:
      sweep: *floats
      param: {sparse: GROUP}
      src: "T[2,9,8,8]"
      filter: "T[3,2,3,1,3]"
      bias: "T[2,6,8,6]"
      available: [simt]
    huge-padding:
      <<: *int8_nchw
      param: {pad_h: 1048576, pad_w: 1048576, stride_h: 1048576, stride_w: 1048576}
      available: [fallback_nchw_qs8, simt]
    no-images: {<<: *float_conv, src: "float32[0,4,8,8]", dst: "float32[0,6,6,6]"}
    only-padding:
      <<: *int8_nchw
      param: {pad_h: 2, pad_w: 2}
      src: "qint8(0.02)[2,6,0,3]"
      dst: "qint8(0.2)[2,5,2,5]"
      available: [fallback_nchw_qs8, simt]

    # Refused
    mismatch: {<<: *float_conv, filter: "float32[4,2,3,3]", refused: it has 4 channels; filter takes 2}
    group-mismatch:
      <<: *float_conv
      param: {sparse: GROUP}
      filter: "float32[3,2,2,3,3]"
      refused: filter takes 3 groups of 2
    groups-undeclared: {<<: *float_conv, filter: "float32[2,2,2,3,3]", refused: sparse=DENSE}
    lanes:
      param: {format: NCHW4}
      src: "qint8(1)[1,1,8,8,4]"
      filter: "qint8(1)[6,1,3,3,4]"
      refused: 6 output channels must be a multiple of 4
    large-filter:
      <<: *float_conv
      param: {dilate_w: 5, pad_w: 1}
      refused: "covers 3x11, more than the padded image's 8x10"
    no-taps: {<<: *float_conv, filter: "float32[6,4,0,3]", refused: from 1 to}
    bias-shape: {<<: *float_conv, bias: "float32[6]", refused: "[1, 6, 1, 1] or [1, 6, 6, 6]"}
    bias-scale: {<<: *int8_nchw, bias: "qint32(0.0002001)[1,5,1,1]", available: [], refused: its scale must be 0.0002}
    tiny-bias-scale:
      src: "qint8(0.0001)[1,1,1,1]"
      filter: "qint8(0.0001)[1,1,1,1]"
      bias: "qint32(0.00000002)[1,1,1,1]"
      refused: its scale must be
    scale-underflow: {src: "qint8(1e-30)[1,1,1,1]", filter: "qint8(1e-30)[1,1,1,1]", refused: within float32's range}
    filter-scales:
      sweep: {X: [0, -1, inf, nan]}
      <<: *int8_nchw
      filter_scale: "float32[5] values(1,1,1,X,1)"
      available: []
      refused: filter_scale
    float-filter-scale: {<<: *float_conv, filter_scale: "float32[6]", refused: for a qint8 filter}
    mixed-dtypes: {<<: *int8_nchw, filter: "float32[5,6,3,3]", available: [], refused: must be qint8}
    z-without-dst: {src: "qint8(1)[1,1,1,1]", filter: "qint8(1)[1,1,1,1]", z: "qint8(1)[1,1,1,1]", refused: pass dst=}
    filter-zero-point: {src: "qint8(1)[1,1,1,1]", filter: "qint8(1,3)[1,1,1,1]", refused: zero point must be 0}
    unsigned-filter: {src: "quint8(1,0)[1,1,1,1]", filter: "quint8(1,128)[1,1,1,1]", refused: symmetric int8}
    inner-floats: {<<: *float_conv, param: {inner_scale: 1}, refused: as inner_scale is given}
    inner-zero-point: {<<: *int8_nchw, param: {inner_zero_point: 3}, available: [], refused: needs inner_scale}
    negative-padding: {<<: *float_conv, param: {pad_right: -1}, refused: pad_right is -1}
    zero-stride: {<<: *float_conv, param: {stride_h: 0}, refused: stride_h is 0}
