// The CHCF loss and its four gradients in one pass over the score block.
//
//   R = P Q'    S_k = H_k G_k'
//   loss[u] = sum_k lambda_k (sum_{v observed in k} g(S_k - R) + w sum_{other v} g(R - alpha S_k))
//
// Tiling. A tile of kTileItems x kTileUsers scores stays in cache through three steps:
//   filter    compact the vectors with an active pair (past the hinge) or an observed one;
//   penalty   for those vectors, compute the loss, the bounds' gradients and dR;
//   backward  dP += dR Q and dQ += dR' P: two GEMMs if the tile is dense, else pair by pair.
// If few pairs are active, the tile is first filled with the upper bounds of quantized_bounds.h,
// and only the pairs that pass the filter are scored exactly.
//
// Ownership. Item blocks are assigned to the workers round-robin, because items are often sorted by
// popularity. Only a block's worker writes its rows of dQ and dG. Each worker has partial sums of
// the loss, dP and dH, which are reduced in worker order, so the result is deterministic.
#pragma once

#include <optional>

#include "chcf_batch.h"
#include "compaction.h"

namespace fastmb::chcf {

// Above this fraction of non-zero dR, two GEMMs are faster than the sparse backward pass.
constexpr double kDenseThreshold = 0.4;
// Floats of Q in one item block: with its dQ and a block of users, it fits in L2.
constexpr int64_t kItemBlockFloats = 24 * 1024;

// Below this fraction of active pairs, quantized bounds plus sparse scoring are faster than a GEMM.
constexpr double kQuantizedThreshold = 0.15;

class Worker {
 public:
  Worker(const Problem& p, const Batch& batch, int64_t block_size)
      : loss(Buffer<double>::zeros(batch.padded_user_count)),
        bounds_grad(Buffer<double>::zeros(batch.padded_user_count * batch.num_behaviors)),
        emb_grad(Buffer<float>::zeros(p.users.row_count * batch.width)),
        p_(p),
        batch_(batch),
        num_behaviors_(batch.num_behaviors),
        width_(batch.width),
        compute_grads_(p.items.emb_grad),
        cursor_(p.positives, 0, p.users.row_count, p.items.row_count),
        item_block_(block_size, p.dim),
        quantized_items_(batch.quantized_panels ? block_size : 0, p.dim),
        padded_grad_(width_ == p.dim ? 0 : block_size * width_),
        item_bounds_grad_(block_size * num_behaviors_ * kLanes),
        user_block_loss_(kTileUsers),
        user_bounds_grad_(num_behaviors_ * kTileUsers) {}

  void process_item_block(int64_t first_item, int64_t num_items) {
    const int64_t dim = p_.dim;
    item_block_.set_rows(p_.items.emb + first_item * dim, num_items);
    block_item_count_ = num_items;
    is_quantized_ = false;
    if (compute_grads_) {
      item_emb_grad_ = width_ == dim ? p_.items.emb_grad + first_item * dim : padded_grad_;
      std::fill_n(item_emb_grad_, num_items * width_, 0.f);
    }
    item_bounds_grad_.clear();
    for (int64_t user = 0; user < p_.users.row_count; user += kTileUsers) {
      const int64_t num_users = std::min<int64_t>(kTileUsers, p_.users.row_count - user);
      user_block_loss_.clear();
      user_bounds_grad_.clear();
      for (int64_t index = 0; index < num_items; index += kTileItems)
        process_tile({user, num_users, first_item + index,
                      std::min<int64_t>(kTileItems, num_items - index), index});
      // Accumulate in double: a float sum over all items loses precision.
      for (int64_t u = 0; u < num_users; ++u) loss[user + u] += user_block_loss_[u];
      for (int64_t i = 0; i < num_behaviors_ * kTileUsers; ++i)
        bounds_grad[user * num_behaviors_ + i] += user_bounds_grad_[i];
    }
    if (!compute_grads_) return;
    if (width_ != dim)
      for (int64_t v = 0; v < num_items; ++v)
        std::copy_n(item_emb_grad_ + v * width_, dim, p_.items.emb_grad + (first_item + v) * dim);
    for (int64_t index = 0, end = num_items * num_behaviors_; index < end; index += kLanes) {
      float sums[kLanes];
      store(sums, reduce_transposed(
                      [&](int i) { return load(item_bounds_grad_ + (index + i) * kLanes); }));
      std::copy_n(sums, std::min<int64_t>(kLanes, end - index),
                  p_.items.bounds_grad + first_item * num_behaviors_ + index);
    }
  }

