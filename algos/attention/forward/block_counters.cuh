// How the blocks of a launch agree on who does what. One thread of each block calls these.
#pragma once

namespace ok {

struct MergeShare {
  int block;  // among those that merge
  int blocks;
  int tiles;  // 0 for a block that does not
};

// Over StreamState's counters, which are zero at the launch.
class BlockCounters {
 public:
  __forceinline__ void start() { atomicAdd(&started_, 1); }
  __forceinline__ int draw(int queue) { return atomicAdd(&drawn_[queue], 1); }

  // Its place in their list, whose order changes no result.
  __forceinline__ int count_split_tile() { return atomicAdd(&progress_, SPLIT_TILE) / SPLIT_TILE; }

  // Only then may a block wait for the others: one that has not started could be waiting for its SM.
  // The last to start may.
  __forceinline__ bool have_all_started() { return atomicAdd(&started_, 0) == gridDim.x; }

  // After the block's last part.
  __forceinline__ MergeShare meet(bool waits) {
    const unsigned long long own = waits ? WAITING : GONE;
    __threadfence();
    unsigned long long now = atomicAdd(&progress_, own) + own;
    if (!waits) return {0, 1, 0};
    const int block = now % GONE - 1;
    while (now % GONE + now % SPLIT_TILE / GONE < gridDim.x) {
      now = *static_cast<volatile unsigned long long*>(&progress_);
    }
    __threadfence();
    return {block, int(now % GONE), int(now / SPLIT_TILE)};
  }

  // The last block to leave clears them. That depends on no length, so no bad one can spoil a later launch.
  __forceinline__ void leave() {
    __threadfence();
    if (atomicInc(&left_, gridDim.x - 1) == gridDim.x - 1) progress_ = drawn_[0] = drawn_[1] = started_ = 0;
  }

 private:
  static constexpr unsigned long long WAITING = 1, GONE = 1 << 16, SPLIT_TILE = 1ull << 32;

  unsigned long long progress_;  // counts those three
  int drawn_[2];
  int started_;
  unsigned left_;
};

}  // namespace ok
