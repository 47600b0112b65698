// Bias, rotation and append of new tokens. Each step is rounded by itself, so that all algorithms store the same bytes.
// Constants: Elem, KeyElem, ValueElem, RotaryElem, HEAD_SIZE, VALUE_SIZE, HAS_POSITIONS, PositionElem.
#pragma once
#include "kv_cache.cuh"
#include <oprkit/quantize.cuh>

namespace ok {

struct TokenSource {
  TensorRef tokens;  // [batch, token, head, channel]
  TensorRef bias;    // [head, channel]
};

struct Rotary {
  TensorRef cos;  // [position, pair]
  TensorRef sin;
  int pairs;  // 0 for none
  bool interleaved;
};

struct NewTokens {
  TokenSource q;
  TokenSource k;
  TokenSource v;
  Rotary rotary;
};

// A token's place in q, k and v.
struct NewToken {
  int batch;
  int row;
  int position;  // for rotation; negative to leave it unrotated
};

struct Positions {
  TensorRef of_tokens;  // [batch, token]
  int limit;            // the rows of the rotary tables
};

// It makes all of a token's q and k NaN.
constexpr int LOST_POSITION = -2;

// `usual` is the position of a token for which none is given.
__forceinline__ NewToken place_token(const Positions& positions, int batch, int row, int usual) {
  if (!HAS_POSITIONS) return {batch, row, usual};
  const PositionElem given = *element<PositionElem>(positions.of_tokens, batch, row);
  return {batch, row, given >= 0 && given < positions.limit ? int(given) : LOST_POSITION};
}

__forceinline__ bool is_lost(const NewToken& token) { return HAS_POSITIONS && token.position == LOST_POSITION; }

__forceinline__ NewToken unrotated(const NewToken& token) { return {token.batch, token.row, -1}; }

// A head is cut into parts, one part a thread, of two pairs of channels that rotate together.
constexpr int KEY_PARTS = ceil_div(HEAD_SIZE, 4), VALUE_PARTS = ceil_div(VALUE_SIZE, 4);

// Calls store(channel, value) for each channel of a part. All loads come first, so they are in flight together.
template <int SIZE, class Store>
__forceinline__ void bias_and_rotate(const TokenSource& source, const Rotary& rotary, const NewToken& token, int head,
                                     int part, Store store) {
  const Elem* const row = element<Elem>(source.tokens, token.batch, token.row, head);
  const Elem* const bias = element<Elem>(source.bias, head);
  int channels[4];
  float values[4], addends[4], cos[2], sin[2];
  bool rotates[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int pair = part + i * ceil_div(SIZE, 4);
    rotates[i] = pair < rotary.pairs && token.position >= 0;
    const bool is_split = rotates[i] && !rotary.interleaved;
    channels[2 * i] = is_split ? pair : 2 * pair;
    channels[2 * i + 1] = is_split ? pair + rotary.pairs : 2 * pair + 1;
    cos[i] = rotates[i] ? to_float(*element<RotaryElem>(rotary.cos, token.position, pair)) : 0.f;
    sin[i] = rotates[i] ? to_float(*element<RotaryElem>(rotary.sin, token.position, pair)) : 0.f;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int channel = SIZE % 4 ? min(channels[i], SIZE - 1) : channels[i];
    values[i] = to_float(row[channel * source.tokens.stride[3]]);
    addends[i] = source.bias.data ? to_float(bias[channel * source.bias.stride[1]]) : -0.f;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = __fadd_rn(values[i], addends[i]);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float turn = __fmul_rn(values[i ^ 1], i % 2 ? sin[i / 2] : -sin[i / 2]);
    const float result = rotates[i / 2] ? __fadd_rn(__fmul_rn(values[i], cos[i / 2]), turn) : values[i];
    if (SIZE % 4 == 0 || channels[i] < SIZE) store(channels[i], is_lost(token) ? not_a_number() : result);
  }
}

// Appends one of the KEY_PARTS + VALUE_PARTS parts of a token's head, at `position` in its sequence.
__forceinline__ void append_part(const KVCache& cache, const NewTokens& fresh, int sequence, int position,
                                 const NewToken& token, int head, int part, const StreamState& state) {
  const auto writer = [&](const CacheSide& side, auto stored) {
    using Stored = decltype(stored);
    Stored* const target = find_cached<Stored>(side, sequence, slot_of(cache, position), head, state);
    return [target, &side](int channel, float value) {
      if (target) target[channel * side.tokens.stride[3]] = quantize<Stored>(value, side.scale);
    };
  };
  if (part < KEY_PARTS) {
    bias_and_rotate<HEAD_SIZE>(fresh.k, fresh.rotary, token, head, part, writer(cache.k, KeyElem{}));
  } else {
    bias_and_rotate<VALUE_SIZE>(fresh.v, fresh.rotary, unrotated(token), head, part - KEY_PARTS,
                                writer(cache.v, ValueElem{}));
  }
}

// Of query `index` of the last `count` in a sequence of `length`. Queries from before its start rotate as its first.
__forceinline__ int rotary_position(int length, int count, int index) {
  return length > 0 ? max(length - count + index, 0) : -1;
}

}  // namespace ok
