// The order of output channels on the tensor cores.
#pragma once

namespace ok {

// A thread's sums are columns 8j + 2q and the next. Channels are dealt to columns so that those are runs of RUN
// adjacent ones.
template <int RUN> constexpr int channel_of_column(unsigned column) {
  const unsigned within = column % (4 * RUN);
  return column - within + within % 8 / 2 * RUN + within / 8 * 2 + within % 2;
}

}  // namespace ok
