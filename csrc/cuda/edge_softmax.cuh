// The softmax of each row's entries, and the row sums that its derivative needs:
//
//   output[entry] = exp(input[entry] - maximum[row]) / (the row's sum of those, unless that is 0)
//
// row_reduction.cuh has the kernels: two reductions, then one pass that writes the output.
#pragma once

#include <cfloat>

#include "row_reduction.cuh"

namespace fastmb::propagate {

// It skips NaN, which reaches the output through the exponential.
struct Maximum {
  static constexpr float kIdentity = -FLT_MAX;  // finite, so a row of -inf gives 0
  template <class T>
  __device__ static T combine(T a, T b) {
    return b > a ? b : a;
  }
  __device__ static float finish(float maximum) { return maximum; }
};

struct InverseSum : Sum {
  __device__ static float finish(float total) { return total == 0 ? 0 : 1 / total; }
};

struct EntryValue {
  const float* values;

  __device__ float operator()(const Task&, int64_t entry) const { return values[entry]; }
};

struct RowValue {
  RowValues values;

  __device__ float operator()(const Task& task, int64_t) const { return values[task]; }
};

struct Exponential {
  const float* input;
  RowValues maxima;

  __device__ float operator()(const Task& task, int64_t entry) const {
    return expf(input[entry] - maxima[task]);
  }
};

struct Probability {
  Exponential get_exponential;
  RowValues scales;

  __device__ float operator()(const Task& task, int64_t entry) const {
    return get_exponential(task, entry) * scales[task];
  }
};

template <class Launch>
void launch_edge_softmax(const float* input, float* output, const Schedule& schedule,
                         const ReductionScratch& maxima, const ReductionScratch& scales,
                         Launch& launch) {
  const Exponential get_exponential{input, maxima.row_totals};
  launch_reduction<Maximum>(EntryValue{input}, schedule, maxima, launch);
  launch_reduction<InverseSum>(get_exponential, schedule, scales, launch);
  launch_map(Probability{get_exponential, scales.row_totals}, schedule, output, launch);
}

// output[entry] = the sum of `input` over the entry's row.
template <class Launch>
void launch_row_sums(const float* input, float* output, const Schedule& schedule,
                     const ReductionScratch& sums, Launch& launch) {
  launch_reduction<Sum>(EntryValue{input}, schedule, sums, launch);
  launch_map(RowValue{sums.row_totals}, schedule, output, launch);
}

}  // namespace fastmb::propagate
