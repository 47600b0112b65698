// Depthwise and narrow grouped convolution, from registers. A thread keeps its weights, and slides down a strip of the
// image that is a few pixels wide and a few channels deep. Each turn reads the next rows of src once, adds them to
// every row of dst that sees them, and writes the row that is then complete. Under a dilation, a strip's rows and
// columns are that far apart.
// Constants: those of epilogue.cuh and sliding_products.cuh, THREADS, MIN_BLOCKS, SRC_PIECE, AHEAD (the turns that load
// at once), and CHANNELS_LAST.
#include <oprkit/early_start.cuh>
#include "sliding_products.cuh"

using namespace ok;

struct Params {
  ConvProblem problem;
  int places;     // in the batch: strips down, times strips across
  Divisor slabs;  // of channels: a thread's, or ON_TENSOR_CORES a warp's
  Divisor across;
  Divisor down;
  Divisor dilation_h;
  Divisor dilation_w;
  int rows;  // of dst in one strip
  StreamState state;
};

constexpr int ROWS_A_TURN = STRIDE_H < TAPS_H ? STRIDE_H : TAPS_H, OPEN_ROWS = ceil_div(TAPS_H, STRIDE_H);

// That which the thread `reads` or writes. Neighbouring threads are neighbours in memory. On the tensor cores a warp
// has four places and one slab, and reads each place in two halves.
__forceinline__ Strip find_strip(const Params& p, bool reads) {
  const int thread = blockIdx.x * THREADS + threadIdx.x, lane = threadIdx.x % 32;
  int place, slab;
  if (CHANNELS_LAST) {
    const Quotient found = divide(ON_TENSOR_CORES ? thread / 32 : thread, p.slabs);
    place = ON_TENSOR_CORES ? 4 * found.whole + (reads ? lane / 8 : lane % 4) : found.whole, slab = found.rest;
  } else {
    const int in_image = p.across.value * p.down.value, plane = thread / in_image;
    const Quotient found = divide(plane, p.slabs);
    place = thread + (found.whole - plane) * in_image, slab = found.rest;
  }
  const auto [row, across] = divide(min(place, p.places - 1), p.across);
  const auto [batch, down] = divide(row, p.down);
  const auto start = [](int index, const Divisor& dilation, int length) {
    const auto [whole, phase] = divide(index, dilation);
    return phase + whole * length * dilation.value;
  };
  const int channel = !ON_TENSOR_CORES ? slab * CHANNELS
                      : reads          ? (4 * slab + lane % 4) * CHANNELS
                                       : (8 * slab + lane / 4) * OUT_CHANNELS;
  const int half = ON_TENSOR_CORES && reads ? lane / 4 % 2 * COLUMNS * p.dilation_w.value : 0;
  const bool exists = place < p.places && channel < p.problem.groups * p.problem.outputs;
  return {{batch, start(down, p.dilation_h, p.rows), start(across, p.dilation_w, OUT_COLUMNS) + half}, channel, exists};
}

// The strip's rows of src, in order. Padding is real zero.
class RowReader {
 public:
  __forceinline__ RowReader(const ConvProblem& p, const Strip& strip, int rows)
      : p_(p), h_(strip.first.h * STRIDE_H - p.pad.h) {
    const int left = strip.first.w * STRIDE_W - p.pad.w;
    const long long end = h_ + ((rows - 1ll) * STRIDE_H + TAPS_H - 1) * p.dilation.h + 1;
    end_ = strip.exists ? max(min(end, 1ll * p.image.h), 0ll) : 0;
    row_ = at<Elem>(p.src, {strip.first.batch, h_, left}, ON_TENSOR_CORES ? strip.channel : strip.channel / p.outputs);
#pragma unroll
    for (int j = 0; j < SPAN; ++j) has_column_[j] = unsigned(left + j * p.dilation.w) < p.image.w;
  }

  __forceinline__ void read(Row (&rows)[ROWS_A_TURN]) {
    const long long down = p_.dilation.h * p_.src.stride[2], across = p_.dilation.w * p_.src.stride[3];
#pragma unroll
    for (int i = 0; i < ROWS_A_TURN; ++i) {
      const bool has_row = unsigned(h_ + i * p_.dilation.h) < end_;
#pragma unroll
      for (int j = 0; j < SPAN; ++j) {
        rows[i][j] = has_row && has_column_[j] ? load(row_ + i * down + j * across) : padding(p_);
      }
    }
    h_ += STRIDE_H * p_.dilation.h, row_ += STRIDE_H * down;
  }

