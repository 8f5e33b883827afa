// The entries of the normalised adjacency matrix of a graph with edge weights:
//
//   value[u, v] = weight[u, v] scale[u] scale[v],  scale = 1 / sqrt(degree), or 0 for degree 0
//
// The first pass gathers the weights and sums them into degrees; the second scales them. One task
// owns each row and adds its weights in order.
#pragma once

#include <cmath>

#include "graph.h"

namespace fastmb::propagate {

// `edge_ids` holds the index in `edge_weight` of each entry. `graph.values` is not read.
inline void normalize_edges(const Graph& graph, const int32_t* edge_ids, const float* edge_weight,
                            int64_t num_edges, float* values, int num_threads) {
  const Buffer<float> buffer(graph.num_users + graph.num_items);
  const EmbeddingPair scales{buffer + 0, buffer + graph.num_users};
  for_each_row(graph, num_threads, [&](const Partition& partition, int64_t row, EntryRange range) {
    double degree = 0;
    for (int64_t entry = range.begin; entry < range.end; ++entry)
      degree += values[entry] = edge_weight[check_index(edge_ids[entry], num_edges)];
    partition.select_table<float>(scales)[row] = degree == 0 ? 0 : 1 / std::sqrt(degree);
  });
  for_each_row(graph, num_threads, [&](const Partition& partition, int64_t row, EntryRange range) {
    // In float, the product of two scales overflows if both degrees are subnormal.
    const double row_scale = partition.select_table<float>(scales)[row];
    const float* neighbor_scales = partition.select_neighbor_table<float>(scales);
    const int64_t neighbor_count = partition.get_neighbor_count();
    for (int64_t entry = range.begin; entry < range.end; ++entry)
      values[entry] *=
          row_scale * neighbor_scales[check_index(graph.indices[entry], neighbor_count)];
  });
}

}  // namespace fastmb::propagate
