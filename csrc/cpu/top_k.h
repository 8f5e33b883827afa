// Each user's top-k items. A task finds its candidates in one of three ways:
//   few users or items  score each item's row in place, so the table is read only once;
//   more users          compute approximate tiles (ranking.h);
//   many users          compute tiles of upper bounds (quantized_bounds.h).
// A tile only selects pairs that can exceed the user's threshold, which are then scored.
#pragma once

#include <optional>

#include "compaction.h"
#include "quantized_bounds.h"
#include "ranking.h"
#include "selection.h"

namespace fastmb::ranking {

constexpr int64_t kQuantizeBlockItems = 512;
// With more users, a tile's idle lanes cost less than the horizontal sums.
constexpr int kMaxRowwiseUsers = kLanes / 2;
// With fewer items for each result, so many pairs are candidates that a tile saves nothing.
constexpr int kMinTiledItemsPerResult = 4;
// Enough to amortize the quantization of the items.
constexpr int kMinQuantizedUsers = 3 * kTileUsers / 4;
constexpr int kRowwiseBlockItems = kTileItems;
// Quantized items have norms below 2^64, so no score of a user below this norm overflows.
constexpr double kMaxQuantizedUserNorm = 0x1p63;

struct TopKOutput {
  float* scores;
  int64_t* items;
  int64_t k;

  void write(int64_t user, Key* keys, int64_t size) const {
    size = sort_top_keys(keys, size, k);
    for (int64_t i = 0; i < k; ++i) {
      scores[user * k + i] = i < size ? unpack_score(keys[i]) : -kInfinity;
      items[user * k + i] = i < size ? int64_t(unpack_item(keys[i])) : -1;
    }
  }
};

// Each user has a threshold that at least k buffered candidates reach. Scores above it are appended
// to the user's buffer, and a full buffer is truncated, which raises the threshold. Items arrive in
// index order, so a score equal to the threshold is discarded.
class CandidateBuffers {
 public:
  CandidateBuffers(int64_t num_users, int64_t k)
      : k_(k), capacity_(2 * k + 16), keys_(num_users * capacity_) {
    for (int u = 0; u < kTileUsers; ++u) thresholds[u] = u < num_users ? -kInfinity : kInfinity;
  }

  Key* keys(int64_t user) const { return keys_ + user * capacity_; }

  FASTMB_INLINE void push_candidate(unsigned user, float score, int64_t item) {
    Key* candidates = keys(user);
    candidates[sizes[user]] = pack_key(score, item);
    sizes[user] += score > thresholds[user];
    if (sizes[user] == capacity_) {
      sizes[user] = select_top_keys(candidates, capacity_, k_, k_ + k_ / 4);
      thresholds[user] = unpack_score(candidates[sizes[user] - 1]);
    }
  }

  int64_t sizes[kTileUsers] = {};
  float thresholds[kTileUsers];

