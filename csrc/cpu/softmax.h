// The softmax loss and its two gradients, in three matrix products and one exponential per pair.
//
//   S = Q K' / T    loss[i] = log sum_v exp(S[i, v]) - S[i, target[i]]
//   dS = diag(w) (softmax(S) - onehot(target))    dQ = dS K / T    dK = dS' Q / T
//
// Tiling. A block of kTileUsers queries takes two passes over the keys, in tiles of kTileItems:
//   forward   scores, then exponentials relative to each query's running maximum, which are cached;
//   backward  the exponentials rescaled into dS, then dQ += dS K and dK += dS' Q.
// Tiles that exceed the cache's capacity are computed again. The target is masked in its tile and
// handled in double, so a loss near 0 and its gradients have no cancellation.
//
// Ownership. Each worker owns a range of keys and their rows of dK. Its partial sums of the
// exponentials and of dQ are reduced in worker order, so the result is deterministic.
#pragma once

#include <cmath>
#include <limits>

#include "scores.h"

namespace fastmb::softmax {

struct Problem {
  const float *queries, *keys;
  const int64_t* targets;  // null: the loss is the log-sum-exp alone
  const float* row_weights;
  float *queries_grad, *keys_grad;  // null: not computed
  float* loss;
  int64_t num_queries, num_keys, dim;
  double inverse_temperature;
};

constexpr int64_t kTileFloats = kTileItems * kTileUsers;
constexpr int64_t kMaxCachedTiles = (32 << 20) / (kTileFloats * sizeof(float));  // of all workers
// The initial maximum. With -infinity, a tile that holds only the target would give NaN.
constexpr float kLowest = std::numeric_limits<float>::lowest();

// Up to kTileUsers queries. Maxima and scores are dot products, not yet divided by T.
struct QueryBlock {
  QueryBlock(const Problem& p, int64_t first)
      : first(first),
        count(std::min<int64_t>(kTileUsers, p.num_queries - first)),
        panels(p.queries + first * p.dim, count, p.dim),
        rows(count, p.dim) {
    rows.set_rows(p.queries + first * p.dim, count);
    std::fill_n(target_scores, kTileUsers, -kInfinity);
  }

  const int64_t first, count;
  UserPanels panels;
  PaddedRows rows;
  float target_scores[kTileUsers];  // each is written by the worker that owns the target
  // dS / T is coefficients exp((score - maxima) / T), and target_grads at the target.
  float maxima[kTileUsers] = {}, coefficients[kTileUsers] = {}, target_grads[kTileUsers] = {};
};

class Worker {
 public:
  Worker(const Problem& p, int64_t first_key, int64_t end_key, int64_t max_cached_tiles)
      : queries_grad(kTileUsers * round_up(p.dim, kLanes)),
        p_(p),
        first_key_(first_key),
        end_key_(end_key),
        tile_count_(ceil_div(end_key - first_key, kTileItems)),
        cached_tile_count_(std::min(tile_count_, max_cached_tiles)),
        log2_scale_(p.inverse_temperature / std::log(2.)),
        keys_(kTileItems, p.dim),
        cache_(cached_tile_count_ * kTileFloats),
        cached_maxima_(cached_tile_count_ * kTileUsers),
        padded_grad_(kTileItems * keys_.width) {}

  // Computes `maxima` and `sums` over this worker's keys, other than each query's target.
  void run_forward(QueryBlock& block) {
    const FlushToZeroScope flush_to_zero;
    std::fill_n(maxima, kTileUsers, kLowest);
    std::fill_n(sums, kTileUsers, 0.);
    for (int64_t index = 0; index < tile_count_; ++index) {
      const Tile t = load_tile(index);
      const bool is_cached = index < cached_tile_count_;
      compute_exponentials(block, t, is_cached ? cache_ + index * kTileFloats : scores_);
      if (is_cached) std::copy_n(maxima, kTileUsers, cached_maxima_ + index * kTileUsers);
    }
  }

