// The gradients of a score function's tables. Any thread may add to any element, and the bits must repeat, so the sums
// are kept in fixed point, where their order does not matter. A kernel therefore runs twice, with the same work for
// each thread: first it measures how large a sum can get, and then it adds. table_sums.py launches both, and what
// surrounds them.
#pragma once
#include "functions.cuh"

namespace ok {

constexpr int MAX_TABLES = 8;

struct ExactSums {
  unsigned* bounds;             // for each table, the bits of the largest sum of magnitudes that one thread has
  unsigned long long* sums[8];  // of each table's elements in row-major order, or null if it needs no gradient
  int threads_log2;             // of those that add, rounded up
  bool measures;
};

// Terms are even, which leaves a sum's lowest bit to say that one of them was not finite.
constexpr unsigned long long NOT_FINITE = 1;
// As a bound, it makes the whole gradient NaN.
constexpr unsigned SPOILT = ~0u;

// The log2 of the units in a 1. All threads' terms together stay below 2^62 of them.
__forceinline__ int units_log2(const ExactSums& sums, int table) {
  return 62 - sums.threads_log2 - (int(sums.bounds[table] >> 23) - 126);
}

__forceinline__ double power_of_two(int exponent) { return __hiloint2double((1023 + exponent) << 20, 0); }

__forceinline__ float finished_sum(const ExactSums& sums, int table, long long element) {
  const long long sum = sums.sums[table][element];
  if (sum & NOT_FINITE || sums.bounds[table] == SPOILT) return not_a_number();
  return double(sum) * power_of_two(-units_log2(sums, table));
}

// One thread's part. Scores in a row often read the same element, so it sums each such run before it touches memory.
class TableGradients {
 public:
  __forceinline__ TableGradients(const ExactSums& sums, const ScoreInputs& inputs) : sums_(sums), inputs_(inputs) {
    for_each_read([&](int read, int table) { runs_[read].to_half_units = power_of_two(units_log2(sums, table) - 1); });
  }

  // `score` is what score_mod was given, and `dlogit` the gradient of what it gave. A hidden score, whose gradient is
  // 0, adds nothing, even if its slopes are NaN.
  __forceinline__ void add(float dlogit, float score, int batch, int head, int query, int key) {
    if (dlogit == 0.f) return;
    for_each_table_slope(inputs_, score, batch, head, query, key,
                         [&](int read, int table, long long element, float slope) {
                           if (!sums_.sums[table]) return;
                           Run& run = runs_[read];
                           if (element != run.element) end_run(run, table), run.element = element;
                           run.sum = fmaf(dlogit, slope, run.sum);
                         });
  }

  // For a sequence whose length is not valid.
  __forceinline__ void spoil() const {
    for (int table = 0; sums_.measures && table < MAX_TABLES; ++table) atomicMax(sums_.bounds + table, SPOILT);
  }

  // Once, by any of a warp's threads.
  __forceinline__ void finish() {
    for_each_read([&](int read, int table) { end_run(runs_[read], table); });
    for_each_read([&](int, int table) {
      const unsigned bound = __float_as_uint(magnitudes_[table]);
      if (sums_.measures && bound > __ldcg(sums_.bounds + table)) atomicMax(sums_.bounds + table, bound);
    });
  }

 private:
  struct Run {
    long long element = 0;
    float sum = 0.f;
    double to_half_units;
  };

  template <class Visit> __forceinline__ void for_each_read(Visit visit) {
    for_each_table_slope(inputs_, 0.f, 0, 0, 0, 0, [&](int read, int table, long long, float) { visit(read, table); });
  }

  __forceinline__ void end_run(Run& run, int table) {
    const bool is_finite = fabsf(run.sum) < infinity();
    if (sums_.measures) {
      if (is_finite) magnitudes_[table] += fabsf(run.sum);
    } else if (!is_finite) {
      atomicOr(sums_.sums[table] + run.element, NOT_FINITE);
    } else if (run.sum != 0.f) {
      atomicAdd(sums_.sums[table] + run.element, 2 * __double2ll_rn(run.sum * run.to_half_units));
    }
    run.sum = 0.f;
  }

  const ExactSums& sums_;
  const ScoreInputs& inputs_;
  Run runs_[TABLE_READS ? TABLE_READS : 1];
  float magnitudes_[MAX_TABLES] = {};
};

}  // namespace ok