  // This worker's partial user-side sums. `bounds_grad` is not yet scaled by the row weights.
  Buffer<double> loss, bounds_grad;
  Buffer<float> emb_grad;

 private:
  struct Tile {
    int64_t first_user, num_users, first_item, num_items;
    int64_t block_offset;  // the first item's row in the item block
  };

  void process_tile(const Tile& t) {
    // The active fraction varies slowly with the item index, so its moving average predicts this
    // tile.
    const bool use_quantized = batch_.quantized_panels && active_fraction_ < kQuantizedThreshold;
    if (use_quantized) {
      if (!std::exchange(is_quantized_, true))
        quantized_items_.quantize_rows(item_block_.submatrix(0), block_item_count_);
      batch_.quantized_panels->compute_upper_bounds(t.first_user, t.num_users, quantized_items_,
                                                    t.block_offset, t.num_items, scores_);
    } else {
      batch_.panels.compute_scores(t.first_user, t.num_users, item_block_.submatrix(t.block_offset),
                                   t.num_items, scores_);
    }
    cursor_.for_each_pair(t.first_user, t.num_users, t.first_item, t.first_item + t.num_items,
                          [&](int64_t u, int64_t v, uint16_t mask) {
                            observed_[v * kTileUsers + u] = mask;
                            observed_lanes_[v * kUserVecs + u / kLanes] |= 1 << u % kLanes;
                          });
    const int vector_count = find_active_vectors(t);
    int scored_count = 0;
    if (use_quantized) {
      scored_count = compactor_.compact_masked_indices(vector_count);
      compute_pair_scores(batch_.rows.submatrix(t.first_user),
                          item_block_.submatrix(t.block_offset), compactor_.pair_indices,
                          scored_count, scores_);
    }
    dispatch_penalty(p_.options.penalty, p_.options.hinge, [&](auto penalty, auto hinge) {
      compute_penalties<penalty(), hinge()>(t, vector_count);
    });
    const int pair_count = compactor_.compact_indices(vector_count, [&](int index) {
      return compare_gt_mask(abs(load(scores_ + index * kLanes)), Vec{});
    });
    const double tile_pair_count = t.num_users * t.num_items;
    // The factor 1.5 and the slower decay add hysteresis, so loose bounds stay disabled for many
    // tiles.
    active_fraction_ +=
        ((use_quantized ? scored_count : 1.5 * pair_count) / tile_pair_count - active_fraction_) *
        (use_quantized ? .25 : .05);
    if (!compute_grads_) return;
    if (pair_count > kDenseThreshold * tile_pair_count)
      backward_dense(t, vector_count);
    else
      backward_sparse(t, pair_count);
  }

  // Compacts, in item order, the vectors with an observed or active lane, and returns their count.
  // The violation is bitwise equal to that in compute_penalties. No branch here depends on the
  // scores.
  __attribute__((noinline)) int find_active_vectors(const Tile& t) {
    const Options& options = p_.options;
    const int64_t num_behaviors = num_behaviors_;
    const float* user_bounds = batch_.bounds + t.first_user * num_behaviors;
    const float* item_bounds = p_.items.bounds + t.first_item * num_behaviors;
    const Vec score_floor = splat(options.clamp_scores ? 0.f : -kInfinity);
    const Vec threshold = splat(options.hinge ? 0.f : -kInfinity);
    const int num_items = t.num_items, num_vecs = ceil_div(t.num_users, kLanes);
    for (int i = 0; i < num_items * num_behaviors; ++i)
      scaled_bounds_[i] = -options.alpha * item_bounds[i];
    const float *scaled = scaled_bounds_, *scores = scores_;
    int32_t* lane_masks = compactor_.lane_masks;
    if (num_vecs < kUserVecs) std::fill_n(lane_masks, num_items * kUserVecs, 0);
    for (int v = 0; v < num_items; ++v, scaled += num_behaviors)
      for_each_block<4>(num_vecs, [&](int64_t first, auto size) FASTMB_LAMBDA {
        const int64_t index = v * kUserVecs + first;
        const float* h = user_bounds + first * kLanes;
        Vec score[size.value], violation[size.value];
        FASTMB_UNROLL
        for (int j = 0; j < size.value; ++j) {
          score[j] = max(load(scores + (index + j) * kLanes), score_floor);
          violation[j] = mul_add(load(h + j * kLanes), splat(scaled[0]), score[j]);
        }
        for (int64_t k = 1; k < num_behaviors; ++k) {
          h += kTileUsers;
          FASTMB_UNROLL
          for (int j = 0; j < size.value; ++j)
            violation[j] =
                max(violation[j], mul_add(load(h + j * kLanes), splat(scaled[k]), score[j]));
        }
        FASTMB_UNROLL
        for (int j = 0; j < size.value; ++j)
          lane_masks[index + j] = compare_gt_mask(violation[j], threshold);
      });
    const int32_t* observed = observed_lanes_;
    for (int index = 0; index < num_items * kUserVecs; index += kLanes)
      store(lane_masks + index, load<IntVec>(lane_masks + index) | load<IntVec>(observed + index));
    return compactor_.compact_vectors(num_items);
  }

