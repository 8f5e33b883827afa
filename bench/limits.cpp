// Peak multiply-add throughput and read bandwidth: lower bounds on the kernels' times.
#include "../csrc/cpu/simd.h"

using namespace fastmb;

constexpr int kChains = 12;  // enough to hide the latency

extern "C" void multiply_add(int64_t count, int num_threads) {
#pragma omp parallel num_threads(num_threads)
  {
    Vec totals[kChains] = {}, factor = splat(.5f);
    for (int64_t n = count / (num_threads * kChains * kLanes); n > 0; --n) {
      FASTMB_UNROLL
      for (Vec& total : totals) {
        total = mul_add(total, factor, factor);
        asm volatile("" : "+v"(total));
      }
    }
  }
}

// Every thread reads the whole table, as a gather does, in each of its passes.
extern "C" void read_table(const float* table, int64_t size, int pass_count, int num_threads) {
#pragma omp parallel for num_threads(num_threads)
  for (int pass = 0; pass < pass_count; ++pass)
#pragma GCC unroll 8
    for (int64_t offset = 0; offset <= size - kLanes; offset += kLanes)
      asm volatile("" ::"v"(load(table + offset)));
}
