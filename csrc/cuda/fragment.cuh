// How a task's threads (tasks.cuh) access rows: in slices of 128 bytes, one cache line, of which
// each thread holds 16.
#pragma once

#include "tasks.cuh"

namespace fastmb::propagate {

constexpr int kLoadsInFlight = 4;  // per thread

// One thread's 16 bytes of a row's slice, which it accesses kAccessBytes at a time. Adjacent
// threads access adjacent addresses.
template <class E, int kAccessBytes>
struct Fragment {
  static constexpr int kSize = 16 / sizeof(E), kAccessSize = kAccessBytes / sizeof(E);
  static constexpr int kAccessCount = 16 / kAccessBytes;
  // Integer words keep 16-bit elements packed in registers while their loads are in flight.
  using Word = std::conditional_t<kAccessBytes == 2, uint16_t, uint32_t>;
  using Access = Vector<Word, kAccessBytes / sizeof(Word)>;
  Access accesses[kAccessCount];

  // The column of element `index`, relative to that of element 0.
  __device__ static constexpr int get_column(int index) {
    return index / kAccessSize * kAccessSize * kLanes + index % kAccessSize;
  }

  // Reads the columns below `column_count`, relative to `address`. The others are 0.
  __device__ static Fragment load(const E* address, int column_count) {
    Fragment fragment = {};
#pragma unroll
    for (int i = 0; i < kAccessCount; ++i)
      if (const int column = get_column(i * kAccessSize); column < column_count)
        fragment.accesses[i] = *reinterpret_cast<const Access*>(address + column);
    return fragment;
  }

  __device__ static void store(E* address, int column_count, const Vector<float, kSize>& values) {
#pragma unroll
    for (int i = 0; i < kAccessCount; ++i) {
      Vector<E, kAccessSize> rounded;
#pragma unroll
      for (int j = 0; j < kAccessSize; ++j) rounded[j] = E(values[i * kAccessSize + j]);
      if (const int column = get_column(i * kAccessSize); column < column_count)
        *reinterpret_cast<Vector<E, kAccessSize>*>(address + column) = rounded;
    }
  }

  __device__ float operator[](int index) const {
    const uint32_t word =
        accesses[index / kAccessSize][index % kAccessSize * sizeof(E) / sizeof(Word)];
    return unpack_float<E>(word, sizeof(Word) > sizeof(E) && index % 2);
  }

  __device__ void add_to(Vector<float, kSize>& total, float weight) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) total[i] += weight * (*this)[i];
  }
};

// Loads the rows of `table` that the task's threads from `first` hold in `index`. Those of the
// threads from `entry_count` are 0. The whole warp must call it.
template <class E, int kAccessBytes>
__device__ void gather_rows(Fragment<E, kAccessBytes> (&rows)[kLoadsInFlight], const E* table,
                            int dim, int column_count, int index, int first, int entry_count) {
  // With 32-bit factors in bytes, a neighbour's address takes one multiply-add.
  const uint32_t row_bytes = dim * sizeof(E);
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    const uint32_t neighbor = __shfl_sync(kFullWarp, index, first + i, kLanes);
    const char* address = reinterpret_cast<const char*>(table) + uint64_t(neighbor) * row_bytes;
    rows[i] = Fragment<E, kAccessBytes>::load(reinterpret_cast<const E*>(address),
                                              first + i < entry_count ? column_count : 0);
  }
}

// Calls visit with the widest kAccessBytes that divides `address_bits`, as an integral_constant.
template <class E, class Visit>
void dispatch_access_bytes(uintptr_t address_bits, Visit visit) {
  if (address_bits % 16 == 0) return visit(std::integral_constant<int, 16>{});
  if (address_bits % 4 == 0) return visit(std::integral_constant<int, 4>{});
  visit(std::integral_constant<int, sizeof(E)>{});
}

}  // namespace fastmb::propagate