  // Computes `queries_grad`, and adds the block's terms to this worker's rows of dK.
  void run_backward(QueryBlock& block) {
    const FlushToZeroScope flush_to_zero;
    const int64_t width = keys_.width, num_vecs = width / kLanes;
    const Matrix<const float> score_grad{scores_, kTileUsers};
    queries_grad.clear();
    for (int64_t index = 0; index < tile_count_; ++index) {
      const Tile t = load_tile(index);
      if (index < cached_tile_count_) {
        compute_score_grad(block, t, cache_ + index * kTileFloats,
                           cached_maxima_ + index * kTileUsers);
      } else {
        compute_exponentials(block, t, scores_);
        compute_score_grad(block, t, scores_, maxima);
      }
      if (p_.queries_grad)
        gemm<true>(score_grad.transposed(), keys_.submatrix(0), {queries_grad, width}, block.count,
                   num_vecs, t.num_keys);
      if (!p_.keys_grad) continue;
      float* keys_grad = p_.keys_grad + t.first_key * p_.dim;
      if (block.first == 0) std::fill_n(keys_grad, t.num_keys * p_.dim, 0.f);
      const bool is_padded = width != p_.dim;
      const auto multiply = is_padded ? gemm<false> : gemm<true>;
      multiply(score_grad, block.rows.submatrix(0), {is_padded ? padded_grad_ : keys_grad, width},
               t.num_keys, num_vecs, block.count);
      if (is_padded)
        for (int64_t v = 0; v < t.num_keys; ++v)
          for (int64_t k = 0; k < p_.dim; ++k)
            keys_grad[v * p_.dim + k] += padded_grad_[v * width + k];
    }
  }

  alignas(64) float maxima[kTileUsers];
  double sums[kTileUsers];  // of exp((score - maxima) / T)
  Buffer<float> queries_grad;

 private:
  struct Tile {
    int64_t first_key, num_keys;
  };

  Tile load_tile(int64_t index) {
    const int64_t first_key = first_key_ + index * kTileItems;
    const Tile t{first_key, std::min<int64_t>(kTileItems, end_key_ - first_key)};
    keys_.set_rows(p_.keys + first_key * p_.dim, t.num_keys);
    return t;
  }

  // Calls visit(query, entry of `scores_`) for each query whose target is in the tile.
  template <class Visit>
  void for_each_target(const QueryBlock& block, const Tile& t, Visit visit) {
    if (!p_.targets) return;
    for (int64_t i = 0; i < block.count; ++i)
      if (const uint64_t v = p_.targets[block.first + i] - t.first_key; v < uint64_t(t.num_keys))
        visit(i, scores_[v * kTileUsers + i]);
  }

  // Updates `maxima` and `sums`, and writes exp((score - maxima) / T) to `exponentials`.
  __attribute__((noinline)) void compute_exponentials(QueryBlock& block, Tile t,
                                                      float* exponentials) {
    block.panels.compute_scores(0, block.count, keys_.submatrix(0), t.num_keys, scores_);
    for_each_target(block, t, [&](int64_t i, float& score) {
      block.target_scores[i] = std::exchange(score, -kInfinity);
    });
    const float* scores = scores_;
    const Vec scale = splat(log2_scale_);
    for_each_block<4>(ceil_div(block.count, kLanes), [&](int64_t first, auto size) FASTMB_LAMBDA {
      const int64_t begin = first * kLanes, end = t.num_keys * kTileUsers;
      Vec maximum[size.value], sum[size.value] = {};
      for (int j = 0; j < size.value; ++j) maximum[j] = load(maxima + begin + j * kLanes);
      for (int64_t offset = begin; offset < end; offset += kTileUsers) {
        FASTMB_UNROLL
        for (int j = 0; j < size.value; ++j)
          maximum[j] = max(maximum[j], load(scores + offset + j * kLanes));
      }
      for (int64_t offset = begin; offset < end; offset += kTileUsers) {
        FASTMB_UNROLL
        for (int j = 0; j < size.value; ++j) {
          const Vec value = exp2((load(scores + offset + j * kLanes) - maximum[j]) * scale);
          store(exponentials + offset + j * kLanes, value);
          sum[j] += value;
        }
      }
      for (int j = 0; j < size.value; ++j) {
        const int64_t i = begin + j * kLanes;
        const Vec decay = exp2((load(maxima + i) - maximum[j]) * scale);
        store(maxima + i, maximum[j]);
        for (int lane = 0; lane < kLanes; ++lane)
          sums[i + lane] = sums[i + lane] * decay[lane] + sum[j][lane];
      }
    });
  }

