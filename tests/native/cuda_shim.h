// Enough of CUDA to run a kernel's source on the host. Each thread of a block is a fiber, which
// runs until a shuffle, vote or barrier. A warp runs as far ahead of the others as the barriers
// allow, so a missing barrier changes the result in one of the two orders.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <vector>

#define __device__
#define __host__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

using std::min;

using __half = _Float16;
struct __nv_bfloat16 {
  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float x) : bits((__builtin_bit_cast(uint32_t, x) + 0x8000) >> 16) {}
  explicit operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
  uint16_t bits;
};
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline __half __ushort_as_half(uint16_t bits) { return __builtin_bit_cast(__half, bits); }

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
  unsigned x, y;
};
static dim3 gridDim, blockDim, blockIdx, threadIdx;

namespace shim {

constexpr int kMaxThreads = 1024, kWarpSize = 32, kStackBytes = 64 * 1024;

enum class State { kFinished, kAtWarpSync, kAtBarrier, kReady };
using Context = void* [5];

struct Fiber {
  Context context;
  State state;
  std::unique_ptr<char[]> stack;
  uint32_t sent, received;  // `received` is `sent` as of the warp's last synchronization
};

static Fiber fibers[kMaxThreads];
static Context scheduler;
static std::function<void()> kernel_body;

// swapcontext makes a system call for the signal mask; these builtins do not.
__attribute__((noinline, no_sanitize("address", "undefined"))) inline void jump_to(Context target) {
  __builtin_longjmp(target, 1);
}

__attribute__((noinline, no_sanitize("address", "undefined"))) inline void switch_context(
    Context current, Context target) {
  if (!__builtin_setjmp(current)) jump_to(target);
}

inline void suspend_fiber(State state) {
  fibers[threadIdx.x].state = state;
  switch_context(fibers[threadIdx.x].context, scheduler);
}

inline void run_fiber() {
  for (;; kernel_body()) suspend_fiber(State::kFinished);
}

__attribute__((noinline, no_sanitize("address", "undefined"))) inline void create_fiber(
    int thread) {
  static ucontext_t context;
  fibers[thread].stack.reset(new char[kStackBytes]);
  getcontext(&context);
  context.uc_stack = {fibers[thread].stack.get(), 0, kStackBytes};
  makecontext(&context, run_fiber, 0);
  threadIdx.x = thread;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

inline void require(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", message);
  std::abort();
}

// Runs a warp until all its threads have finished or reached a barrier.
inline void run_warp(int first_thread, bool is_reversed) {
  Fiber* warp = fibers + first_thread;
  for (;;) {
    int sync_count = 0;
    for (int i = 0; i < kWarpSize; ++i) {
      const int lane = is_reversed ? kWarpSize - 1 - i : i;
      threadIdx.x = first_thread + lane;
      if (warp[lane].state != State::kFinished) switch_context(scheduler, warp[lane].context);
      sync_count += warp[lane].state == State::kAtWarpSync;
    }
    if (sync_count == 0) return;
    require(sync_count == kWarpSize, "a shuffle or vote was not reached by the whole warp");
    for (int lane = 0; lane < kWarpSize; ++lane) warp[lane].received = warp[lane].sent;
  }
}

inline void run_block(bool is_reversed) {
  const int thread_count = blockDim.x;
  for (int thread = 0; thread < thread_count; ++thread) {
    if (!fibers[thread].stack) create_fiber(thread);
    fibers[thread].state = State::kReady;
  }
  for (;;) {
    for (int first = 0; first < thread_count; first += kWarpSize)
      run_warp(is_reversed ? thread_count - kWarpSize - first : first, is_reversed);
    const int barrier_count = std::count_if(fibers, fibers + thread_count, [](const Fiber& fiber) {
      return fiber.state == State::kAtBarrier;
    });
    if (barrier_count == 0) return;
    require(barrier_count == thread_count, "a barrier was not reached by the whole block");
  }
}

// Runs blocks, warps and threads in increasing order, or all in decreasing order.
inline void run_grid(dim3 grid, int block_threads, bool is_reversed, std::function<void()> body) {
  require(block_threads > 0 && block_threads <= kMaxThreads && block_threads % kWarpSize == 0,
          "block_threads must be a multiple of the warp size, at most 1024");
  gridDim = grid, blockDim = dim3(block_threads), kernel_body = body;
  const int64_t block_count = int64_t(grid.x) * grid.y;
  for (int64_t i = 0; i < block_count; ++i) {
    const int64_t block = is_reversed ? block_count - 1 - i : i;
    blockIdx = dim3(block % grid.x, block / grid.x);
    run_block(is_reversed);
  }
}

// Publishes `bits` to the warp, and returns the warp's first fiber.
inline const Fiber* exchange_bits(uint32_t bits) {
  fibers[threadIdx.x].sent = bits;
  suspend_fiber(State::kAtWarpSync);
  return fibers + threadIdx.x / kWarpSize * kWarpSize;
}

}  // namespace shim

inline void __syncthreads() { shim::suspend_fiber(shim::State::kAtBarrier); }

template <class T>
T __shfl_sync(unsigned, T value, int source_lane, int width = shim::kWarpSize) {
  const int lane = threadIdx.x % shim::kWarpSize / width * width + source_lane % width;
  return __builtin_bit_cast(
      T, shim::exchange_bits(__builtin_bit_cast(uint32_t, value))[lane].received);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % shim::kWarpSize ^ distance);
}

inline bool __any_sync(unsigned, bool predicate) {
  const shim::Fiber* warp = shim::exchange_bits(predicate);
  return std::any_of(warp, warp + shim::kWarpSize,
                     [](const shim::Fiber& fiber) { return fiber.received; });
}
