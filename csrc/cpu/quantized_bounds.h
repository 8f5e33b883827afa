// A tile of proven upper bounds on the scores, from 8-bit products at about a third of the cost.
// If few pairs are active, the kernels prune the others with these bounds and score the remaining
// pairs, so their results stay exact.
//
// A vector x is s (c + e), with a scale s, integer codes c and rounding errors |e_i| <= 1/2. The
// scale makes both |c| and |c + e| at most N. By Cauchy-Schwarz,
//
//   x . y  =  s s' (c . c' + c . e' + e . (c' + e'))  <=  s s' (c . c' + N |e| + N |e'|).
//
// N is small enough for the bracket to fit 16 bits. Partial sums may then wrap around freely, so
// the products need no widening, which is what makes them fast. Each margin N |e| is rounded up,
// with 2 more to cover float rounding here and in the exact score: that is under dim N^2 / 2^24 <=
// 1/2.
#pragma once

#include <cmath>

#include "scores.h"

namespace fastmb {

// The margins grow with the square root of dim. Above this they prune too few pairs.
constexpr int64_t kMaxQuantizedDim = 256;

// The instruction takes one side unsigned, so users' codes are shifted by this much. It is the
// largest that cannot saturate: 2 x (90 + 90) x 90 < 2^15.
constexpr int kMaxCode = 90;

// Rows of vectors as codes. Each entry is one 32-bit word with the two codes of a step in its low
// half.
class QuantizedRows {
 public:
  QuantizedRows(int64_t capacity, int64_t dim)
      : step_count(ceil_div(dim, 2)),
        width(round_up(dim, kLanes)),
        stride(round_up(step_count, kLanes)),
        words(round_up(capacity, kLanes) * stride),
        scales(round_up(capacity, kLanes)),
        margins(round_up(capacity, kLanes)),
        sums(round_up(capacity, kLanes)) {
    const float error = std::sqrt(float(dim)) / 2;
    max_norm_ = std::sqrt(32750 + error * error) - error;  // N^2 + 2 N error + slack < 2^15
    target_norm_ = .999f * (max_norm_ - error);
  }

  // Quantizes `row_count` rows into the output rows from `first`, which is a multiple of kLanes.
  __attribute__((noinline)) void quantize_rows(Matrix<const float> rows, int64_t row_count,
                                               int64_t first = 0) {
    for (int64_t offset = 0; offset < row_count; offset += kLanes) {
      const float* row[kLanes];
      for (int i = 0; i < kLanes; ++i) row[i] = rows.row(std::min(offset + i, row_count - 1));
      quantize_group(row, first + offset);
    }
  }

  const int64_t step_count, width, stride;
  const Buffer<int32_t> words;  // a step's two codes, repeated in both halves
  const Buffer<float> scales;
  const Buffer<int32_t> margins, sums;  // sums: of the row's codes

 private:
  template <int Odd>
  struct Alternate {
    static constexpr int lane(int i) { return 2 * i + Odd; }
  };

  FASTMB_INLINE void quantize_group(const float* const* row, int64_t first) {
    Vec max_magnitudes[kLanes] = {}, squares[kLanes] = {};
    for (int i = 0; i < kLanes; ++i) {
      Vec high = {}, total = {};
      for (int64_t j = 0; j < width; j += kLanes) {
        const Vec x = load(row[i] + j);
        high = max(abs(x), high);
        total = mul_add(x, x, total);
      }
      max_magnitudes[i] = high, squares[i] = total;
    }
    // The lower limit prevents underflow in products of scales and in the squared norms. The norm
    // is the second operand of max, which propagates its NaN.
    const Vec scale =
        max(splat(1e-16f),
            max(reduce_transposed<Max>([&](int i) { return max_magnitudes[i]; }) * (1.f / kMaxCode),
                sqrt(reduce_transposed([&](int i) { return squares[i]; })) * (1 / target_norm_)));
    const Vec inverse = 1.f / scale;

    Vec totals[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      // Adding 1.5 x 2^23 rounds to an integer and leaves it in the low bits.
      const Vec rounding_bias = splat(12582912.f), factor = splat(inverse[i]);
      Vec errors = {}, total = {};
      const auto quantize_vector = [&](int64_t j) FASTMB_LAMBDA {
        const Vec x = j < width ? load(row[i] + j) * factor : Vec{};
        const Vec shifted = x + rounding_bias, code = shifted - rounding_bias;
        errors = mul_add(x - code, x - code, errors);
        total += code;
        return shifted;
      };
      for (int64_t j = 0; j < width; j += 2 * kLanes) {
        constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
        const Vec a = quantize_vector(j), b = quantize_vector(j + kLanes);
        const IntVec pair = (IntVec(shuffle<Alternate<0>>(a, b, lanes)) & 255) |
                            (IntVec(shuffle<Alternate<1>>(a, b, lanes)) & 255) << 8;
        store(words + (first + i) * stride + j / 2, pair | pair << 16);
      }
      squares[i] = errors, totals[i] = total;
    }
    const Vec margin = max_norm_ * sqrt(reduce_transposed([&](int i) { return squares[i]; })) + 3.f;
    store(scales + first, scale);
    store(margins + first, __builtin_convertvector(margin, IntVec));
    store(sums + first,
          __builtin_convertvector(reduce_transposed([&](int i) { return totals[i]; }), IntVec));
  }

