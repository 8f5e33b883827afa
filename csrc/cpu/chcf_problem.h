// The arguments of the CHCF loss kernels.
#pragma once

#include <vector>

#include "hinge.h"
#include "pairs.h"

namespace fastmb::chcf {

// The users' or the items' inputs, and their gradients, which are null if not computed.
struct LossOperand {
  const float* emb;
  const float* bounds;
  float* emb_grad;
  float* bounds_grad;
  int64_t row_count;
};

struct Options {
  std::vector<float> behavior_weights;
  float alpha, negative_weight;
  Penalty penalty;
  bool hinge, clamp_scores;
};

struct Problem {
  LossOperand users, items;
  int64_t dim;
  Pairs positives;
  Options options;
  const float* row_weights;  // the gradients are those of sum_u row_weights[u] loss[u]
  float* loss;
};

}  // namespace fastmb::chcf
