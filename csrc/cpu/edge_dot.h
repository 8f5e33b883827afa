// A dot product per entry: output[entry] = x[row] . y[neighbour].
//
// A block of a row's columns stays in registers while its neighbours' rows are gathered, as in
// propagate.h. The task that owns a row (graph.h) writes its entries, and adds the blocks in order.
#pragma once

#include "gemm.h"
#include "graph.h"

namespace fastmb::propagate {

FASTMB_INLINE float sum_lanes(float value) { return value; }

template <int GroupSize = kLanes / 2>
FASTMB_INLINE float sum_lanes(Vec value) {
  value = fold<GroupSize>(value, value, Add{});
  if constexpr (GroupSize > 1) return sum_lanes<GroupSize / 2>(value);
  return value[0];
}

// The columns from `first`, as Count groups of type T: Vec or, for very narrow rows, float. The
// last group may overlap the one before, and then x is 0 in the repeated columns.
template <class T, int Count>
void dot_columns(const EdgeDot& p, const Partition partition, int64_t first) {
  constexpr int kStep = sizeof(T) / sizeof(float);
  const int64_t dim = p.dim, last = std::min<int64_t>((Count - 1) * kStep, dim - kStep - first);
  const auto column = [last](int j) { return j == Count - 1 ? last : j * kStep; };
  const float* x = partition.select_table<float>(p.x) + first;
  const NeighborRows<float, Count * kStep> neighbors(
      partition, partition.select_neighbor_table<float>(p.y) + first, dim);
  float* output = p.output;
  float lane_columns[kStep];
  for (int i = 0; i < kStep; ++i) lane_columns[i] = last + i;
  const auto is_new_column = load<T>(lane_columns) >= float((Count - 1) * kStep);

  for (int64_t row = partition.begin; row < partition.end; ++row) {
    const auto [begin, end] = partition.get_entries(row);
    T x_row[Count];
    FASTMB_UNROLL
    for (int j = 0; j < Count; ++j) x_row[j] = load<T>(x + row * dim + column(j));
    x_row[Count - 1] = is_new_column ? x_row[Count - 1] : T{};
    for (int64_t entry = begin; entry < end; ++entry) {
      const float* y_row = neighbors.get_row(entry);
      T sums[2] = {};
      FASTMB_UNROLL
      for (int j = 0; j < Count; ++j)
        sums[j % 2] = mul_add(x_row[j], load<T>(y_row + column(j)), sums[j % 2]);
      output[entry] = (first ? output[entry] : 0.f) + sum_lanes(sums[0] + sums[1]);
    }
  }
}

template <class T>
void dot_rows(const EdgeDot& p, const Partition& partition) {
  constexpr int kStep = sizeof(T) / sizeof(float);
  for_each_block<8>(ceil_div(p.dim, kStep), [&](int64_t first, auto count) {
    dot_columns<T, count()>(p, partition, first * kStep);
  });
}

// fastmb/ops sends only float32.
inline void compute_edge_dot(const EdgeDot& p, int num_threads) {
  const auto run_rows = p.dim < kLanes ? dot_rows<float> : dot_rows<Vec>;
  for_each_partition(p.graph, 8. * p.dim, num_threads,
                     [&](const Partition& partition) { run_rows(p, partition); });
}

}  // namespace fastmb::propagate
