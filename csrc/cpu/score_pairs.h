// The scores of a list of (user, item) pairs, with the bits that `top_k` returns.
#pragma once

#include <stdexcept>
#include <string>

#include "scores.h"

namespace fastmb::ranking {

constexpr int64_t kPairsPerTask = 4096;

struct PairList {
  const float* user_emb;
  const float* item_emb;
  int64_t num_users, num_items, dim;
  const int64_t *users, *items;
  int64_t count;
  float* scores;
};

// Scores the pairs in [begin, end), whose indices are valid. Returns whether all are finite.
inline bool score_pair_range(const PairList& p, int64_t begin, int64_t end) {
  const int64_t padded_dim = round_up(p.dim, kLanes);
  const auto copies = Buffer<float>::zeros(padded_dim == p.dim ? 0 : 2 * kLanes * padded_dim);
  const auto get_padded_row = [&](const float* table, int64_t row, int copy_index) {
    if (padded_dim == p.dim) return table + row * p.dim;
    std::copy_n(table + row * p.dim, p.dim, copies + copy_index * padded_dim);
    return static_cast<const float*>(copies + copy_index * padded_dim);
  };
  IntVec non_finite_mask = {};
  for (int64_t first = begin; first < end; first += kLanes) {
    const int count = std::min<int64_t>(kLanes, end - first);
    const float *user_rows[kLanes], *item_rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      const int64_t index = first + std::min(i, count - 1);
      user_rows[i] = get_padded_row(p.user_emb, p.users[index], 2 * i);
      item_rows[i] = get_padded_row(p.item_emb, p.items[index], 2 * i + 1);
    }
    dispatch_width(padded_dim, [&](auto width) FASTMB_LAMBDA {
      const Vec dots = reduce_transposed([&](int i) FASTMB_LAMBDA {
        return compute_lane_products(user_rows[i], item_rows[i], width);
      });
      non_finite_mask |= find_non_finite(dots);
      for (int i = 0; i < count; ++i) p.scores[first + i] = dots[i] + 0.f;  // -0 becomes +0
    });
  }
  return !get_sign_mask(non_finite_mask);
}

// Throws unless all `indices` are from `min_index` to `row_count` - 1.
inline void check_index_range(const char* argument_name, const int64_t* indices, int64_t count,
                              int64_t min_index, int64_t row_count, const std::string& axis_name) {
  for (int64_t i = 0; i < count; ++i)
    if (indices[i] < min_index || indices[i] >= row_count)
      throw std::out_of_range(argument_name + (" has " + axis_name) + " " +
                              std::to_string(indices[i]) + ", but there are " +
                              std::to_string(row_count) + " " + axis_name + "s");
}

// Returns whether all scores are finite.
inline bool score_pairs(const PairList& p, int num_threads) {
  check_index_range("users", p.users, p.count, 0, p.num_users, "user");
  check_index_range("items", p.items, p.count, 0, p.num_items, "item");
  std::atomic<bool> all_finite = true;
  run_tasks(num_threads, ceil_div(p.count, kPairsPerTask), [&](int64_t i) {
    if (!score_pair_range(p, i * kPairsPerTask, std::min(p.count, (i + 1) * kPairsPerTask)))
      all_finite = false;
  });
  return all_finite;
}

}  // namespace fastmb::ranking