 private:
  const int64_t k_, capacity_;
  const Buffer<Key> keys_;
};

// Vectorized over items. A row's last vector may overlap the next row; those lanes are multiplied
// by the user's zero padding.
inline void select_by_rows(const Problem& p, Task& task, CandidateBuffers& buffers) {
  const PaddedRows& users = task.users;
  PaddedRows last_rows(kRowwiseBlockItems, p.dim);
  float* const scores = task.scores;
  for (int64_t first = task.first_item; first < task.end_item; first += kRowwiseBlockItems) {
    const int count = std::min<int64_t>(kRowwiseBlockItems, task.end_item - first);
    Matrix<const float> items{p.items + first * p.dim, p.dim};
    if ((first + kRowwiseBlockItems - 1) * p.dim + users.width > p.num_items * p.dim) {
      last_rows.set_rows(items.data, count);
      items = last_rows.submatrix(0);
    }
    dispatch_width(users.width, [&](auto width) FASTMB_LAMBDA {
      for (int v = 0; v < count; v += kLanes)
        for (int u = 0; u < task.num_users; ++u) {
          const Vec dots = reduce_transposed([&](int i) FASTMB_LAMBDA {
            return compute_lane_products(users.submatrix(u).data,
                                         items.row(std::min(v + i, count - 1)), width);
          });
          task.check_finite(dots);
          store(scores + u * kRowwiseBlockItems + v, dots);
        }
    });
    task.excluded.for_each_pair(
        0, task.num_users, first, first + count,
        [&](int64_t u, int64_t v, uint16_t) { scores[u * kRowwiseBlockItems + v] = -kInfinity; });
    for (int u = 0; u < task.num_users; ++u)
      for (int index = 0; index < count; index += kLanes) {
        const float* user_scores = scores + u * kRowwiseBlockItems;
        unsigned pending_mask =
            compare_gt_mask(load(user_scores + index), splat(buffers.thresholds[u]));
        for (int v; pending_mask && (v = index + __builtin_ctz(pending_mask)) < count;
             pending_mask &= pending_mask - 1)
          buffers.push_candidate(u, user_scores[v], first + v);
      }
  }
}

// `quantized_items` is null for approximate tiles.
inline void select_by_tiles(const Problem& p, Task& task, const QuantizedRows* quantized_items,
                            CandidateBuffers& buffers) {
  std::optional<QuantizedPanels> panels;
  if (quantized_items) panels.emplace(task.users.submatrix(0), task.num_users, p.dim);
  const IndexCompactor compactor;
  int32_t *lane_masks = compactor.lane_masks, *pair_indices = compactor.pair_indices;
  const auto fill_tile = [&](int64_t first, int size) {
    if (!quantized_items) return task.approximate_scores(first, size);
    panels->compute_upper_bounds(0, task.num_users, *quantized_items, first, size, task.scores);
  };
  task.scan_tiles(fill_tile, [&](int64_t first_item, int size) {
    float* scores = task.scores;
    for (int j = 0; j < task.num_vecs; ++j) {
      const Vec threshold = load(buffers.thresholds + j * kLanes) - load(task.margins + j * kLanes);
#pragma GCC unroll 4
      for (int index = j; index < size * kUserVecs; index += kUserVecs)
        lane_masks[index] = compare_gt_mask(load(scores + index * kLanes), threshold);
    }
    const int count = compactor.compact_masked_indices(compactor.compact_vectors(size));
    task.rescore_pairs(pair_indices, count);
    for (int i = 0; i < count; ++i) {
      const unsigned index = pair_indices[i];
      buffers.push_candidate(index % kTileUsers, scores[index], first_item + index / kTileUsers);
    }
  });
}

// Returns whether the inputs and the scores were finite.
inline bool top_k(const Problem& p, const TopKOutput& output, int num_threads) {
  const TaskPartition task_partition(p, num_threads);
  const int64_t k = std::min(output.k, p.num_items);
  std::vector<std::vector<Key>> split_keys(
      task_partition.num_splits > 1 ? p.num_users * task_partition.num_splits : 0);

  const bool use_rows =
      p.num_users <= kMaxRowwiseUsers || p.num_items < kMinTiledItemsPerResult * k;
  const bool use_quantized = kHasByteProducts && !use_rows && p.dim <= kMaxQuantizedDim &&
                             p.num_users >= kMinQuantizedUsers;
  QuantizedRows quantized_items(use_quantized ? p.num_items : 0, p.dim);
  std::atomic<bool> has_finite_scales = true;  // false if a row's norm is not finite
  run_tasks(task_partition.num_workers,
            use_quantized ? ceil_div(p.num_items, kQuantizeBlockItems) : 0, [&](int64_t i) {
              const int64_t first = i * kQuantizeBlockItems,
                            count = std::min(kQuantizeBlockItems, p.num_items - first);
              PaddedRows rows(count, p.dim);
              rows.set_rows(p.items + first * p.dim, count);
              quantized_items.quantize_rows(rows.submatrix(0), count, first);
              for (int64_t index = first; index < first + count; index += kLanes)
                if (get_sign_mask(find_non_finite(load(quantized_items.scales + index))))
                  has_finite_scales = false;
            });

  const bool all_finite = task_partition.run(p, [&](Task& task) {
    CandidateBuffers buffers(task.num_users, k);
    const bool can_quantize =
        use_quantized && has_finite_scales && task.max_user_norm < kMaxQuantizedUserNorm;
    if (use_rows)
      select_by_rows(p, task, buffers);
    else
      select_by_tiles(p, task, can_quantize ? &quantized_items : nullptr, buffers);
    for (int64_t u = 0; u < task.num_users; ++u) {
      Key* candidates = buffers.keys(u);
      if (task_partition.num_splits == 1)
        output.write(task.first_user + u, candidates, buffers.sizes[u]);
      else
        split_keys[(task.first_user + u) * task_partition.num_splits + task.split_index].assign(
            candidates, candidates + buffers.sizes[u]);
    }
  });

  for (size_t first = 0; first < split_keys.size(); first += task_partition.num_splits) {
    std::vector<Key>& merged_keys = split_keys[first];
    for (int64_t split_index = 1; split_index < task_partition.num_splits; ++split_index)
      merged_keys.insert(merged_keys.end(), split_keys[first + split_index].begin(),
                         split_keys[first + split_index].end());
    output.write(first / task_partition.num_splits, merged_keys.data(), merged_keys.size());
  }
  return all_finite;
}

}  // namespace fastmb::ranking
