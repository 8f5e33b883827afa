// The entries of the normalised adjacency matrix of a graph with edge weights:
//
//   value[u, v] = weight[u, v] scale[u] scale[v],  scale = 1 / sqrt(degree), or 0 for degree 0
//
// A degree is the sum of a row's weights. row_reduction.cuh has the kernels.
#pragma once

#include "row_reduction.cuh"

namespace fastmb::propagate {

struct DegreeScale : Sum {
  __device__ static float finish(float degree) { return degree == 0 ? 0 : 1 / sqrtf(degree); }
};

struct EntryWeight {
  const int32_t* edge_ids;  // the index in edge_weight of each entry
  const float* edge_weight;

  __device__ float operator()(const Task&, int64_t entry) const {
    return edge_weight[edge_ids[entry]];
  }
};

struct NormalizedWeight {
  EntryWeight get_weight;
  const int32_t* indices;
  RowValues scales;

  __device__ float operator()(const Task& task, int64_t entry) const {
    const float* neighbor_scales = select_table<float>(scales.tables, !task.is_item);
    const float weight = get_weight(task, entry);
    const float row_scale = scales[task], neighbor_scale = neighbor_scales[indices[entry]];
    // The scales' product overflows if both degrees are subnormal. Ordering them by size gives both
    // directions of an edge the same bits.
    return row_scale > neighbor_scale ? weight * row_scale * neighbor_scale
                                      : weight * neighbor_scale * row_scale;
  }
};

template <class Launch>
void launch_normalization(EntryWeight get_weight, const int32_t* indices, float* values,
                          const Schedule& schedule, const ReductionScratch& scratch,
                          Launch& launch) {
  launch_reduction<DegreeScale>(get_weight, schedule, scratch, launch);
  launch_map(NormalizedWeight{get_weight, indices, scratch.row_totals}, schedule, values, launch);
}

}  // namespace fastmb::propagate