 private:
  __forceinline__ Channels load(const Elem* first) const {
    Channels run;
    run.load<SRC_PIECE>([&](int e) { return first + e * p_.src.stride[LANES > 1 ? 4 : 1]; }, CHANNELS);
    return run;
  }

  const ConvProblem& p_;
  const Elem* row_;
  int h_;
  unsigned end_;
  bool has_column_[SPAN];
};

// The strip's rows of dst, in order.
class RowWriter {
 public:
  __forceinline__ RowWriter(const ConvProblem& p, const Strip& strip, int rows)
      : p_(p),
        next_(strip.first),
        channel_(strip.channel),
        end_(strip.exists ? min(next_.h + rows * p.dilation.h, p.result.h) : 0),
        in_dst_(offset_of(p.dst, next_)),
        in_z_(offset_of(p.z, next_)) {}

  // Before the row's last products, which hide it.
  __forceinline__ void load_residual() {
#pragma unroll
    for (int c = 0; c < OUT_COLUMNS; ++c) {
      z_[c] = load_z<OUT_CHANNELS>(p_, in_z_ + c * across(p_.z), channel_, count(c));
    }
  }

  __forceinline__ void write(const Products& products, RowSums& sums) {
    products.mend(sums, p_, {next_, channel_, next_.h < end_});
#pragma unroll
    for (int c = 0; c < OUT_COLUMNS; ++c) {
      const Pixel pixel{next_.batch, next_.h, next_.w + c * p_.dilation.w};
      store_dst(products.finish(p_, sums[c], z_[c], pixel, channel_, count(c)), p_, in_dst_ + c * across(p_.dst),
                channel_, count(c));
    }
    next_.h += p_.dilation.h, in_dst_ += p_.dilation.h * p_.dst.stride[2], in_z_ += p_.dilation.h * p_.z.stride[2];
  }

 private:
  __forceinline__ long long across(const TensorRef& image) const { return p_.dilation.w * image.stride[3]; }
  __forceinline__ int count(int column) const {
    return next_.h < end_ && next_.w + column * p_.dilation.w < p_.result.w ? OUT_CHANNELS : 0;
  }

  const ConvProblem& p_;
  Pixel next_;
  const int channel_, end_;
  long long in_dst_, in_z_;
  Run<ZElem, OUT_CHANNELS> z_[OUT_COLUMNS];
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) conv_sliding(const __grid_constant__ Params params) {
  const ConvProblem& p = params.problem;
  const Strip read = find_strip(params, true), written = find_strip(params, false);
  RowReader reader(p, read, params.rows);
  RowWriter writer(p, written, params.rows);
  wait_for_previous_kernel();
  Row queue[AHEAD][ROWS_A_TURN];
#pragma unroll
  for (int a = 0; a < AHEAD; ++a) reader.read(queue[a]);
  const Products products(p, written.channel, read.channel, params.state);

  RowSums open[OPEN_ROWS] = {};  // the newest first
#pragma unroll 1
  for (int turn = 1 - OPEN_ROWS; turn < params.rows;) {
#pragma unroll
    for (int a = 0; a < AHEAD; ++a, ++turn) {
      if (a && turn == params.rows) return;
      if (turn >= 0) writer.load_residual();
#pragma unroll
      for (int age = OPEN_ROWS - 1; age >= 0; --age) {
#pragma unroll
        for (int e = 0; e < OUT_COLUMNS * OUT_CHANNELS; ++e) {
          const int c = e / OUT_CHANNELS, k = e % OUT_CHANNELS;
          open[age][c][k] = age ? open[max(age - 1, 0)][c][k] : products.start(k);
        }
#pragma unroll
        for (int i = 0; i < ROWS_A_TURN; ++i) {
          if (age * STRIDE_H + i < TAPS_H) products.add(open[age], p, queue[a][i], age * STRIDE_H + i);
        }
      }
      reader.read(queue[a]);
      if (turn >= 0) writer.write(products, open[OPEN_ROWS - 1]);
    }
  }
}
