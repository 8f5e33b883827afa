// Selected entries of the product of two CSR matrices, which is never stored:
//
//   product[r, c] = Σ_m left[r, m] right[m, c]
//
// A worker computes one row at a time in a dense array of doubles. With float32 terms of similar
// magnitude those sums are exact, so they do not depend on the order of the indices.
#pragma once

#include <stdexcept>

#include "runtime.h"
#include "selection.h"
#include "simd.h"

namespace fastmb::sparse_product {

struct Csr {
  const int64_t* indptr;
  const int32_t* indices;
  const float* values;  // null if every value is 1
  int64_t num_rows, num_columns, num_entries;

  struct Range {
    int64_t begin, end;
  };

  Range get_row(int64_t row) const {
    const Range range{indptr[row], indptr[row + 1]};
    if (range.begin < 0 || range.begin > range.end || range.end > num_entries)
      throw std::invalid_argument("a sparse matrix has a malformed row pointer");
    return range;
  }

  // Calls visit(entry, column) for each entry of `row`.
  template <class Visit>
  FASTMB_INLINE void for_each_entry(int64_t row, Visit visit) const {
    const auto [begin, end] = get_row(row);
    const int32_t* columns = indices;
    const uint32_t column_count = num_columns;
#pragma GCC unroll 4
    for (int64_t entry = begin; entry < end; ++entry) {
      const uint32_t column = columns[entry];
      if (__builtin_expect(column >= column_count, 0))
        throw std::out_of_range("a sparse matrix has a column index that is out of range");
      visit(entry, column);
    }
  }
};

struct Product {
  Csr left, right;

  // Calls visit(m, c, left[row, m] right[m, c]) for each term of `row` whose left factor is not 0.
  template <class Visit>
  FASTMB_INLINE void for_each_term(int64_t row, Visit visit) const {
    left.for_each_entry(row, [&](int64_t entry, uint32_t middle) {
      const double weight = left.values ? left.values[entry] : 1;
      if (weight == 0) return;
      if (const float* values = right.values)
        right.for_each_entry(middle, [=](int64_t index, uint32_t column) mutable {
          visit(middle, column, weight * values[index]);
        });
      else
        right.for_each_entry(
            middle, [=](int64_t, uint32_t column) mutable { visit(middle, column, weight); });
    });
  }

  int64_t count_terms(int64_t row) const {
    int64_t term_count = 0;
    left.for_each_entry(row, [&](int64_t, uint32_t middle) {
      const auto [begin, end] = right.get_row(middle);
      term_count += end - begin;
    });
    return term_count;
  }

  // Calls make_worker() once per thread, and its result with each row that the thread takes.
  template <class MakeWorker>
  void for_each_row(int num_threads, MakeWorker make_worker) const {
    constexpr int64_t kRowsPerTask = 16;
    std::atomic<int64_t> next_row{0};
    const int64_t task_count = ceil_div(left.num_rows, kRowsPerTask);
    run_workers(std::clamp<int64_t>(task_count, 1, num_threads), [&](int) {
      auto process_row = make_worker();
      for (int64_t first; (first = next_row.fetch_add(kRowsPerTask)) < left.num_rows;)
        for (int64_t row = first; row < std::min(first + kRowsPerTask, left.num_rows); ++row)
          process_row(row);
    });
  }
};

struct TopK {
  const float* column_scales;  // multiplies each column; null for 1
  Csr exclude;                 // entries that are never selected
  float* scores;               // (num_rows, k), padded with -inf
  int32_t* columns;            // (num_rows, k), padded with -1
  int64_t k;
};

// Selects the positive entries of a row that are larger than its (k + 1)-th largest, so that no
// tie is decided by index.
class RowSelector {
 public:
  RowSelector(const Product& product, const TopK& output)
      : product_(product),
        output_(output),
        capacity_(4 * (output.k + 1)),
        sums_(Buffer<double>::zeros(product.right.num_columns)),
        keys_(capacity_) {}

