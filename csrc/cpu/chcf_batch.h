// The users of a CHCF loss, laid out once per call for the tiles of chcf.h.
#pragma once

#include <optional>

#include "chcf_problem.h"
#include "quantized_bounds.h"

namespace fastmb::chcf {

// The offset of (`user`, behaviour `k`) in an array with layout [block][k][user in block].
inline int64_t get_bound_offset(int64_t user, int64_t k, int64_t num_behaviors) {
  return (user / kTileUsers * num_behaviors + k) * kTileUsers + user % kTileUsers;
}

// The batch of users in the layouts that the tiles read. Padding users are all zeros, and so is
// everything they contribute.
struct Batch {
  explicit Batch(const Problem& p)
      : num_behaviors(p.options.behavior_weights.size()),
        width(round_up(p.dim, kLanes)),
        padded_user_count(round_up(p.users.row_count, kTileUsers)),
        panels(p.users.emb, p.users.row_count, p.dim),
        rows(p.users.row_count, p.dim),
        bounds(Buffer<float>::zeros(padded_user_count * num_behaviors)),
        weights(Buffer<float>::zeros(padded_user_count)) {
    rows.set_rows(p.users.emb, p.users.row_count);
    // Quantizing the items costs as much as scoring them for a few dozen users.
    if (kHasByteProducts && p.options.hinge && p.dim <= kMaxQuantizedDim && p.users.row_count >= 64)
      quantized_panels.emplace(rows.submatrix(0), p.users.row_count, p.dim);
    for (float weight : p.options.behavior_weights)
      negative_weights.push_back(weight * p.options.negative_weight);
    std::copy_n(p.row_weights, p.users.row_count, &weights[0]);
    for (int64_t u = 0; u < p.users.row_count; ++u)
      for (int64_t k = 0; k < num_behaviors; ++k)
        bounds[get_bound_offset(u, k, num_behaviors)] = p.users.bounds[u * num_behaviors + k];
  }

  int64_t num_behaviors, width, padded_user_count;
  UserPanels panels;
  PaddedRows rows;
  std::optional<QuantizedPanels> quantized_panels;
  Buffer<float> bounds, weights;
  std::vector<float> negative_weights;  // lambda_k w
};

}  // namespace fastmb::chcf
