// Where a batch has too few tiles of queries for the GPU, or a few very long ones, a tile's keys are split into parts.
//
// The host gives a number of shares. They are dealt out on the device, to each sequence by its work, and its tiles get
// as many parts as they have shares. A part leaves its unnormalised rows in a record, and a second kernel merges a
// tile's records in a fixed order.
#pragma once
#include "packing.cuh"
#include "sequences.cuh"

namespace ok {

constexpr int MOST_PARTS = 128;
constexpr int FEWEST_BLOCKS = 2;  // of keys, in a part

struct TilePart {
  int index;
  int count;
  int record;  // negative if the sequence is not split. A tile's records are adjacent
};

struct RecordHeader {
  TileRows rows;
  int index;
  int count;  // under 2 if the record is unused
  bool is_spoiled;
};
static_assert(sizeof(RecordHeader) == 9 * sizeof(int), "as in key_splits.py");

struct KeySplits {
  int shares;  // 0 not to split
  int rows_a_record;
  int* records_used;
  RecordHeader* headers;
  float2* softmaxes;  // [record, row]: the largest logit, and the sum of exp(logit - largest)
  float* contexts;    // [record, row, channel]
};

__forceinline__ int find_record_row(const KeySplits& splits, int record, int row) {
  return record * splits.rows_a_record + row;
}

// What a sequence asks of the GPU: so many tiles, which have at most so many blocks of keys.
struct SequenceWork {
  int tiles;
  int blocks;
};

class Shares {
 public:
  // By a whole warp. Every block comes to the same result.
  template <class WorkOf> __forceinline__ void deal(const KeySplits& splits, int batch, WorkOf work_of) {
    unsigned long long total = 0;
#pragma unroll 2
    for (int sequence = threadIdx.x % 32; sequence < batch; sequence += 32) {
      const SequenceWork work = work_of(sequence);
      total += static_cast<unsigned long long>(work.tiles) * work.blocks;
    }
    // Slightly low, so that rounding never makes more records than the host has counted on.
    a_block_ = __fdividef(0.9999f * splits.shares, fmaxf(lanes_sum<32>(float(total)), 1.f));
  }

  __forceinline__ int count_parts(int blocks) const {
    return max(min(min(__float2int_ru(blocks * a_block_), blocks / FEWEST_BLOCKS), MOST_PARTS), 1);
  }

 private:
  float a_block_ = 0.f;
};

}  // namespace ok
