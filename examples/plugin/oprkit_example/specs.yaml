version: 1

RmsNorm:
  cases:
    rows: {sweep: {T: [float32, bfloat16], N: [1, 1000]}, src: "T[5,N]", weight: "T[N]", available: [block_rows]}
    strided: {param: {epsilon: 1e-3}, src: "float16[7,90] order(1,0)", weight: "float16[90] strides(3)"}
    no-rows: {src: "float32[0,8]", weight: "float32[8]"}
    width: {src: "float32[2,8]", weight: "float32[9]", refused: "it must be float32[8]"}

SoftmaxForward:
  cases:
    router: {sweep: {T: [float32, float16], N: [1, 8, 16]}, src: "T[300,N] normal(0,3) hide(0.3)", available: [short_rows]}
    wide: {src: "float32[3,17]", unavailable: {short_rows: over 16}}
