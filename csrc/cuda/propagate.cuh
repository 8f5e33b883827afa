// One layer of propagation on a GPU: dst = x_weight x + hop_weight A src + addends.
//
// Columns are cut into slices of 128 bytes, one cache line. A block owns one slice of its tasks
// (tasks.cuh), and each of a task's 8 threads sums 16 bytes of that slice in float. The threads
// load 8 entries at a time and share them by shuffle. A block's tasks have similar lengths and
// sorted entries, so they traverse `src` together and find many of its rows in L1.
//
// The thread group of a row's first segment adds the other segments, by shuffle and then through
// shared memory, and writes the row. For a long row each block writes a partial sum instead, and
// reduce_long_rows adds those. Every sum has a fixed order, and there are no atomics.
#pragma once

#include "fragment.cuh"

namespace fastmb::propagate {

constexpr int kReduceThreads = 128;

// Leaves the sum over a row's `segment_count` segments in the first, as far as this block has them.
// `max_segment_count` is the block's largest.
template <int N>
__device__ void reduce_segments(Vector<float, N>& total, int segment_count, int max_segment_count) {
  constexpr int kTasksPerWarp = kWarpSize / kLanes;
  if (max_segment_count == 1) return;
#pragma unroll
  for (int distance = 1; distance < kTasksPerWarp; distance *= 2)
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float other = __shfl_xor_sync(kFullWarp, total[i], distance * kLanes);
      if (distance < segment_count) total[i] += other;
    }
  if (max_segment_count <= kTasksPerWarp) return;

  __shared__ Vector<float, N> warp_totals[kMaxBlockThreads / kWarpSize][kLanes];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if (lane < kLanes) warp_totals[warp][lane] = total;
  __syncthreads();
  const int warp_count = min(segment_count / kTasksPerWarp, int(blockDim.x) / kWarpSize);
  if (lane < kLanes && (warp & (warp_count - 1)) == 0)
    for (int other = warp + 1; other < warp + warp_count; ++other)
#pragma unroll
      for (int i = 0; i < N; ++i) total[i] += warp_totals[other][lane][i];
}

// Writes total + addends at `offset` elements into the users' or the items' tables.
template <class E, int kAccessBytes, int N>
__device__ void write_row(const Layer& layer, bool is_item, int64_t offset, int column_count,
                          Vector<float, N> total) {
  using Row = Fragment<E, kAccessBytes>;
#pragma unroll
  for (int i = 0; i < kMaxAddends; ++i)
    if (i < layer.addends.count)
      Row::load(select_table<E>(layer.addends.tables[i], is_item) + offset, column_count)
          .add_to(total, 1.f);
  Row::store(select_table<E>(layer.dst, is_item) + offset, column_count, total);
}

// `partials` is (schedule.long_block_count, dim).
template <class E, int kAccessBytes>
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    spmm_rows(Layer layer, Schedule schedule, float* partials, int slice_count) {
  using Row = Fragment<E, kAccessBytes>;
  const int block = blockIdx.x / slice_count, slice = blockIdx.x % slice_count;
  const int lane = threadIdx.x % kLanes, dim = layer.dim;
  const int column = slice * kLanes * Row::kSize + lane * Row::kAccessSize;
  const Task task = schedule.tasks[get_task_index(block)];
  const int max_segment_count =
      schedule.tasks[int64_t(block) * schedule.tasks_per_block].get_segment_count();
  int64_t entry = task.begin + lane;
  int remaining = task.length;
  int index = lane < remaining ? layer.graph.indices[entry] : 0;

  const int segment = get_task_index(block) & (task.get_segment_count() - 1);
  const bool is_first_segment = task.row >= 0 && segment == 0;
  const int64_t offset = int64_t(task.row) * dim + column;
  const Row x = Row::load(select_table<E>(layer.x, task.is_item) + offset,
                          is_first_segment && layer.x_weight != 0 ? dim - column : 0);
  const E* src = select_table<E>(layer.src, !task.is_item) + column;
  Vector<float, Row::kSize> total = {};
  while (__any_sync(kFullWarp, remaining > 0)) {
    const float value = lane < remaining ? layer.graph.values[entry] : 0.f;
    entry += kLanes;
    const int next_index = lane + kLanes < remaining ? layer.graph.indices[entry] : 0;
#pragma unroll
    for (int first = 0; first < kLanes; first += kLoadsInFlight) {
      if (first && !__any_sync(kFullWarp, first < remaining)) break;
      Row rows[kLoadsInFlight];
      gather_rows(rows, src, dim, dim - column, index, first, remaining);
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i)
        rows[i].add_to(total, __shfl_sync(kFullWarp, value, first + i, kLanes));
    }
    remaining -= kLanes, index = next_index;
  }
#pragma unroll
  for (int i = 0; i < Row::kSize; ++i) total[i] *= layer.hop_weight;
  x.add_to(total, layer.x_weight);
  reduce_segments(total, task.get_segment_count(), max_segment_count);

  if (block >= schedule.long_block_count) {
    if (is_first_segment)
      write_row<E, kAccessBytes>(layer, task.is_item, offset, dim - column, total);
  } else if (threadIdx.x < kLanes) {
#pragma unroll
    for (int i = 0; i < Row::kSize; ++i)
      if (column + Row::get_column(i) < dim)
        partials[int64_t(block) * dim + column + Row::get_column(i)] = total[i];
  }
}

// A thread owns one column of one long row.
template <class E>
__global__ void __launch_bounds__(kReduceThreads)
    reduce_long_rows(Layer layer, Schedule schedule, const float* partials) {
  const int64_t first_block = blockIdx.x, block_count = schedule.long_blocks[first_block];
  const int column = blockIdx.y * kReduceThreads + threadIdx.x;
  if (block_count == 0 || column >= layer.dim) return;
  Vector<float, 16 / sizeof(E)> total = {};
#pragma unroll 8
  for (int64_t block = first_block; block < first_block + block_count; ++block)
    total[0] += partials[block * layer.dim + column];
  const Task task = schedule.tasks[first_block * schedule.tasks_per_block];
  write_row<E, sizeof(E)>(layer, task.is_item, task.row * layer.dim + column, 1, total);
}

template <class E, class Launch>
void launch_layers(const Problem& p, const Schedule& schedule, float* partials, Launch& launch) {
  uintptr_t address_bits = p.dim * sizeof(E) | get_address_bits(p.input) |
                           get_address_bits(p.output) | get_address_bits(p.scratch);
  for (const EmbeddingPair& addend : p.addends.tables) address_bits |= get_address_bits(addend);
  const int slice_count = ceil_div(p.dim * sizeof(E), kLanes * 16);
  for_each_layer(p, [&](const Layer& layer) {
    dispatch_access_bytes<E>(address_bits, [&](auto access_bytes) {
      launch(spmm_rows<E, decltype(access_bytes)::value>, dim3(schedule.block_count * slice_count),
             schedule.tasks_per_block * kLanes, layer, schedule, partials, slice_count);
    });
    launch(reduce_long_rows<E>, dim3(schedule.long_block_count, ceil_div(p.dim, kReduceThreads)),
           kReduceThreads, layer, schedule, partials);
  });
}

}  // namespace fastmb::propagate
