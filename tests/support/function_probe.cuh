// Calls many score functions at every point of a grid. PROBES defines each in a namespace, with `Inputs` and
// `probe_all`.
#include <oprkit/params.cuh>
#include "../../algos/attention/shared/function_steps.cuh"

struct Points {
  int* positions;  // [count, 4]
  float* scores;
  int count;
  int width;
  float* results;  // [functions, count, width]: the value twice, the slope, then each read's table, element and slope
};

namespace ok {

template <class Inputs> __forceinline__ void probe(const Inputs& in, const Points& points, int function) {
  const int at = thread_in_grid();
  if (at >= points.count) return;
  const int* const place = points.positions + 4 * at;
  const float score = points.scores[at];
  float* const out = points.results + (function * points.count + at) * points.width;
  out[0] = score_mod(in, score, place[0], place[1], place[2], place[3]);
  out[1] = score_mod(in, score, place[0], place[1], place[2], place[3], out[2]);
  for_each_table_slope(in, score, place[0], place[1], place[2], place[3],
                       [&](int read, int table, long long element, float slope) {
                         out[3 + 3 * read] = table, out[4 + 3 * read] = element, out[5 + 3 * read] = slope;
                       });
}

PROBES

}  // namespace ok

struct Params {
  Points points;
  ok::Inputs inputs;
};

extern "C" __global__ void probe_functions(const __grid_constant__ Params p) { ok::probe_all(p.inputs, p.points); }
