// C = A B or C += A B, for operands that are in cache.
//
// A register tile is kTileRows rows of C by kTileVecs vectors. Entries of A are broadcast, so A
// may have any strides; rows of B and C are contiguous and a multiple of kLanes wide. Every
// entry of C is summed in the order of the inner index, so it does not depend on its position in C.
#pragma once

#include <type_traits>

#include "simd.h"

namespace fastmb {

constexpr int kTileRows = 6;
constexpr int kTileVecs = kRegisters / 8;
constexpr int kTileColumns = kTileVecs * kLanes;

template <class T>
struct Matrix {
  T* data;
  int64_t stride;             // between rows
  int64_t column_stride = 1;  // between columns

  T* row(int64_t i) const { return data + i * stride; }
  Matrix submatrix(int64_t i, int64_t j) const {
    return {row(i) + j * column_stride, stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, stride}; }
  operator Matrix<const T>() const { return {data, stride, column_stride}; }
};

// Covers [0, size) with blocks of MaxLength and one shorter block, calling visit(start, length)
// with each length as a compile-time constant.
template <int MaxLength, class Visit>
FASTMB_INLINE void for_each_block(int64_t size, Visit visit, int64_t start = 0) {
  for (; start + MaxLength <= size; start += MaxLength)
    visit(start, std::integral_constant<int, MaxLength>{});
  if constexpr (MaxLength > 1)
    if (start < size) for_each_block<MaxLength - 1>(size, visit, start);
}

template <bool Accumulate, int Rows, int Vecs>
FASTMB_INLINE void gemm_tile(Matrix<const float> a, Matrix<const float> b, Matrix<float> c,
                             int64_t depth) {
  Vec total[Rows][Vecs] = {};
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) {
    Vec right[Vecs];
    FASTMB_UNROLL
    for (int j = 0; j < Vecs; ++j) right[j] = load(b.row(k) + j * kLanes);
    FASTMB_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vec left = splat(a.row(i)[k * a.column_stride]);
      FASTMB_UNROLL
      for (int j = 0; j < Vecs; ++j) total[i][j] = mul_add(left, right[j], total[i][j]);
    }
  }
  FASTMB_UNROLL
  for (int i = 0; i < Rows; ++i) {
    FASTMB_UNROLL
    for (int j = 0; j < Vecs; ++j) {
      float* out = c.row(i) + j * kLanes;
      store(out, Accumulate ? load(out) + total[i][j] : total[i][j]);
    }
  }
}

// A is row_count x depth; B is depth x (num_vecs * kLanes).
template <bool Accumulate>
__attribute__((noinline)) void gemm(Matrix<const float> a, Matrix<const float> b, Matrix<float> c,
                                    int64_t row_count, int64_t num_vecs, int64_t depth) {
  for_each_block<kTileVecs>(num_vecs, [&](int64_t j, auto width) {
    for_each_block<kTileRows>(row_count, [&](int64_t i, auto height) {
      gemm_tile<Accumulate, height(), width()>(a.submatrix(i, 0), b.submatrix(0, j * kLanes),
                                               c.submatrix(i, j * kLanes), depth);
    });
  });
}

}  // namespace fastmb
