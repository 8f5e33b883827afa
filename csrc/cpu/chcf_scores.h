// The CHCF loss of a score block that the caller supplies, and its three gradients, in one pass.
//
// The formula is chcf.h's, with the block R in place of the embeddings. The kernel is memory-bound,
// so it vectorizes over items, which are contiguous.
//
// Ownership. Each worker owns a range of users and writes their loss, dR and dH. It has a partial
// sum of dG; these are reduced in worker order.
#pragma once

#include "chcf_problem.h"
#include "runtime.h"

namespace fastmb::chcf::from_scores {

constexpr int kBlockItems = 1024;  // a row's block, with its masks and bounds, stays in L1

// R and dR, both users x items. `grad` is null if gradients are not computed.
struct Scores {
  const float* values;
  float* grad;
};

// G or dG as [k][item], padded with zeros. A padding item scores 0 too, so it adds nothing.
struct ItemColumns {
  ItemColumns(int64_t num_items, int64_t num_behaviors)
      : stride(round_up(num_items, kLanes)), data(Buffer<float>::zeros(stride * num_behaviors)) {}
  float* operator[](int64_t k) const { return data + k * stride; }

  int64_t stride;
  Buffer<float> data;
};

inline float reduce_sum(Vec v) {
  return reduce_transposed([&](int) { return v; })[0];
}

template <Penalty P, bool UseHinge>
void process_user(const Problem& p, Scores block, int64_t user, const ItemColumns& bounds,
                  ItemColumns& bounds_grad) {
  const Options& options = p.options;
  const int64_t num_items = p.items.row_count, num_behaviors = options.behavior_weights.size();
  const float row_weight = p.row_weights[user];
  const Vec zero = {}, score_floor = splat(options.clamp_scores ? 0.f : -kInfinity);
  PairCursor cursor(p.positives, user, 1, num_items);
  double loss = 0, user_grad[kMaxBehaviors] = {};
  alignas(64) float padded[kBlockItems], score_grad[kBlockItems];
  alignas(64) int32_t masks[kBlockItems];

  for (int64_t first = 0; first < num_items; first += kBlockItems) {
    const int64_t size = std::min<int64_t>(kBlockItems, num_items - first),
                  end = round_up(size, kLanes);
    const float* scores = block.values + user * num_items + first;
    if (size < end) {
      std::fill(std::copy_n(scores, size, padded), padded + end, 0.f);
      scores = padded;
    }
    std::fill_n(masks, end, 0);
    cursor.for_each_pair(0, 1, first, first + size,
                         [&](int64_t, int64_t v, uint16_t mask) { masks[v] = mask; });

    for (int64_t k = 0; k < num_behaviors; ++k) {
      const float lambda = options.behavior_weights[k],
                  h = p.users.bounds[user * num_behaviors + k];
      const Coefficients unobserved{splat(1.f), splat(-options.alpha),
                                    splat(lambda * options.negative_weight)};
      const float* g = bounds[k] + first;
      float* g_grad = bounds_grad[k] + first;
      Vec total = zero, h_grad = zero;
      for (int64_t v = 0; v < end; v += kLanes) {
        const Coefficients coefficients =
            unobserved.blend_observed(load<IntVec>(masks + v), k, lambda);
        const Vec raw_score = load(scores + v),
                  scaled_g = coefficients.bound_coefficient * load(g + v);
        const Vec violation = mul_add(splat(h), scaled_g,
                                      coefficients.score_coefficient * max(raw_score, score_floor));
        const Term term = compute_penalty<P, UseHinge>(violation, coefficients.weight);
        total += term.value;
        h_grad = mul_add(term.derivative, scaled_g, h_grad);
        const Vec derivative = term.derivative * row_weight;
        accumulate_product(g_grad + v, derivative, coefficients.bound_coefficient * h);
        const Vec previous_grad = k ? load(score_grad + v) : zero;
        store(score_grad + v,
              raw_score > score_floor
                  ? mul_add(derivative, coefficients.score_coefficient, previous_grad)
                  : zero);
      }
      loss += reduce_sum(total);
      user_grad[k] += reduce_sum(h_grad);
    }
    if (block.grad) std::copy_n(score_grad, size, block.grad + user * num_items + first);
  }
  p.loss[user] = loss;
  for (int64_t k = 0; p.users.bounds_grad && k < num_behaviors; ++k)
    p.users.bounds_grad[user * num_behaviors + k] = user_grad[k] * row_weight;
}

inline void run(const Problem& p, Scores block, int num_threads) {
  const int64_t num_users = p.users.row_count, num_items = p.items.row_count;
  const int64_t num_behaviors = p.options.behavior_weights.size();
  ItemColumns bounds(num_items, num_behaviors);
  for (int64_t v = 0; v < num_items; ++v)
    for (int64_t k = 0; k < num_behaviors; ++k)
      bounds[k][v] = p.items.bounds[v * num_behaviors + k];

  const int num_workers = std::clamp<int64_t>(
      num_users, 1, choose_worker_count(16. * num_users * num_items * num_behaviors, num_threads));
  std::vector<ItemColumns> grads;
  for (int w = 0; w < num_workers; ++w) grads.emplace_back(num_items, num_behaviors);
  run_workers(num_workers, [&](int w) {
    dispatch_penalty(p.options.penalty, p.options.hinge, [&](auto penalty, auto hinge) {
      for (int64_t u = num_users * w / num_workers; u < num_users * (w + 1) / num_workers; ++u)
        process_user<penalty(), hinge()>(p, block, u, bounds, grads[w]);
    });
  });

  for (int64_t v = 0; p.items.bounds_grad && v < num_items; ++v)
    for (int64_t k = 0; k < num_behaviors; ++k) {
      float total = 0;
      for (const ItemColumns& grad : grads) total += grad[k][v];
      p.items.bounds_grad[v * num_behaviors + k] = total;
    }
}

}  // namespace fastmb::chcf::from_scores
