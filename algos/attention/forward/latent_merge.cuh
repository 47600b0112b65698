// Merges the records of the units that latent_pieces.cuh cut, in the order of their keys. A block has one row of some
// teams' units, and a thread four of its channels. Where units have many pieces, `spread` threads share those.
#include <oprkit/early_start.cuh>
#include "../shared/partials.cuh"
#include "latent_pieces.cuh"

using namespace ok;

constexpr int PIECES_AT_ONCE = 8;

struct Params {
  AttnProblem problem;
  Division division;
  Records records;
  TensorRef max_logits;
  int spread;  // 1 or 4
};

// Unlike merge_partials, it keeps the pieces' softmaxes a lane each, which leaves registers for twice as many threads.
__forceinline__ Partial<> merge_pieces(const Records& records, int team, int count, int quad, int spread) {
  const auto record_row = [&](int piece) { return (2 * (team + piece) + !piece) * records.rows + blockIdx.x; };
  Partial<> total = Partial<>::empty();
  float4& sum = total.context[0];
#pragma unroll 1
  for (int round = 0; round < count; round += spread * PIECES_AT_ONCE) {
    const int first = round + (threadIdx.x & (spread - 1) * PIECES_AT_ONCE), own = first + threadIdx.x % PIECES_AT_ONCE;
    const float2 softmax = own < count ? __ldcg(records.softmaxes + record_row(own)) : Partial<>::empty().softmax;
    float4 terms[PIECES_AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < PIECES_AT_ONCE; ++i) {
      if (first + i < count) terms[i] = __ldcg(reinterpret_cast<const float4*>(records.contexts) + record_row(first + i) * QUADS + quad);
    }
    const float top = fmaxf(total.softmax.x, lanes_max<PIECES_AT_ONCE>(softmax.x));
    const float fall = shrink_factor(total.softmax.x, top), own_factor = shrink_factor(softmax.x, top);
    total.softmax = {top, fall * total.softmax.y + lanes_sum<PIECES_AT_ONCE>(own_factor * softmax.y)};
    sum = {fall * sum.x, fall * sum.y, fall * sum.z, fall * sum.w};
#pragma unroll
    for (int i = 0; i < PIECES_AT_ONCE; ++i) {
      const float factor = __shfl_sync(WHOLE_WARP, own_factor, i, PIECES_AT_ONCE);
      const float4& term = terms[i];
      sum = {fmaf(factor, term.x, sum.x), fmaf(factor, term.y, sum.y), fmaf(factor, term.z, sum.z), fmaf(factor, term.w, sum.w)};
    }
  }
  if (spread > 1) {
    const float top = lanes_max<4, PIECES_AT_ONCE>(total.softmax.x), fall = shrink_factor(total.softmax.x, top);
    const auto added = [&](float own) { return lanes_sum<4, PIECES_AT_ONCE>(fall * own); };
    total = {{{added(sum.x), added(sum.y), added(sum.z), added(sum.w)}}, {top, added(total.softmax.y)}};
  }
  return total;
}

__forceinline__ void merge_row(const Params& p, const CutUnit& cut, int team) {
  const AttnProblem& problem = p.problem;
  const auto [head, query] = find_row(problem, p.division, cut.kv_head, cut.first_row + blockIdx.x);
  if (query >= cut.queries_to_write) return;
  const int place = blockIdx.z * blockDim.x + threadIdx.x, quad = p.spread > 1 ? place / 32 * 8 + place % 8 : place;
  const Partial<> total = merge_pieces(p.records, team, cut.pieces, min(quad, QUADS - 1), p.spread);
  if (quad >= QUADS || threadIdx.x & (p.spread - 1) * PIECES_AT_ONCE) return;
  const auto [factor, lse] = normalize(total.softmax.x, total.softmax.y, sink_logit(problem.rules.sinks, head));
  const float4& sum = total.context[0];
  uint2* const row = reinterpret_cast<uint2*>(element<Elem>(problem.out, cut.batch, cut.query_start + query, head));
  row[quad] = {pack_pair<Elem>(sum.x * factor, sum.y * factor), pack_pair<Elem>(sum.z * factor, sum.w * factor)};
  if (quad == 0) write_statistics(problem, p.max_logits, cut.batch, head, cut.query_start + query, total.softmax, lse);
}

// The grid's second axis goes over the teams, of which a block has at most 32, and its third over the spread.
extern "C" __global__ void __launch_bounds__(round_up(QUADS, 32), 8) attention_latent_merge(const __grid_constant__ Params p) {
  const auto team_of = [](int lane) { return blockIdx.y + lane * gridDim.y; };
  wait_for_previous_kernel();
  const int own = team_of(threadIdx.x % 32);
#pragma unroll 1
  for (unsigned cuts = __ballot_sync(WHOLE_WARP, own < p.division.teams && p.records.cuts[own].pieces); cuts; cuts &= cuts - 1) {
    const int team = team_of(__ffs(cuts) - 1);
    merge_row(p, p.records.cuts[team], team);
  }
}
