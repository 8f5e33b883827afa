// The observed pairs of a batch of users: a view of the arrays of fastmb.Pairs.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "simd.h"

namespace fastmb {

constexpr int kMaxBehaviors = 16;  // bits in a mask; MAX_BEHAVIORS in fastmb/ops/pairs.py

struct Pairs {
  const int64_t* indptr;
  const int32_t* indices;
  const uint16_t* masks;  // bit k: observed under behaviour k
  const int64_t* rows;    // the CSR row of each user in the batch
  int64_t num_rows, num_entries;
  const char* argument_name;  // the Python parameter, for error messages
};

// Iterates over the rows of a range of users in increasing item order. For any array contents, it
// reads nothing out of bounds and visits no item outside the requested range.
class PairCursor {
 public:
  PairCursor(const Pairs& pairs, int64_t first_user, int64_t num_users, int64_t num_items)
      : pairs_(pairs), cursor_(num_users), end_(num_users), next_(num_users + kLanes, INT32_MAX) {
    for (int64_t u = 0; u < num_users; ++u) {
      const int64_t row = pairs.rows[first_user + u];
      if (row < 0 || row >= pairs.num_rows)
        throw std::out_of_range(std::string(pairs.argument_name) + " selects user " +
                                std::to_string(row) + ", but has " +
                                std::to_string(pairs.num_rows) + " users");
      cursor_[u] = pairs.indptr[row];
      end_[u] = pairs.indptr[row + 1];
      if (cursor_[u] < 0 || cursor_[u] > end_[u] || end_[u] > pairs.num_entries)
        throw std::invalid_argument(std::string(pairs.argument_name) +
                                    " has a malformed row pointer");
      int64_t previous = -1;
      for (int64_t index = cursor_[u]; index < end_[u]; previous = pairs.indices[index++])
        if (pairs.indices[index] <= previous || pairs.indices[index] >= num_items)
          throw std::out_of_range(std::string(pairs.argument_name) +
                                  " has item indices that are out of range or out of order");
      next_[u] = peek_item(u);
    }
  }

  // Calls visit(user - first, item - begin, mask) for the pairs of `num_users` users from `first`
  // with items in [begin, end). `num_users` is a multiple of kLanes, except in the last range. For
  // each user, ranges must come in increasing order.
  template <class Visit>
  void for_each_pair(int64_t first, int64_t num_users, int64_t begin, int64_t end, Visit visit) {
    for (int64_t group = first; group < first + num_users; group += kLanes) {
      unsigned pending_mask = get_sign_mask(load<IntVec>(&next_[group]) - int32_t(end));
      for (; pending_mask; pending_mask &= pending_mask - 1)
        for (int64_t u = group + __builtin_ctz(pending_mask); next_[u] < end;
             ++cursor_[u], next_[u] = peek_item(u))
          if (next_[u] >= begin) visit(u - first, next_[u] - begin, pairs_.masks[cursor_[u]]);
    }
  }

 private:
  int32_t peek_item(int64_t u) const {
    return cursor_[u] < end_[u] ? pairs_.indices[cursor_[u]] : INT32_MAX;
  }

  Pairs pairs_;
  std::vector<int64_t> cursor_, end_;
  std::vector<int32_t> next_;
};

}  // namespace fastmb
