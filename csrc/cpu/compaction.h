// Stream compaction of a tile's active indices, with no branch that depends on the scores.
//
// A kernel first writes a lane mask per vector. Compaction is a separate pass, because loads would
// otherwise stall behind stores with unresolved addresses.
#pragma once

#include "scores.h"

namespace fastmb {

constexpr int kTilePairs = kTileItems * kTileUsers, kTileVectors = kTilePairs / kLanes;

struct IndexCompactor {
  // Fills `vectors` with the indices of the non-zero lane masks of the first `num_items` items.
  int compact_vectors(int num_items) const {
    const int32_t* masks = lane_masks;
    int32_t* active_vectors = vectors;
    int count = 0;
    for (int index = 0; index < num_items * kUserVecs; index += kLanes) {
      const unsigned nonzero_mask = get_sign_mask(-load<IntVec>(masks + index));
      store(active_vectors + count, mask_to_indices(nonzero_mask) + index);
      count += __builtin_popcount(nonzero_mask);
    }
    while (count && active_vectors[count - 1] >= num_items * kUserVecs) --count;
    return count;
  }

  // Fills `pair_indices` with the lanes in get_mask(vector), for the first `count` of `vectors`.
  template <class GetMask>
  int compact_indices(int count, GetMask get_mask) const {
    const int32_t* active_vectors = vectors;
    int32_t* output = pair_indices;
    int size = 0;
    for (int n = 0; n < count; ++n) {
      const unsigned lanes = get_mask(active_vectors[n]);
      store(output + size, mask_to_indices(lanes) + (IntVec{} + active_vectors[n]) * kLanes);
      size += __builtin_popcount(lanes);
    }
    return size;
  }

  int compact_masked_indices(int count) const {
    const int32_t* masks = lane_masks;
    return compact_indices(count, [masks](int index) { return masks[index]; });
  }

  const Buffer<int32_t> lane_masks = Buffer<int32_t>::zeros(kTileVectors);
  const Buffer<int32_t> vectors{kTileVectors + kLanes}, pair_indices{kTilePairs + kLanes};
};

}  // namespace fastmb
