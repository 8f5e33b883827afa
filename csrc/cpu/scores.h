// One tile of the score block: scores[item][user] = items[item] . users[user].
//
// The tile is vectorized over users, which are few and are transposed once per call. Items are many
// and are read in place.
#pragma once

#include "gemm.h"
#include "runtime.h"

namespace fastmb {

constexpr int kTileUsers = std::max(64, 2 * kTileColumns);
constexpr int kTileItems = 6 * 1024 / kTileUsers;
constexpr int kUserVecs = kTileUsers / kLanes;

// User vectors as panels of dim x kTileColumns, zero past the last user.
class UserPanels {
 public:
  UserPanels(const float* users, int64_t count, int64_t dim)
      : dim_(dim), data_(Buffer<float>::zeros(round_up(count, kTileColumns) * dim)) {
    for (int64_t u = 0; u < count; ++u) {
      float* column = data_ + (u - u % kTileColumns) * dim + u % kTileColumns;
      for (int64_t k = 0; k < dim; ++k) column[k * kTileColumns] = users[u * dim + k];
    }
  }

  // Fills `tile`, whose rows are kTileUsers apart. `first_user` starts a panel.
  void compute_scores(int64_t first_user, int64_t num_users, Matrix<const float> items,
                      int64_t num_items, float* tile) const {
    for (int64_t u = 0; u < num_users; u += kTileColumns)
      gemm<false>(items, {data_ + (first_user + u) * dim_, kTileColumns}, {tile + u, kTileUsers},
                  num_items, std::min<int64_t>(kTileVecs, ceil_div(num_users - u, kLanes)), dim_);
  }

 private:
  int64_t dim_;
  Buffer<float> data_;
};

// Rows of a table, padded with zeros to a multiple of kLanes.
class PaddedRows {
 public:
  PaddedRows(int64_t capacity, int64_t dim)
      : dim(dim),
        width(round_up(dim, kLanes)),
        copy_(Buffer<float>::zeros(width == dim ? 0 : capacity * width)) {}

  // Copies the rows only if they need padding.
  void set_rows(const float* rows, int64_t count) {
    data_ = width == dim ? rows : copy_;
    if (width != dim)
      for (int64_t i = 0; i < count; ++i) std::copy_n(rows + i * dim, dim, copy_ + i * width);
  }

  Matrix<const float> submatrix(int64_t row) const { return {data_ + row * width, width}; }

  const int64_t dim, width;

 private:
  Buffer<float> copy_;
  const float* data_ = nullptr;
};

// Calls run(width), with the commonest width as a compile-time constant. Loops over single pairs
// are short enough for their address arithmetic to matter.
template <class Run>
FASTMB_INLINE void dispatch_width(int64_t width, Run run) {
  if (width == 64) return run(std::integral_constant<int64_t, 64>{});
  run(width);
}

// A vector whose lanes add up to the dot product of two padded rows.
FASTMB_INLINE Vec compute_lane_products(const float* a, const float* b, int64_t width) {
  Vec total = load(a) * load(b);
#pragma GCC unroll 8
  for (int64_t j = kLanes; j < width; j += kLanes) total = mul_add(load(a + j), load(b + j), total);
  return total;
}

// Computes the tile's scores at `pair_indices` only, each as a separate dot product. `pair_indices`
// has capacity for kLanes more entries.
__attribute__((noinline)) inline void compute_pair_scores(Matrix<const float> users,
                                                          Matrix<const float> items,
                                                          int32_t* pair_indices, int count,
                                                          float* tile) {
  if (count == 0) return;
  store(pair_indices + count, IntVec{} + pair_indices[count - 1]);
  dispatch_width(users.stride, [&](auto width) FASTMB_LAMBDA {
    for (int n = 0; n < count; n += kLanes) {
      const Vec dots = reduce_transposed([&](int i) FASTMB_LAMBDA {
        const unsigned index = pair_indices[n + i];
        return compute_lane_products(users.data + index % kTileUsers * width,
                                     items.data + index / kTileUsers * width, width);
      });
      float dot_values[kLanes];
      store(dot_values, dots);
      for (int i = 0; i < kLanes; ++i) tile[pair_indices[n + i]] = dot_values[i];
    }
  });
}

}  // namespace fastmb
