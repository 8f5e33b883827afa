// Top-k selection over a stream of scored items.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>

namespace fastmb::ranking {

// A score and an item in one integer that is larger for the better entry: the higher score, then
// the lower index. Every valid key is above 0.
using Key = uint64_t;

inline Key pack_key(float score, uint32_t item) {
  score += 0.f;  // -0 ties with +0
  int32_t bits;
  std::memcpy(&bits, &score, 4);
  return Key(uint32_t(bits) ^ (uint32_t(bits >> 31) | 0x80000000u)) << 32 | ~item;
}

inline uint32_t unpack_item(Key key) { return ~uint32_t(key); }

inline float unpack_score(Key key) {
  const int32_t ordered = key >> 32;
  const uint32_t bits = uint32_t(ordered) ^ (uint32_t(~ordered >> 31) | 0x80000000u);
  float score;
  std::memcpy(&score, &bits, 4);
  return score;
}

// Partitions [low, high) with the larger keys before the pivot, and returns the pivot's index. The
// loop is branchless, because comparisons of keys are unpredictable.
inline int64_t partition(Key* keys, int64_t low, int64_t high) {
  const int64_t quarter = (high - low) / 4;
  Key *a = keys + low + quarter, *b = a + quarter, *c = b + quarter;
  Key* median = (*a < *b) == (*b < *c) ? b : ((*b < *a) == (*a < *c) ? a : c);
  std::swap(*median, keys[high - 1]);
  const Key pivot = keys[high - 1];
  int64_t pivot_index = low;
  for (int64_t i = low; i < high - 1; ++i) {
    const Key key = keys[i];
    keys[i] = keys[pivot_index];
    keys[pivot_index] = key;
    pivot_index += key > pivot;
  }
  std::swap(keys[pivot_index], keys[high - 1]);
  return pivot_index;
}

// Moves the n largest keys to the front, the smallest of them last, for some n from `min_count` to
// `max_count`, and returns n. Requires at least `min_count` keys, all distinct.
inline int64_t select_top_keys(Key* keys, int64_t size, int64_t min_count, int64_t max_count) {
  for (int64_t low = 0, high = size;;) {
    const int64_t n = partition(keys, low, high) + 1;
    if (n < min_count)
      low = n;
    else if (n > max_count)
      high = n - 1;
    else
      return n;
  }
}

// Sorts the largest min(k, size) keys to the front and returns their number.
inline int64_t sort_top_keys(Key* keys, int64_t size, int64_t k) {
  if (size > k) size = select_top_keys(keys, size, k, k);
  std::sort(keys, keys + size, std::greater<>());
  return size;
}

}  // namespace fastmb::ranking
