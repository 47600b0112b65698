// The user's score and mask functions. function_source.py generates each as a constant, SCORE_MOD_SOURCE or
// MASK_MOD_SOURCE, which defines what the defaults here do. Positions are from 0 to 2^30, and may lie past a sequence.
#pragma once
#include "function_steps.cuh"

#ifndef SCORE_MOD_SOURCE
[[maybe_unused]] constexpr bool HAS_SCORE_MOD = false;
#endif
#ifndef MASK_MOD_SOURCE
[[maybe_unused]] constexpr bool HAS_MASK_MOD = false;
#endif

namespace ok {

#ifdef SCORE_MOD_SOURCE
SCORE_MOD_SOURCE
#else
// The function's numbers and tables.
struct ScoreInputs {
  bool unused;
};

// Whether the slope is always 1.
[[maybe_unused]] constexpr bool SCORE_MOD_ONLY_ADDS = true;
// The places where the function reads a table that the score has a derivative by.
[[maybe_unused]] constexpr int TABLE_READS = 0;

__forceinline__ float score_mod(const ScoreInputs& in, float score, int batch, int head, int query, int key) {
  return score;
}

__forceinline__ float score_mod(const ScoreInputs& in, float score, int batch, int head, int query, int key,
                                float& slope) {
  slope = 1.f;
  return score;
}

// Calls `visit(read, table, element, slope)` for each of the TABLE_READS. Elements are numbered in row-major order.
template <class Visit>
__forceinline__ void for_each_table_slope(const ScoreInputs& in, float score, int batch, int head, int query, int key,
                                          Visit visit) {}
#endif

#ifdef MASK_MOD_SOURCE
MASK_MOD_SOURCE
#else
struct MaskInputs {
  bool unused;
};

__forceinline__ bool mask_mod(const MaskInputs& in, int batch, int head, int query, int key) { return true; }
#endif

}  // namespace ok
