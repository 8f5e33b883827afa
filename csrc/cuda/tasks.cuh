// The division of a graph's rows among threads, as fastmb/ops/graph_tasks.py builds it.
//
// A task is a segment of one row, and belongs to a group of kLanes threads. Each row has a power of
// two of segments, and rows are sorted by decreasing segment count. So a row's tasks start at a
// multiple of their count: they lie within one warp, fill whole warps of one block, or fill whole
// blocks. Rows of the last kind are called long.
#pragma once

#include "common.cuh"

namespace fastmb::propagate {

constexpr int kLanes = 8;
constexpr int kMaxBlockThreads = 1024;

struct alignas(16) Task {
  int64_t begin;  // the first entry
  int32_t row;    // among the users or among the items; -1 in the tasks that pad the last block
  uint16_t length;
  uint8_t log2_segment_count;
  bool is_item;

  __device__ int get_segment_count() const { return 1 << log2_segment_count; }
};

struct Schedule {
  const Task* tasks;  // block_count x tasks_per_block
  // For each block of a long row: the row's block count if it is the row's first block, else 0.
  const int32_t* long_blocks;
  int block_count, tasks_per_block, long_block_count;
};

__device__ inline int64_t get_task_index(unsigned block) {
  return (uint64_t(block) * blockDim.x + threadIdx.x) / kLanes;
}

}  // namespace fastmb::propagate
