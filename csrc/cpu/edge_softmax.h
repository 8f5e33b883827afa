// The softmax of each row's entries, and the row sums that its derivative needs:
//
//   output[entry] = exp(input[entry] - maximum[row]) / (the row's sum of those, unless that is 0)
//
// Most rows are a few vectors long, so the exponentials take one flat pass over a whole partition
// (graph.h), between two passes by row.
#pragma once

#include <limits>

#include "graph.h"

namespace fastmb::propagate {

// In double, since a row can have millions of similar terms.
inline float sum_entries(const float* values, EntryRange entries) {
  double totals[4] = {};
  int64_t entry = entries.begin;
  for (; entry + 4 <= entries.end; entry += 4)
    for (int i = 0; i < 4; ++i) totals[i] += values[entry + i];
  for (; entry < entries.end; ++entry) totals[0] += values[entry];
  return (totals[0] + totals[1]) + (totals[2] + totals[3]);
}

// Replaces each value v <= 0 by exp(v).
inline void exponentiate_entries(float* values, EntryRange entries) {
  const auto exponentiate = [](Vec v) { return exp2(v * 1.44269504f); };
  int64_t entry = entries.begin;
  for (; entry + kLanes <= entries.end; entry += kLanes)
    store(values + entry, exponentiate(load(values + entry)));
  for (; entry < entries.end; ++entry) values[entry] = exponentiate(splat(values[entry]))[0];
}

inline void compute_edge_softmax(const Graph& graph, const float* input, float* output,
                                 int num_threads) {
  for_each_partition(graph, 64, num_threads, [&](const Partition& partition) {
    for (int64_t row = partition.begin; row < partition.end; ++row) {
      const auto [begin, end] = partition.get_entries(row);
      float maximum = std::numeric_limits<float>::lowest();  // finite, so a row of -inf gives 0
      for (int64_t entry = begin; entry < end; ++entry) maximum = std::max(maximum, input[entry]);
      for (int64_t entry = begin; entry < end; ++entry) output[entry] = input[entry] - maximum;
    }
    exponentiate_entries(output,
                         partition.get_entries(partition.begin, partition.end - partition.begin));
    for (int64_t row = partition.begin; row < partition.end; ++row) {
      const EntryRange entries = partition.get_entries(row);
      const float total = sum_entries(output, entries), scale = total == 0 ? 0 : 1 / total;
      for (int64_t entry = entries.begin; entry < entries.end; ++entry) output[entry] *= scale;
    }
  });
}

// output[entry] = the sum of `input` over the entry's row.
inline void broadcast_row_sums(const Graph& graph, const float* input, float* output,
                               int num_threads) {
  for_each_row(graph, num_threads, [&](const Partition&, int64_t, EntryRange entries) {
    std::fill(output + entries.begin, output + entries.end, sum_entries(input, entries));
  });
}

}  // namespace fastmb::propagate
