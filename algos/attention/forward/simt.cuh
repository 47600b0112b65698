// Attention over chosen slots for any dtype, head size and strides, a warp a query and head.
// Constants: Elem, KeyElem, ValueElem, and those of scores.cuh.
#include "../shared/cache_scales.cuh"
#include "../../toolkit/row_softmax.cuh"
#include "problem.cuh"
#include "slot_users.cuh"

using namespace ok;

constexpr int OWN_CHANNELS = VALUE_SIZE < 512 ? ceil_div(VALUE_SIZE ? VALUE_SIZE : 1, 32) : 16;

struct Params {
  AttnProblem problem;
  TensorRef key_slots;  // [batch, query, slot]
  SlotUsers users;
  TensorRef max_logits;
  int page_size;
  int slot_count;
  CacheScales scales;
  StreamState state;
};

// It meets the keys once for each 32 OWN_CHANNELS channels of the output.
__forceinline__ void attend(const Params& p, int batch, int row, int head, int first_channel) {
  const AttnProblem& problem = p.problem;
  const int sequence = problem.queries.packed ? find_owner(problem.queries, row) : batch,
            kv_head = head / problem.group_size;
  const Sequence span = problem.queries.batch ? find_sequence(problem.queries, sequence) : Sequence{0, 0, true};
  const int slots = has_slots(p.users, sequence) && row >= span.start && row < span.start + span.length
                        ? problem.keys.rows
                        : 0,
            lane = threadIdx.x % 32;
  float largest = -0x1.fffffep127f, sum = span.valid && is_valid_user(p.users, sequence) ? 0.f : not_a_number(),
        context[OWN_CHANNELS] = {};
  for (int index = 0; index < slots; ++index) {
    const int slot = *element<int>(p.key_slots, batch, row, index);
    if (slot < -1 || slot >= p.slot_count) report(p.state, BAD_PAGE_NUMBER, sequence), sum = not_a_number();
    if (slot < 0 || slot >= p.slot_count) continue;
    const int page = slot / p.page_size, within = slot % p.page_size;
    float product = 0.f;
    for (int channel = lane; channel < HEAD_SIZE; channel += 32) {
      product += to_float(*element<Elem>(problem.q, batch, row, head, channel)) *
                 to_float(*element<KeyElem>(problem.k, page, within, kv_head, channel));
    }
    float logit[1] = {lanes_sum<32>(product) * read_scale(p.scales.k, page, within, kv_head, sequence, p.state)};
    ScorePolicy::scale_and_cap<false>(logit, problem.rules, [](int) { return BiasElem{}; }, nullptr);
    const float top = fmaxf(largest, logit[0]), rescale = expf(largest - top), weight = expf(logit[0] - top);
    const float scaled = weight * read_scale(p.scales.v, page, within, kv_head, sequence, p.state);
    largest = top, sum = sum * rescale + weight;
#pragma unroll
    for (int i = 0; i < OWN_CHANNELS; ++i) {
      const int channel = first_channel + 32 * i + lane;
      if (channel < VALUE_SIZE) {
        context[i] =
            context[i] * rescale + scaled * to_float(*element<ValueElem>(problem.v, page, within, kv_head, channel));
      }
    }
  }
  const auto [factor, lse] = normalize(largest, sum, sink_logit(problem.rules.sinks, head));
  if (problem.lse.data && lane == 0) *element<float>(problem.lse, batch, head, row) = lse;
  if (p.max_logits.data && lane == 0) *element<float>(p.max_logits, batch, head, row) = sum > 0.f ? largest : lse;
#pragma unroll
  for (int i = 0; i < OWN_CHANNELS; ++i) {
    const int channel = first_channel + 32 * i + lane;
    if (channel < VALUE_SIZE) {
      *element<Elem>(problem.out, batch, row, head, channel) =
          from_float<Elem>(context[i] * factor * problem.value_scale);
    }
  }
}

extern "C" __global__ void attention_simt(const __grid_constant__ Params p) {
  const Sequences& queries = p.problem.queries;
  report_bad_lengths(queries, p.state, thread_in_grid(), threads_in_grid());
  report_bad_lengths(p.users.lengths, p.state, thread_in_grid(), threads_in_grid());
  const long long tokens = queries.packed ? queries.rows : static_cast<long long>(queries.batch) * queries.rows;
  for (long long index = thread_in_grid() / 32; index < tokens * p.problem.heads; index += threads_in_grid() / 32) {
    const long long token = index / p.problem.heads;
    for (int channel = 0; channel == 0 || channel < VALUE_SIZE; channel += 32 * OWN_CHANNELS) {
      attend(p, token / queries.rows, token % queries.rows, index % p.problem.heads, channel);
    }
  }
}