  float max_norm_, target_norm_;
};

// Users' codes as panels. A 32-bit lane holds two users, kLanes apart, so that each half of the
// sums widens into a vector of consecutive users.
class QuantizedPanels {
 public:
  static constexpr int kColumns = 2 * kTileColumns;

  QuantizedPanels(Matrix<const float> users, int64_t row_count, int64_t dim)
      : step_count_(ceil_div(dim, 2)),
        words_(Buffer<int32_t>::zeros(round_up(row_count, kColumns) / 2 * (step_count_ + 1))),
        scales_(Buffer<float>::zeros(round_up(row_count, kColumns))) {
    QuantizedRows codes(row_count, dim);
    codes.quantize_rows(users, row_count);
    for (int64_t u = 0; u < row_count; ++u) {
      const int64_t column = u % kColumns, shift = column / kLanes % 2 * 16;
      int32_t* lane = get_panel(u - column) + column / (2 * kLanes) * kLanes + column % kLanes;
      const int32_t* words = codes.words + u * codes.stride;
      for (int64_t k = 0; k < step_count_; ++k) {
        const uint32_t low = uint8_t(words[k] + kMaxCode),
                       high = uint8_t((words[k] >> 8) + kMaxCode);
        lane[k * kTileColumns] |= (low | high << 8) << shift;
      }
      lane[step_count_ * kTileColumns] |= uint32_t(uint16_t(codes.margins[u])) << shift;
      scales_[u] = codes.scales[u] / 65536;
    }
  }

  // Fills `tile` as UserPanels::compute_scores does, but with upper bounds. `first_user` starts a
  // panel.
  __attribute__((noinline)) void compute_upper_bounds(int64_t first_user, int64_t num_users,
                                                      const QuantizedRows& items,
                                                      int64_t first_item, int64_t num_items,
                                                      float* tile) const {
    for (int64_t u = 0; u < num_users; u += kColumns)
      for_each_block<kRows>(num_items, [&](int64_t v, auto rows) FASTMB_LAMBDA {
        compute_bound_tile<rows.value>(first_user + u, items, first_item + v,
                                       tile + v * kTileUsers + u);
      });
  }

 private:
  static constexpr int kRows = 6;

  int32_t* get_panel(int64_t first_user) const {
    return words_ + first_user / 2 * (step_count_ + 1);
  }

  template <int Rows>
  FASTMB_INLINE void compute_bound_tile(int64_t user, const QuantizedRows& items, int64_t item,
                                        float* out) const {
    const int32_t *users = get_panel(user), *words = items.words + item * items.stride;
    const int64_t step_count = step_count_, stride = items.stride;
    ShortVec total[Rows][kTileVecs];
    FASTMB_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const uint16_t start =
          uint32_t(items.margins[item + i]) - kMaxCode * uint32_t(items.sums[item + i]);
      FASTMB_UNROLL
      for (int j = 0; j < kTileVecs; ++j)
        total[i][j] = load<ShortVec>(users + step_count * kTileColumns + j * kLanes) + start;
    }
    for (int64_t k = 0; k < step_count; ++k) {
      FASTMB_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const IntVec left = IntVec{} + words[i * stride + k];
        FASTMB_UNROLL
        for (int j = 0; j < kTileVecs; ++j) {
          total[i][j] +=
              multiply_add_bytes(load<IntVec>(users + k * kTileColumns + j * kLanes), left);
          keep_in_register(total[i][j]);
        }
      }
    }
    FASTMB_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const float scale = items.scales[item + i];
      FASTMB_UNROLL
      for (int j = 0; j < 2 * kTileVecs; ++j) {
        // The low half stays under the high one. It adds less than 1, and only upwards.
        const IntVec sums = IntVec(total[i][j / 2]) << (j % 2 ? 0 : 16);
        store(out + i * kTileUsers + j * kLanes,
              __builtin_convertvector(sums, Vec) * load(scales_ + user + j * kLanes) * scale);
      }
    }
  }

  int64_t step_count_;
  Buffer<int32_t> words_;  // each panel: its steps, then its margins
  Buffer<float> scales_;
};

}  // namespace fastmb