  // Overwrites each active vector of scores with its dR.
  template <Penalty P, bool UseHinge>
  __attribute__((noinline)) void compute_penalties(const Tile& t, int vector_count) {
    const Options& options = p_.options;
    const int64_t num_behaviors = num_behaviors_;
    const float* lambda = options.behavior_weights.data();
    const float* user_bounds = batch_.bounds + t.first_user * num_behaviors;
    const float* item_bounds = p_.items.bounds + t.first_item * num_behaviors;
    const float* row_weights = batch_.weights + t.first_user;
    float* user_grad = user_bounds_grad_;
    float* item_grad = item_bounds_grad_ + t.block_offset * num_behaviors * kLanes;
    const Vec zero = {}, score_floor = splat(options.clamp_scores ? 0.f : -kInfinity);
    const float *scaled_bounds = scaled_bounds_, *negative_weights = batch_.negative_weights.data();
    const Vec minus_alpha = splat(-options.alpha);
    const int32_t* active_vectors = compactor_.vectors;
    float *scores = scores_, *loss = user_block_loss_;

    for (int n = 0; n < vector_count; ++n) {
      const size_t index = active_vectors[n], v = index / kUserVecs, u = index % kUserVecs * kLanes;
      const Vec raw_score = load(scores + index * kLanes), score = max(raw_score, score_floor);
      const Vec row_weight = load(row_weights + u);
      Vec total = load(loss + u), score_grad = zero;

      auto add_terms = [&](auto has_observed) FASTMB_LAMBDA {
        int64_t k = 0;
        do {
          Coefficients coefficients{splat(1.f), minus_alpha, splat(negative_weights[k])};
          Vec scaled_g = splat(scaled_bounds[v * num_behaviors + k]);
          if constexpr (has_observed()) {
            coefficients =
                coefficients.blend_observed(load<IntVec>(observed_ + index * kLanes), k, lambda[k]);
            scaled_g = coefficients.bound_coefficient * item_bounds[v * num_behaviors + k];
          }
          const Vec h = load(user_bounds + k * kTileUsers + u);
          const Term term = compute_penalty<P, UseHinge>(
              mul_add(h, scaled_g, coefficients.score_coefficient * score), coefficients.weight);
          total += term.value;
          score_grad += term.derivative * coefficients.score_coefficient;
          accumulate_product(user_grad + k * kTileUsers + u, term.derivative, scaled_g);
          accumulate_product(item_grad + (v * num_behaviors + k) * kLanes, term.derivative,
                             coefficients.bound_coefficient * row_weight * h);
        } while (++k < num_behaviors);
      };
      if (__builtin_expect(observed_lanes_[index], 0)) {
        add_terms(std::true_type{});
        store(observed_ + index * kLanes, IntVec{});
        observed_lanes_[index] = 0;
      } else {
        add_terms(std::false_type{});
      }

      store(loss + u, total);
      score_grad = raw_score > score_floor ? score_grad * row_weight : zero;
      store(scores + index * kLanes, score_grad);
    }
  }

  void backward_dense(const Tile& t, int vector_count) {
    for (int index = 0, n = 0; index < t.num_items * kUserVecs; ++index) {
      if (n < vector_count && compactor_.vectors[n] == index)
        ++n;
      else
        store(scores_ + index * kLanes, Vec{});
    }
    const Matrix<const float> score_grad{scores_, kTileUsers};
    const int64_t item = t.block_offset * width_, user = t.first_user * width_,
                  num_vecs = width_ / kLanes;
    gemm<true>(score_grad, batch_.rows.submatrix(t.first_user), {item_emb_grad_ + item, width_},
               t.num_items, num_vecs, t.num_users);
    gemm<true>(score_grad.transposed(), item_block_.submatrix(t.block_offset),
               {emb_grad + user, width_}, t.num_users, num_vecs, t.num_items);
  }

