// A whole row's partial result, as warps and pieces leave it for their merging. Constants: PIECES_AT_ONCE.
#pragma once
#include "../shared/partials.cuh"
#include "token_tiles.cuh"

namespace ok {

struct alignas(16) Record {
  float4 context[QUADS];
  float2 softmaxes[2];  // the second is that of a run of records, merged into this one
};

// A thread merges a strand of a row, WIDTH quads, so that more rows take a block no more passes.
constexpr int WIDTH = QUADS % ROW_TILES ? 2 : ROW_TILES, STRANDS = QUADS / WIDTH;
using Strand = Partial<WIDTH>;

__forceinline__ Strand read_strand(const Record& record, int strand) {
  Strand part;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) part.context[i] = record.context[strand + i * STRANDS];
  part.softmax = record.softmaxes[0];
  return part;
}

// Merges a strand of `count` records in global memory, which are `apart` records from one another.
__forceinline__ Strand merge_strands(const Record* first, unsigned apart, int count, int strand, int level) {
  const auto context = kept(reinterpret_cast<unsigned long long>(&first->context[strand]));
  const auto softmax = kept(reinterpret_cast<unsigned long long>(&first->softmaxes[level]));
  return merge_partials<PIECES_AT_ONCE>(count, [&](unsigned turn) {
    const auto offset = static_cast<unsigned long long>(turn * apart) * unsigned(sizeof(Record));
    const float4* const quads = reinterpret_cast<const float4*>(context + offset);
    Strand part;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) part.context[i] = __ldcg(quads + i * STRANDS);
    part.softmax = __ldcg(reinterpret_cast<const float2*>(softmax + offset));
    return part;
  });
}

__forceinline__ void write_strand(Record& record, int strand, int level, const Strand& part) {
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) record.context[strand + i * STRANDS] = part.context[i];
  if (strand == 0) record.softmaxes[level] = part.softmax;
}

}  // namespace ok
