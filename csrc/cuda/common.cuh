// What the CUDA kernels share: vector accesses and the choice of element type.
//
// Kernels are started through `launch(kernel, grid, block_threads, arguments...)`, which module.cu
// implements for a GPU and tests/native for the host.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "../propagate.h"

namespace fastmb {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = ~0u;

template <class E, int N>
struct alignas(sizeof(E) * N < 16 ? sizeof(E) * N : 16) Vector {
  E elements[N];

  __device__ E& operator[](int index) { return elements[index]; }
  __device__ const E& operator[](int index) const { return elements[index]; }
};

// A float's bits as a float, or the 16-bit element in the low or the high half of `word`.
template <class E>
__device__ float unpack_float(uint32_t word, bool is_high) {
  if constexpr (std::is_same_v<E, __half>)
    return float(__ushort_as_half(is_high ? word >> 16 : word));
  if constexpr (std::is_same_v<E, __nv_bfloat16>) word = is_high ? word & 0xffff0000 : word << 16;
  return __uint_as_float(word);
}

template <class E>
__device__ E* select_table(const EmbeddingPair& pair, bool is_item) {
  return static_cast<E*>(is_item ? pair.items : pair.users);
}

// The bitwise or of both addresses: its lowest set bit is their common alignment.
inline uintptr_t get_address_bits(const EmbeddingPair& pair) {
  return reinterpret_cast<uintptr_t>(pair.users) | reinterpret_cast<uintptr_t>(pair.items);
}

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls visit(E{}) with the element type that `dtype` names.
template <class Visit>
void dispatch_dtype(DType dtype, Visit visit) {
  if (dtype == DType::kBFloat16) return visit(__nv_bfloat16{});
  if (dtype == DType::kFloat16) return visit(__half{});
  visit(float{});
}

}  // namespace fastmb
