// The sum of an ensemble of regression trees of up to 32 leaves, without branches (QuickScorer:
// Lucchese et al., 2015).
//
// Leaves are numbered from left to right. Every split that a row fails eliminates the leaves of
// its left subtree, and the row's leaf is the first that remains. A task owns a tile of rows, one
// per lane, and adds the trees in order.
#pragma once

#include <stdexcept>

#include "runtime.h"
#include "simd.h"

namespace fastmb::trees {

constexpr int kMaxLeaves = 32, kTileVectors = 4, kTileRows = kTileVectors * kLanes;

struct Ensemble {
  const int32_t* split_features;  // (num_trees, num_splits)
  const float* thresholds;        // a row goes left if its feature is at most this
  const int32_t* left_leaves;     // bit i: leaf i is in the split's left subtree
  const float* leaf_values;       // (num_trees, kMaxLeaves)
  int64_t num_trees, num_splits;
};

struct Features {
  const float* values;  // (num_features, num_rows)
  int64_t num_features, num_rows;
};

// `tile` is (num_features, kTileRows), and `sums` is (kTileRows,).
inline void score_tile(const Ensemble& ensemble, const float* tile, float* sums) {
  for (int64_t tree = 0, split = 0; tree < ensemble.num_trees; ++tree) {
    IntVec eliminated[kTileVectors] = {};
    for (; split < (tree + 1) * ensemble.num_splits; ++split) {
      const float* feature = tile + ensemble.split_features[split] * kTileRows;
      const Vec threshold = splat(ensemble.thresholds[split]);
      FASTMB_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        eliminated[v] |= (load(feature + v * kLanes) > threshold) & ensemble.left_leaves[split];
    }
    int32_t remaining[kTileRows];
    FASTMB_UNROLL
    for (int v = 0; v < kTileVectors; ++v) store(remaining + v * kLanes, ~eliminated[v] | INT32_MIN);
    const float* leaf_values = ensemble.leaf_values + tree * kMaxLeaves;
    FASTMB_UNROLL
    for (int row = 0; row < kTileRows; ++row) sums[row] += leaf_values[__builtin_ctz(remaining[row])];
  }
}

inline void run(const Ensemble& ensemble, const Features& features, float* output,
                int num_threads) {
  const int64_t split_count = ensemble.num_trees * ensemble.num_splits;
  for (int64_t split = 0; split < split_count; ++split)
    if (uint32_t(ensemble.split_features[split]) >= features.num_features)
      throw std::out_of_range("split_features has an index that is out of range");

  const int num_workers = choose_worker_count(double(split_count) * features.num_rows, num_threads);
  run_tasks(num_workers, ceil_div(features.num_rows, kTileRows), [&](int64_t task) {
    const int64_t first = task * kTileRows;
    const int64_t row_count = std::min<int64_t>(kTileRows, features.num_rows - first);
    const auto tile = Buffer<float>::zeros(features.num_features * kTileRows);
    for (int64_t f = 0; f < features.num_features; ++f)
      std::copy_n(features.values + f * features.num_rows + first, row_count, tile + f * kTileRows);
    float sums[kTileRows] = {};
    score_tile(ensemble, tile, sums);
    std::copy_n(sums, row_count, output + first);
  });
}

}  // namespace fastmb::trees