  void operator()(int64_t row) {
    double* sums = sums_;
    product_.for_each_term(row, [=](uint32_t, uint32_t column, double term) { sums[column] += term; });
    output_.exclude.for_each_entry(row, [=](int64_t, uint32_t column) { sums[column] = 0; });

    // Each sum is read once and cleared, by a scan or by a second pass over the terms.
    int64_t key_count = 0;
    float threshold = 0;
    const float* scales = output_.column_scales;
    const auto consume = [&](uint32_t column) FASTMB_LAMBDA {
      const float score = sums[column] * (scales ? scales[column] : 1);
      sums[column] = 0;
      keys_[key_count] = ranking::pack_key(score, column);
      key_count += score > threshold;
      if (key_count == capacity_) {
        key_count = ranking::select_top_keys(keys_, key_count, output_.k + 1, capacity_ / 2);
        threshold = ranking::unpack_score(keys_[key_count - 1]);
      }
    };
    if (const int64_t num_columns = product_.right.num_columns;
        product_.count_terms(row) > num_columns)
      for (int64_t column = 0; column < num_columns; ++column) consume(column);
    else
      product_.for_each_term(row, [&](uint32_t, uint32_t column, double) { consume(column); });
    write_row(row, ranking::sort_top_keys(keys_, key_count, output_.k + 1));
  }

 private:
  void write_row(int64_t row, int64_t key_count) {
    const int64_t k = output_.k;
    const float cutoff = key_count > k ? ranking::unpack_score(keys_[k]) : 0;
    for (int64_t index = 0; index < k; ++index) {
      const bool is_kept = index < key_count && ranking::unpack_score(keys_[index]) > cutoff;
      output_.scores[row * k + index] = is_kept ? ranking::unpack_score(keys_[index]) : -kInfinity;
      output_.columns[row * k + index] = is_kept ? ranking::unpack_item(keys_[index]) : -1;
    }
  }

  const Product& product_;
  const TopK& output_;
  int64_t capacity_;
  Buffer<double> sums_;
  Buffer<ranking::Key> keys_;
};

inline void select_top_k(const Product& product, const TopK& output, int num_threads) {
  product.for_each_row(num_threads, [&] { return RowSelector(product, output); });
}

// For each entry (r, c) of `pattern`, writes `finish` of the fold by `combine` of its terms. Only
// the pattern's accumulators are reset for a row, because no other is read.
template <class State, class Combine, class Finish>
void reduce_entries(const Product& product, const Csr& pattern, int num_threads, Combine combine,
                    Finish finish) {
  product.for_each_row(num_threads, [&] {
    return [&, buffer = Buffer<State>::zeros(product.right.num_columns)](int64_t row) {
      State* states = buffer;
      pattern.for_each_entry(row, [=](int64_t, uint32_t column) { states[column] = State{}; });
      product.for_each_term(row, [=](uint32_t middle, uint32_t column, double term) {
        combine(states[column], middle, term);
      });
      pattern.for_each_entry(
          row, [=](int64_t entry, uint32_t column) { finish(entry, states[column]); });
    };
  });
}

inline void sample_entries(const Product& product, const Csr& pattern, float* output,
                           int num_threads) {
  reduce_entries<double>(
      product, pattern, num_threads, [](double& sum, uint32_t, double term) { sum += term; },
      [=](int64_t entry, double sum) { output[entry] = sum; });
}

// Writes the middle index of each entry's largest term, or -1 if no term is positive.
inline void find_largest_terms(const Product& product, const Csr& pattern, int32_t* output,
                               int num_threads) {
  reduce_entries<ranking::Key>(
      product, pattern, num_threads,
      [](ranking::Key& key, uint32_t middle, double term) {
        key = std::max(key, ranking::pack_key(term, middle));
      },
      [=](int64_t entry, ranking::Key key) {
        output[entry] = ranking::unpack_score(key) > 0 ? ranking::unpack_item(key) : -1;
      });
}

}  // namespace fastmb::sparse_product
