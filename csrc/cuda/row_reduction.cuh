// Kernels over one float per entry: a sum or a maximum per row, and a function of each entry.
//
// A group of threads owns one task (tasks.cuh) and strides over its entries. A reduction writes a
// total per task; then the group of a row's first segment combines those and owns the row's total.
// The order is fixed, and there are no atomics.
#pragma once

#include "tasks.cuh"

namespace fastmb::propagate {

// One float per node.
struct RowValues {
  EmbeddingPair tables;

  __device__ float& operator[](const Task& task) const {
    return select_table<float>(tables, task.is_item)[task.row];
  }
};

struct ReductionScratch {
  float* task_totals;  // one per task
  RowValues row_totals;
};

struct Sum {
  static constexpr float kIdentity = 0;
  template <class T>
  __device__ static T combine(T a, T b) {
    return a + b;
  }
  __device__ static float finish(float total) { return total; }
};

template <class Reduction>
__device__ float reduce_lanes(float value) {
  for (int distance = 1; distance < kLanes; distance *= 2)
    value = Reduction::combine(value, __shfl_xor_sync(kFullWarp, value, distance));
  return value;
}

template <class Reduction, class GetTerm>
__global__ void __launch_bounds__(kMaxBlockThreads)
    reduce_tasks(GetTerm get_term, Schedule schedule, float* task_totals) {
  const int64_t task_index = get_task_index(blockIdx.x);
  const Task task = schedule.tasks[task_index];
  float total = Reduction::kIdentity;
#pragma unroll 4
  for (int i = threadIdx.x % kLanes; i < task.length; i += kLanes)
    total = Reduction::combine(total, get_term(task, task.begin + i));
  total = reduce_lanes<Reduction>(total);
  if (threadIdx.x % kLanes == 0) task_totals[task_index] = total;
}

template <class Reduction>
__global__ void __launch_bounds__(kMaxBlockThreads)
    reduce_rows(Schedule schedule, ReductionScratch scratch) {
  const int64_t task_index = get_task_index(blockIdx.x);
  const Task task = schedule.tasks[task_index];
  const bool is_first_segment = task.row >= 0 && (task_index & (task.get_segment_count() - 1)) == 0;
  // A long row has thousands of similar terms, whose rounding errors add up.
  double lane_total = Reduction::kIdentity;
  if (is_first_segment)
#pragma unroll 8
    for (int i = threadIdx.x % kLanes; i < task.get_segment_count(); i += kLanes)
      lane_total = Reduction::combine(lane_total, double(scratch.task_totals[task_index + i]));
  const float total = reduce_lanes<Reduction>(lane_total);
  if (is_first_segment && threadIdx.x % kLanes == 0)
    scratch.row_totals[task] = Reduction::finish(total);
}

template <class GetValue>
__global__ void __launch_bounds__(kMaxBlockThreads)
    map_entries(GetValue get_value, Schedule schedule, float* __restrict__ output) {
  const Task task = schedule.tasks[get_task_index(blockIdx.x)];
#pragma unroll 4
  for (int i = threadIdx.x % kLanes; i < task.length; i += kLanes)
    output[task.begin + i] = get_value(task, task.begin + i);
}

// scratch.row_totals[row] = finish(the reduction of get_term(task, entry) over the row's entries).
template <class Reduction, class GetTerm, class Launch>
void launch_reduction(GetTerm get_term, const Schedule& schedule, const ReductionScratch& scratch,
                      Launch& launch) {
  const int block_threads = schedule.tasks_per_block * kLanes;
  launch(reduce_tasks<Reduction, GetTerm>, dim3(schedule.block_count), block_threads, get_term,
         schedule, scratch.task_totals);
  launch(reduce_rows<Reduction>, dim3(schedule.block_count), block_threads, schedule, scratch);
}

// output[entry] = get_value(task, entry). get_value must not read `output`.
template <class GetValue, class Launch>
void launch_map(GetValue get_value, const Schedule& schedule, float* output, Launch& launch) {
  launch(map_entries<GetValue>, dim3(schedule.block_count), schedule.tasks_per_block * kLanes,
         get_value, schedule, output);
}

}  // namespace fastmb::propagate
