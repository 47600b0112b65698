// Where a row of a step goes once it has met its keys: to a later merge, or to the output.
#pragma once
#include "../shared/cache_scales.cuh"
#include "../shared/partials.cuh"
#include "step_problem.cuh"

namespace ok {

constexpr bool FOLDS = HAS_PREFIX || IS_INVARIANT;

// Adds a row's earlier result to its latest. Each step is rounded by itself, so that it gives the same bits in any
// kernel.
struct Fold {
  float of_latest;
  float of_earlier;

  static __forceinline__ Fold onto(float2& softmax, float2 earlier) {
    const float top = fmaxf(softmax.x, earlier.x);
    const Fold fold{shrink_factor(softmax.x, top), shrink_factor(earlier.x, top)};
    softmax = {top, fold(softmax.y, earlier.y)};
    return fold;
  }

  __forceinline__ float operator()(float latest, float earlier) const {
    return fmaf(earlier, of_earlier, __fmul_rn(latest, of_latest));
  }
};

// It starts with a row's largest logit and its sum, which only the thread that `leads` the row stores.
class RowTarget {
 public:
  __forceinline__ RowTarget(float2 softmax = float2{0.f, 0.f}, float value_scale = 0.f)
      : softmax_(softmax), scale_(value_scale) {}

  __forceinline__ void go_on_from(const Partials& partials, long long at) {
    fold_ = Fold::onto(softmax_, partials.softmaxes[at]);
    earlier_ = partials.contexts + at * VALUE_SIZE;
  }

  __forceinline__ void leave_in(const Partials& partials, long long at, bool leads) {
    if (leads) partials.softmaxes[at] = softmax_;
    partial = partials.contexts + at * VALUE_SIZE;
  }

  // After the last keys of this launch.
  __forceinline__ void finish(const Step& step, const RowRun& rows, int row, bool leads) {
    const AttnProblem& problem = step.problem;
    const auto [head, query] = find_row(step, rows, row);
    const int token = rows.query_start + query;
    const long long in_prefix =
        (token + (problem.queries.packed ? 0ll : 1ll * rows.batch * problem.queries.rows)) * problem.heads + head;
    if (is_prefix_pass(step)) return leave_in(step.prefix.results, in_prefix, leads);
    if (HAS_PREFIX && rows.has_prefix && query < rows.queries) go_on_from(step.prefix.results, in_prefix);
    const Normalizer result = normalize(softmax_.x, softmax_.y, sink_logit(problem.rules.sinks, head));
    factor_ = result.factor * (VALUE_SCALES == BY_TOKEN ? 1.f : problem.value_scale);
    out = element<Elem>(problem.out, rows.batch, token, head);
    if (leads && problem.lse.data) *element<float>(problem.lse, rows.batch, head, token) = result.lse;
  }

  // Of two adjacent channels.
  __forceinline__ float2 finished(int channel, float2 sums) const {
    if (!FOLDS) return {sums.x * (scale_ * factor_), sums.y * (scale_ * factor_)};
    sums = {__fmul_rn(sums.x, scale_), __fmul_rn(sums.y, scale_)};
    if (earlier_) {
      const float2 earlier = *reinterpret_cast<const float2*>(earlier_ + channel);
      sums = {fold_(sums.x, earlier.x), fold_(sums.y, earlier.y)};
    }
    return {sums.x * factor_, sums.y * factor_};
  }

  __forceinline__ void put(int channel, float2 sums) const {
    sums = finished(channel, sums);
    if (partial) *reinterpret_cast<float2*>(partial + channel) = sums;
    if (out) *reinterpret_cast<unsigned*>(out + channel) = pack_pair<Elem>(sums.x, sums.y);
  }

  float* partial = nullptr;  // at most one of these two
  Elem* out = nullptr;

 private:
  float2 softmax_;
  float scale_;
  float factor_ = 1.f;
  const float* earlier_ = nullptr;
  Fold fold_{0.f, 0.f};
};

}  // namespace ok
