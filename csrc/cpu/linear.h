// A cascade's linear transform, a tall matrix times a small square one:
//
//   output = input W + addend,  and in the backward pass also  grad_weight = saved_input' input
//
// There `input` is the output's gradient and W is transposed, so both gradients come from one pass
// over the rows. Each worker owns a range of rows and its own sum for `grad_weight`; these are
// added in worker order.
#pragma once

#include "gemm.h"
#include "runtime.h"

namespace fastmb::linear {

struct Problem {
  const float* input;
  const float* weight;
  const float* addend;       // may be null
  const float* saved_input;  // null if grad_weight is not computed
  float* output;
  float* grad_weight;
  int64_t row_count, dim;  // dim is a multiple of kLanes
};

constexpr int64_t kBlockRows = 36;

inline void run(const Problem& p, int num_threads) {
  const int64_t dim = p.dim, num_vecs = dim / kLanes, weight_size = dim * dim;
  const int num_workers = choose_worker_count(2. * p.row_count * weight_size, num_threads);
  const auto partials = Buffer<float>::zeros(p.saved_input ? num_workers * weight_size : 0);
  run_workers(num_workers, [&](int w) {
    const int64_t end = p.row_count * (w + 1) / num_workers;
    for (int64_t row = p.row_count * w / num_workers; row < end; row += kBlockRows) {
      const int64_t block_row_count = std::min(kBlockRows, end - row), offset = row * dim;
      if (p.addend) std::copy_n(p.addend + offset, block_row_count * dim, p.output + offset);
      const auto multiply = p.addend ? gemm<true> : gemm<false>;
      multiply({p.input + offset, dim}, {p.weight, dim}, {p.output + offset, dim}, block_row_count,
               num_vecs, dim);
      if (p.saved_input)
        gemm<true>({p.saved_input + offset, 1, dim}, {p.input + offset, dim},
                   {partials + w * weight_size, dim}, dim, num_vecs, block_row_count);
    }
  });
  if (!p.saved_input) return;
  std::fill_n(p.grad_weight, weight_size, 0.f);
  for (int w = 0; w < num_workers; ++w)
    for (int64_t i = 0; i < weight_size; ++i) p.grad_weight[i] += partials[w * weight_size + i];
}

}  // namespace fastmb::linear