  __attribute__((noinline)) void backward_sparse(const Tile& t, int pair_count) {
    const int32_t *pair_indices = compactor_.pair_indices, *end = pair_indices + pair_count;
    compactor_.pair_indices[pair_count] = kTilePairs;  // sentinel after the last item
    const float* scores = scores_;
    dispatch_width(width_, [&](auto width) FASTMB_LAMBDA {
      const float* user_emb = batch_.rows.submatrix(t.first_user).data;
      float* users_grad = emb_grad + t.first_user * width;
      for_each_block<8>(width / kLanes, [&](int64_t first, auto size) FASTMB_LAMBDA {
        for (const int32_t* pair_index = pair_indices; pair_index < end;) {
          const int v = unsigned(*pair_index) / kTileUsers;
          const float* item = item_block_.submatrix(t.block_offset + v).data + first * kLanes;
          float* item_grad = item_emb_grad_ + (t.block_offset + v) * width + first * kLanes;
          Vec total[size()], q[size()];
          FASTMB_UNROLL
          for (int j = 0; j < size.value; ++j) {
            total[j] = load(item_grad + j * kLanes);
            q[j] = load(item + j * kLanes);
          }
          do {
            const int64_t row = unsigned(*pair_index) % kTileUsers * width + first * kLanes;
            const Vec score_grad = splat(scores[*pair_index]);
            FASTMB_UNROLL
            for (int j = 0; j < size.value; ++j) {
              total[j] = mul_add(score_grad, load(user_emb + row + j * kLanes), total[j]);
              accumulate_product(users_grad + row + j * kLanes, score_grad, q[j]);
            }
          } while (*++pair_index < (v + 1) * kTileUsers);
          FASTMB_UNROLL
          for (int j = 0; j < size.value; ++j) store(item_grad + j * kLanes, total[j]);
        }
      });
    });
  }

  const Problem& p_;
  const Batch& batch_;
  const int64_t num_behaviors_, width_;
  const bool compute_grads_;
  PairCursor cursor_;
  double active_fraction_ = 0;  // of pairs that need an exact score, in recent tiles

  PaddedRows item_block_;
  QuantizedRows quantized_items_;
  int64_t block_item_count_ = 0;
  bool is_quantized_ = false;
  Buffer<float> padded_grad_;
  float* item_emb_grad_ = nullptr;  // dQ itself, unless rows need padding
  Buffer<float> item_bounds_grad_;  // [item][k][lane]
  Buffer<float> user_block_loss_, user_bounds_grad_;

  Buffer<float> scores_{kTilePairs};
  Buffer<int32_t> observed_ = Buffer<int32_t>::zeros(kTilePairs);  // all zero between tiles
  Buffer<int32_t> observed_lanes_ = Buffer<int32_t>::zeros(kTileVectors);
  Buffer<float> scaled_bounds_{kTileItems * num_behaviors_};
  IndexCompactor compactor_;
};

inline void run(const Problem& p, int num_threads) {
  const Batch batch(p);
  const int64_t num_users = p.users.row_count, num_items = p.items.row_count,
                num_behaviors = batch.num_behaviors;
  const int num_workers = std::clamp<int64_t>(
      ceil_div(num_items, kTileItems), 1,
      choose_worker_count(2. * batch.padded_user_count * num_items * p.dim, num_threads));
  // Limit the block size so that each worker has several blocks, for load balance.
  const int64_t block_size = round_up(
      std::max<int64_t>(1, std::min(kItemBlockFloats / batch.width, num_items / (4 * num_workers))),
      kTileItems);

  std::vector<std::optional<Worker>> workers(num_workers);
  run_workers(num_workers, [&](int w) {
    Worker& worker = workers[w].emplace(p, batch, block_size);
    for (int64_t first = w * block_size; first < num_items; first += num_workers * block_size)
      worker.process_item_block(first, std::min(block_size, num_items - first));
  });

  run_workers(num_workers, [&](int w) {
    for (int64_t u = num_users * w / num_workers; u < num_users * (w + 1) / num_workers; ++u) {
      double loss = 0;
      for (const auto& worker : workers) loss += worker->loss[u];
      p.loss[u] = loss;
      if (!p.users.emb_grad) continue;
      float* emb_grad = p.users.emb_grad + u * p.dim;
      std::fill_n(emb_grad, p.dim, 0.f);
      for (const auto& worker : workers)
        for (int64_t i = 0; i < p.dim; ++i) emb_grad[i] += worker->emb_grad[u * batch.width + i];
      for (int64_t k = 0; k < num_behaviors; ++k) {
        double total = 0;
        for (const auto& worker : workers)
          total += worker->bounds_grad[get_bound_offset(u, k, num_behaviors)];
        p.users.bounds_grad[u * num_behaviors + k] = total * p.row_weights[u];
      }
    }
  });
}

}  // namespace fastmb::chcf