  // Writes dS / T to `scores_`, from `exponentials` that are relative to `tile_maxima`.
  __attribute__((noinline)) void compute_score_grad(const QueryBlock& block, Tile t,
                                                    const float* exponentials,
                                                    const float* tile_maxima) {
    float* score_grad = scores_;
    const int64_t num_vecs = ceil_div(block.count, kLanes);
    for_each_block<kUserVecs>(num_vecs, [&](int64_t, auto size) FASTMB_LAMBDA {
      Vec factor[size.value];
      for (int j = 0, i = 0; j < size.value; ++j, i += kLanes)
        factor[j] = load(block.coefficients + i) *
                    exp2((load(tile_maxima + i) - load(block.maxima + i)) * log2_scale_);
      for (int64_t offset = 0; offset < t.num_keys * kTileUsers; offset += kTileUsers) {
        FASTMB_UNROLL
        for (int j = 0; j < size.value; ++j)
          store(score_grad + offset + j * kLanes,
                load(exponentials + offset + j * kLanes) * factor[j]);
      }
    });
    for_each_target(block, t, [&](int64_t i, float& grad) { grad = block.target_grads[i]; });
  }

  const Problem& p_;
  const int64_t first_key_, end_key_, tile_count_, cached_tile_count_;
  const float log2_scale_;
  PaddedRows keys_;
  Buffer<float> scores_{kTileFloats}, cache_, cached_maxima_, padded_grad_;
};

// Reduces the workers' sums into the loss of query `i` of `block` and its terms of dS.
inline void reduce_query(const Problem& p, const std::vector<Worker>& workers, QueryBlock& block,
                         int64_t i) {
  const double scale = p.inverse_temperature, target_score = block.target_scores[i];
  double maximum = target_score, other_sum = 0;
  for (const Worker& worker : workers) maximum = std::max<double>(maximum, worker.maxima[i]);
  for (const Worker& worker : workers)
    other_sum += worker.sums[i] * std::exp((worker.maxima[i] - maximum) * scale);
  const double target_logit = (target_score - maximum) * scale;
  const double sum_minus_one = other_sum + std::expm1(target_logit);
  p.loss[block.first + i] =
      std::log1p(sum_minus_one) + (p.targets ? -target_logit : maximum * scale);
  const double coefficient = p.row_weights[block.first + i] * scale / (sum_minus_one + 1);
  block.maxima[i] = maximum;
  block.coefficients[i] = coefficient;
  block.target_grads[i] = -coefficient * other_sum;
}

inline void run(const Problem& p, int num_threads) {
  if (p.num_queries == 0 && p.keys_grad) std::fill_n(p.keys_grad, p.num_keys * p.dim, 0.f);
  const bool compute_grads = p.queries_grad || p.keys_grad;
  const int64_t width = round_up(p.dim, kLanes);
  const int num_workers = choose_worker_count(2. * kTileUsers * p.num_keys * width, num_threads);
  std::vector<Worker> workers;
  workers.reserve(num_workers);
  for (int w = 0; w < num_workers; ++w)
    workers.emplace_back(p, p.num_keys * w / num_workers, p.num_keys * (w + 1) / num_workers,
                         compute_grads ? kMaxCachedTiles / num_workers : 0);

  for (int64_t first = 0; first < p.num_queries; first += kTileUsers) {
    QueryBlock block(p, first);
    run_workers(num_workers, [&](int w) { workers[w].run_forward(block); });
    for (int64_t i = 0; i < block.count; ++i) reduce_query(p, workers, block, i);
    if (compute_grads) run_workers(num_workers, [&](int w) { workers[w].run_backward(block); });
    if (!p.queries_grad) continue;
    for (int64_t i = 0; i < block.count; ++i) {
      float* grad = p.queries_grad + (first + i) * p.dim;
      std::fill_n(grad, p.dim, 0.f);
      for (const Worker& worker : workers)
        for (int64_t k = 0; k < p.dim; ++k) grad[k] += worker.queries_grad[i * width + k];
    }
  }
}

}  // namespace fastmb::softmax
