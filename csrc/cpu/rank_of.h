// Counts the other items that score at least as much as each target. An approximate tile decides
// the items further than its margin from the target's score, and the rest are rescored.
#pragma once

#include "ranking.h"
#include "score_pairs.h"

namespace fastmb::ranking {

struct Targets {
  const int64_t* items;  // -1: none
  int64_t* ranks;
  int64_t targets_per_user;
};

// The scores of a task's targets as [column][kTileUsers], up to the last column that has a target.
// Entries without a target are NaN, for which every comparison is false.
inline std::vector<float> score_targets(const Problem& p, Task& task, const int64_t* target_items,
                                        int64_t targets_per_user) {
  std::vector<float> scores;
  for (int64_t column = 0; column < targets_per_user; ++column) {
    int64_t users[kTileUsers], items[kTileUsers], count = 0;
    for (int64_t u = 0; u < task.num_users; ++u) {
      users[count] = u, items[count] = target_items[u * targets_per_user + column];
      count += items[count] >= 0;
    }
    if (count == 0) continue;
    const float* user_emb = p.users + task.first_user * p.dim;
    const PairList pairs{user_emb, p.items, task.num_users, p.num_items, p.dim,
                         users,    items,   count,          task.scores};
    if (!score_pair_range(pairs, 0, count)) task.check_finite(splat(kInfinity));
    scores.resize((column + 1) * kTileUsers, __builtin_nanf(""));
    for (int64_t i = 0; i < count; ++i) scores[column * kTileUsers + users[i]] = task.scores[i];
  }
  return scores;
}

// Returns whether the inputs and the scores were finite.
inline bool rank_of(const Problem& p, const Targets& targets, int num_threads) {
  const int64_t targets_per_user = targets.targets_per_user;
  const int64_t target_count = p.num_users * targets_per_user;
  check_index_range("targets", targets.items, target_count, -1, p.num_items, "item");
  for (int64_t i = 0; i < target_count; ++i) targets.ranks[i] = targets.items[i] < 0 ? -1 : 1;

  return TaskPartition(p, num_threads).run(p, [&](Task& task) {
    const int64_t* target_items = targets.items + task.first_user * targets_per_user;
    const std::vector<float> target_scores = score_targets(p, task, target_items, targets_per_user);
    const int64_t column_count = target_scores.size() / kTileUsers;
    const auto counts = Buffer<int32_t>::zeros(target_scores.size());
    const Buffer<int32_t> pair_indices((kTileItems + 1) * kLanes);

    const auto fill_tile = [&](int64_t first, int size) { task.approximate_scores(first, size); };
    task.scan_tiles(fill_tile, [&](int64_t first_item, int size) {
      for (int64_t column = 0; column < column_count; ++column)
        for (int u = 0; u < task.num_users; u += kLanes) {
          const float *scores = task.scores + u, *column_scores = &target_scores[column * kTileUsers];
          int32_t* column_counts = counts + column * kTileUsers;
          const Vec target_score = load(column_scores + u), margin = load(task.margins + u);
          // `low` is finite, so that excluded pairs stay below it.
          const Vec low = max(splat(-FLT_MAX), target_score - margin), high = target_score + margin;
          IntVec certain_count = {}, possible_count = {};
#pragma GCC unroll 4
          for (int v = 0; v < size; ++v) {
            const Vec score = load(scores + v * kTileUsers);
            certain_count -= score > high;
            possible_count -= score >= low;
          }
          store(column_counts + u, load<IntVec>(column_counts + u) + certain_count);
          const unsigned open_lanes = get_sign_mask(certain_count - possible_count);
          if (!open_lanes) continue;

          int count = 0;
          for (int v = 0; v < size; ++v) {
            const Vec score = load(scores + v * kTileUsers);
            const unsigned lanes =
                open_lanes & ~(compare_gt_mask(low, score) | compare_gt_mask(score, high));
            if (!lanes) continue;
            store(pair_indices + count, mask_to_indices(lanes) + (v * kTileUsers + u));
            count += __builtin_popcount(lanes);
          }
          task.rescore_pairs(pair_indices, count);
          for (int i = 0; i < count; ++i) {
            const unsigned index = pair_indices[i], user = index % kTileUsers;
            const int64_t item = first_item + index / kTileUsers;
            column_counts[user] += (item != target_items[user * targets_per_user + column]) &
                                   (task.scores[index] >= column_scores[user]);
          }
        }
    });

    for (int64_t u = 0; u < task.num_users; ++u)
      for (int64_t column = 0; column < column_count; ++column)
        __atomic_fetch_add(targets.ranks + (task.first_user + u) * targets_per_user + column,
                           counts[column * kTileUsers + u], __ATOMIC_RELAXED);
  });
}

}  // namespace fastmb::ranking
