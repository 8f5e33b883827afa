// Common code of top_k.h and rank_of.h: the loss kernel's score tiles, fused with exclusion.
//
// A task is one block of users against a range of items: all of them, unless there are too few
// full blocks to occupy the workers. Tasks share no floating-point sums, so results do not depend
// on the number of threads.
//
// A pair has one score: `compute_lane_products`, then `reduce_transposed`. A tile sums in another
// order, so it only approximates that score, to within a proven margin. Every comparison that the
// margin leaves open is decided by rescoring, so results do not depend on the batch or the path.
#pragma once

#include <cfloat>
#include <cmath>

#include "pairs.h"
#include "scores.h"

namespace fastmb::ranking {

struct Problem {
  const float* users;
  const float* items;
  int64_t num_users, num_items, dim;
  Pairs exclude;
};

// The largest |values[i]|, or NaN if any value is NaN: the bits of magnitudes order as integers.
inline float find_max_magnitude(const float* values, int64_t count) {
  int32_t max_bits = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i)
    max_bits = std::max(max_bits, load<int32_t>(values + i) & INT32_MAX);
  return load<float>(&max_bits);
}

class Task {
 public:
  Task(const Problem& p, int64_t block, int64_t split_index, int64_t num_splits)
      : first_user(block * kTileUsers),
        num_users(std::min<int64_t>(kTileUsers, p.num_users - first_user)),
        num_vecs(ceil_div(num_users, kLanes)),
        split_index(split_index),
        first_item(p.num_items * split_index / num_splits),
        end_item(p.num_items * (split_index + 1) / num_splits),
        users(num_users, p.dim),
        excluded(p.exclude, first_user, num_users, p.num_items),
        p_(p),
        panels_(p.users + first_user * p.dim, num_users, p.dim),
        tile_items_(kTileItems, p.dim) {
    users.set_rows(p.users + first_user * p.dim, num_users);
    // A sum with n roundings in sequence errs by at most n 2^-24 |user|_1 max|item|, to first
    // order. A tile has dim of them, and the score width / kLanes + log2(kLanes).
    const double relative_error = 1.01 * (p.dim + users.width / kLanes + 4) * 0x1p-24;
    for (int64_t u = 0; u < num_users; ++u) {
      Vec magnitudes = {};
      for (int64_t j = 0; j < users.width; j += kLanes) {
        const Vec values = load(users.submatrix(u).data + j);
        check_finite(values);
        magnitudes += abs(values);
      }
      double norm = 0;
      for (int i = 0; i < kLanes; ++i) norm += magnitudes[i];
      max_user_norm = std::max(max_user_norm, norm);
      error_factors_[u] = std::max<float>(norm * relative_error, FLT_MIN);
    }
  }

  // Fills `scores` with approximations, each within its user's entry of `margins` of the score.
  void approximate_scores(int64_t first, int64_t count) {
    const float* items = p_.items + first * p_.dim;
    panels_.compute_scores(0, num_users, {items, p_.dim}, count, scores);
    const float max_magnitude = find_max_magnitude(items, count * p_.dim);
    check_finite(splat(max_magnitude));
    can_overflow_ = !(max_user_norm * max_magnitude < FLT_MAX / 2);
    if (can_overflow_) {  // no margin holds, so every pair is rescored
      std::fill_n(&scores[0], count * kTileUsers, 0.f);
      std::fill_n(margins, kTileUsers, kInfinity);
      return;
    }
    const Vec underflow_error = splat(4 * p_.dim * FLT_MIN);
    for (int64_t u = 0; u < num_users; u += kLanes)
      store(margins + u, mul_add(load(error_factors_ + u), splat(max_magnitude), underflow_error));
  }

  // Overwrites the current tile's entries at `pair_indices` with their scores.
  void rescore_pairs(int32_t* pair_indices, int count) {
    if (count == 0) return;
    if (pending_rows_) tile_items_.set_rows(std::exchange(pending_rows_, nullptr), tile_size_);
    compute_pair_scores(users.submatrix(0), tile_items_.submatrix(0), pair_indices, count, scores);
    if (can_overflow_)
      for (int i = 0; i < count; ++i) check_finite(splat(scores[pair_indices[i]]));
  }

  void check_finite(Vec values) { non_finite_mask_ |= find_non_finite(values); }
  bool is_finite() const { return !get_sign_mask(non_finite_mask_); }

  // For each tile, calls fill_tile(first item, item count), sets excluded pairs to -inf, and calls
  // visit with the same arguments.
  template <class Fill, class Visit>
  void scan_tiles(Fill fill_tile, Visit visit) {
    for (int64_t first = first_item; first < end_item; first += kTileItems) {
      const int count = std::min<int64_t>(kTileItems, end_item - first);
      pending_rows_ = p_.items + first * p_.dim, tile_size_ = count;
      fill_tile(first, count);
      excluded.for_each_pair(
          0, num_users, first, first + count,
          [&](int64_t u, int64_t v, uint16_t) { scores[v * kTileUsers + u] = -kInfinity; });
      visit(first, count);
    }
  }

  const int64_t first_user, num_users, num_vecs, split_index, first_item, end_item;
  const Buffer<float> scores{kTileItems * kTileUsers};
  float margins[kTileUsers] = {};
  PaddedRows users;
  double max_user_norm = 0;  // L1
  PairCursor excluded;

 private:
  const Problem& p_;
  UserPanels panels_;
  PaddedRows tile_items_;
  const float* pending_rows_ = nullptr;  // the current tile's items, until `tile_items_` has them
  int tile_size_ = 0;
  float error_factors_[kTileUsers] = {};
  bool can_overflow_ = false;
  IntVec non_finite_mask_ = {};
};

struct TaskPartition {
  TaskPartition(const Problem& p, int num_threads)
      : block_count(ceil_div(p.num_users, kTileUsers)),
        num_workers(choose_worker_count(2. * round_up(p.num_users, kLanes) * p.num_items * p.dim,
                                        num_threads)),
        num_splits(ceil_div(num_workers, std::max<int64_t>(p.num_users / kTileUsers, 1))) {}

  // Returns whether all values that the tasks checked were finite.
  template <class Work>
  bool run(const Problem& p, Work work) const {
    std::atomic<bool> all_finite = true;
    run_tasks(num_workers, block_count * num_splits, [&](int64_t i) {
      Task task(p, i / num_splits, i % num_splits, num_splits);
      work(task);
      if (!task.is_finite()) all_finite = false;
    });
    return all_finite;
  }

  int64_t block_count;
  int num_workers;
  int64_t num_splits;
};

}  // namespace fastmb::ranking
