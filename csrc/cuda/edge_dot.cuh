// A dot product per entry on a GPU: output[entry] = x[row] . y[neighbour].
//
// A task's 8 threads (tasks.cuh) take 8 entries at a time, and go through the columns in slices of
// 128 bytes, as in propagate.cuh. Each thread then holds a partial sum of all 8 entries. Seven
// shuffles leave thread i with the total of entry i, which it writes.
#pragma once

#include "fragment.cuh"

namespace fastmb::propagate {

// Returns the sum over the task's threads of their sums[lane], for this thread's `lane`.
__device__ inline float reduce_transposed(float (&sums)[kLanes], int lane) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
#pragma unroll
    for (int i = 0; i < kLanes / 2; ++i)
      if (i < distance) {
        const float low = sums[i], high = sums[i + distance];
        const bool keeps_high = lane & distance;
        sums[i] = (keeps_high ? high : low) +
                  __shfl_xor_sync(kFullWarp, keeps_high ? low : high, distance);
      }
  return sums[0];
}

template <class E, int kAccessBytes>
__global__ void __launch_bounds__(kMaxBlockThreads, 1) dot_entries(EdgeDot p, Schedule schedule) {
  using Row = Fragment<E, kAccessBytes>;
  const int lane = threadIdx.x % kLanes, dim = p.dim;
  const Task task = schedule.tasks[get_task_index(blockIdx.x)];
  const E* x = select_table<E>(p.x, task.is_item) + int64_t(task.row) * dim;
  const E* y = select_table<E>(p.y, !task.is_item);
  int64_t entry = task.begin + lane;
  for (int remaining = task.length; __any_sync(kFullWarp, remaining > 0);
       remaining -= kLanes, entry += kLanes) {
    const int index = lane < remaining ? p.graph.indices[entry] : 0;
    float sums[kLanes] = {};
    for (int slice = 0; slice < dim; slice += kLanes * Row::kSize) {
      const int column = slice + lane * Row::kAccessSize;
      const Row x_row = Row::load(x + column, remaining > 0 ? dim - column : 0);
#pragma unroll
      for (int first = 0; first < kLanes; first += kLoadsInFlight) {
        Row rows[kLoadsInFlight];
        gather_rows(rows, y + column, dim, dim - column, index, first, remaining);
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i)
#pragma unroll
          for (int j = 0; j < Row::kSize; ++j) sums[first + i] += x_row[j] * rows[i][j];
      }
    }
    const float total = reduce_transposed(sums, lane);
    if (lane < remaining) p.output[entry] = total;
  }
}

template <class E, class Launch>
void launch_edge_dot(const EdgeDot& p, const Schedule& schedule, Launch& launch) {
  const uintptr_t address_bits = p.dim * sizeof(E) | get_address_bits(p.x) | get_address_bits(p.y);
  dispatch_access_bytes<E>(address_bits, [&](auto access_bytes) {
    launch(dot_entries<E, decltype(access_bytes)::value>, dim3(schedule.block_count),
           schedule.tasks_per_block * kLanes, p, schedule);
  });
}

}  // namespace fastmb::propagate
