// A cascade's transform on a GPU, for the users and the items in one launch:
//
//   output = input W + addend,  and in the backward pass also  grad_weight = saved_input' input
//
// There `input` is the output's gradient and W is transposed. A block owns a 64 x 64 tile, either
// of `output` or of one partial sum of grad_weight over a range of rows. It stages both operands in
// shared memory as float, 64 steps of the inner index at a time, and each thread accumulates 8 x 4
// results with float multiply-adds. reduce_partials adds the partial sums in a fixed order.
#pragma once

#include "common.cuh"

namespace fastmb::linear {

constexpr int kTile = 64;
constexpr int kThreadRows = 8, kThreadColumns = 4;
constexpr int kThreads = kTile * kTile / (kThreadRows * kThreadColumns);
constexpr int kReduceGroups = 16;  // warps that share the partial sums of 32 results

struct Problem {
  EmbeddingPair input, weight, addend, saved_input, output, grad_weight;  // weights are float
  float* partials;  // (split_count, dim, dim); split_count is 0 if grad_weight is not computed
  int64_t num_users, num_items;
  int dim, split_count;
  bool transpose_weight;
};

// Which rows each partial sum covers. The users' partial sums come first.
struct Splits {
  int64_t row_count;
  int user_count, count;
};

// Four floats of padding make transposed stores free of bank conflicts.
using Tile = Vector<float, 4>[kTile][kTile / 4 + 1];
using Accumulators = Vector<float, kThreadColumns>[kThreadRows];

// Four adjacent elements as floats, with 0 from `count` on.
template <bool kIsAligned, class E>
__device__ Vector<E, 4> load_vector(const E* address, int count) {
  Vector<E, 4> vector = {};
  if constexpr (kIsAligned) {
    if (count > 0) vector = *reinterpret_cast<const Vector<E, 4>*>(address);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (i < count) vector[i] = address[i];
  }
  return vector;
}

template <bool kIsAligned, class E>
__device__ void store_vector(E* address, int count, const Vector<float, 4>& values) {
  Vector<E, 4> vector;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    vector[i] = E(values[i]);
    if (!kIsAligned && i < count) address[i] = vector[i];
  }
  if (kIsAligned && count > 0) *reinterpret_cast<Vector<E, 4>*>(address) = vector;
}

// A thread's part of a 64 x 64 submatrix, between global and shared memory. Loading both operands
// before storing either keeps all loads in flight together.
template <class E, bool kIsAligned, bool kTranspose>
struct StagedTile {
  // For a transposed store a warp takes 16 rows of 8 columns, and otherwise 2 rows of 64.
  static constexpr int kThreadsPerRow = kTranspose ? kThreads / kTile : kTile / 4;
  static constexpr int kRowStep = kTranspose ? 0 : kThreads / kThreadsPerRow;
  static constexpr int kColumnStep = kTranspose ? 4 * kThreadsPerRow : 0;
  static constexpr int kCount = kTile * kTile / 4 / kThreads;
  const int row = threadIdx.x / kThreadsPerRow, column = threadIdx.x % kThreadsPerRow * 4;
  Vector<E, 4> vectors[kCount];

  __device__ StagedTile(const E* origin, int stride, int row_count, int column_count) {
    const E* address = origin + (row * stride + column);
#pragma unroll
    for (int i = 0; i < kCount; ++i, address += kRowStep * stride + kColumnStep)
      vectors[i] = load_vector<kIsAligned>(
          address, i * kRowStep < row_count - row ? column_count - column - i * kColumnStep : 0);
  }

  __device__ void store(Tile& tile) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Vector<float, 4> values = {
          {float(vectors[i][0]), float(vectors[i][1]), float(vectors[i][2]), float(vectors[i][3])}};
      if constexpr (kTranspose) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          tile[column + i * kColumnStep + j][row / 4][row % 4] = values[j];
      } else {
        tile[row + i * kRowStep][column / 4] = values;
      }
    }
  }
};

__device__ inline int get_thread_row() { return threadIdx.x / (kTile / 4) * kThreadRows; }
__device__ inline int get_thread_column() { return threadIdx.x % (kTile / 4) * kThreadColumns; }

// total += left' right, between barriers that protect the tiles.
__device__ inline void accumulate_product(Accumulators& total, const Tile& left,
                                          const Tile& right) {
  __syncthreads();
#pragma unroll 8
  for (int k = 0; k < kTile; ++k) {
    const Vector<float, 4> columns = right[k][get_thread_column() / 4];
#pragma unroll
    for (int first = 0; first < kThreadRows; first += 4) {
      const Vector<float, 4> rows = left[k][(get_thread_row() + first) / 4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int j = 0; j < 4; ++j) total[first + i][j] += rows[i] * columns[j];
    }
  }
  __syncthreads();
}

template <class E, bool kIsAligned, bool kTransposeWeight>
__device__ void compute_output_tile(const Problem& p, int64_t row_tile, Tile& left, Tile& right) {
  const int64_t user_tile_count = ceil_div(p.num_users, kTile);
  const bool is_item = row_tile >= user_tile_count;
  const int64_t first_row = (is_item ? row_tile - user_tile_count : row_tile) * kTile;
  const int row_count = (is_item ? p.num_items : p.num_users) - first_row;
  const int dim = p.dim, first_column = blockIdx.y * kTile;
  const E* input = select_table<E>(p.input, is_item) + first_row * dim;
  const float* weight = select_table<float>(p.weight, is_item);
  Accumulators total = {};
  for (int k = 0; k < dim; k += kTile) {
    const StagedTile<E, kIsAligned, true> inputs(input + k, dim, row_count, dim - k);
    const int weight_row = kTransposeWeight ? first_column : k;
    const int weight_column = kTransposeWeight ? k : first_column;
    const StagedTile<float, kIsAligned, kTransposeWeight> weights(
        weight + weight_row * dim + weight_column, dim, dim - weight_row, dim - weight_column);
    inputs.store(left);
    weights.store(right);
    accumulate_product(total, left, right);
  }
  const int column = first_column + get_thread_column();
  const int64_t offset = (first_row + get_thread_row()) * dim + column;
  const auto count_columns = [&](int i) {
    return get_thread_row() + i < row_count ? dim - column : 0;
  };
  if (const E* addend = select_table<E>(p.addend, is_item))
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const auto values = load_vector<kIsAligned>(addend + offset + i * dim, count_columns(i));
#pragma unroll
      for (int j = 0; j < 4; ++j) total[i][j] += float(values[j]);
    }
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i)
    store_vector<kIsAligned>(select_table<E>(p.output, is_item) + offset + i * dim,
                             count_columns(i), total[i]);
}

template <class E, bool kIsAligned>
__device__ void compute_partial_tile(const Problem& p, const Splits& splits, Tile& left,
                                     Tile& right) {
  const int dim = p.dim, split = blockIdx.x % splits.count;
  const int first_row = blockIdx.x / splits.count * kTile, first_column = blockIdx.y * kTile;
  const bool is_item = split >= splits.user_count;
  const int64_t begin = (is_item ? split - splits.user_count : split) * splits.row_count;
  const int64_t end = min(begin + splits.row_count, is_item ? p.num_items : p.num_users);
  const E* saved_input = select_table<E>(p.saved_input, is_item) + first_row;
  const E* input = select_table<E>(p.input, is_item) + first_column;
  Accumulators total = {};
  for (int64_t k = begin; k < end; k += kTile) {
    using Staged = StagedTile<E, kIsAligned, false>;
    const Staged saved_inputs(saved_input + k * dim, dim, end - k, dim - first_row);
    const Staged inputs(input + k * dim, dim, end - k, dim - first_column);
    saved_inputs.store(left);
    inputs.store(right);
    accumulate_product(total, left, right);
  }
  const int row = first_row + get_thread_row(), column = first_column + get_thread_column();
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i)
    store_vector<kIsAligned>(p.partials + (int64_t(split) * dim + row + i) * dim + column,
                             row + i < dim ? dim - column : 0, total[i]);
}

// The blocks of the partial sums run longest, so they come first.
template <class E, bool kIsAligned>
__global__ void __launch_bounds__(kThreads, 4) multiply_tiles(Problem p, Splits splits) {
  __shared__ Tile left, right;
  const unsigned partial_block_count = splits.count * gridDim.y;
  if (blockIdx.x < partial_block_count)
    compute_partial_tile<E, kIsAligned>(p, splits, left, right);
  else if (p.transpose_weight)
    compute_output_tile<E, kIsAligned, true>(p, blockIdx.x - partial_block_count, left, right);
  else
    compute_output_tile<E, kIsAligned, false>(p, blockIdx.x - partial_block_count, left, right);
}

// A block owns 32 elements of the users' (blockIdx.y = 0) or the items' grad_weight.
__global__ void __launch_bounds__(kReduceGroups* kWarpSize)
    reduce_partials(Problem p, Splits splits) {
  __shared__ float group_totals[kReduceGroups][kWarpSize];
  const int lane = threadIdx.x % kWarpSize, group = threadIdx.x / kWarpSize;
  const int index = blockIdx.x * kWarpSize + lane, size = p.dim * p.dim;
  const bool is_item = blockIdx.y;
  const int begin = is_item ? splits.user_count : 0;
  const int end = is_item ? splits.count : splits.user_count;
  float total = 0;
  if (index < size)
#pragma unroll 8
    for (int64_t split = begin + group; split < end; split += kReduceGroups)
      total += p.partials[split * size + index];
  group_totals[group][lane] = total;
  __syncthreads();
  if (group > 0 || index >= size) return;
  for (int other = 1; other < kReduceGroups; ++other) total += group_totals[other][lane];
  select_table<float>(p.grad_weight, is_item)[index] = total;
}

template <class E, class Launch>
void launch_linear(const Problem& p, Launch& launch) {
  Splits splits = {};
  if (p.split_count) {
    // Each side rounds its count up, so one split is kept in reserve.
    const int64_t row_count = std::max<int64_t>(p.num_users + p.num_items, 1);
    splits.row_count = ceil_div(row_count, (p.split_count - 1) * kTile) * kTile;
    splits.user_count = ceil_div(p.num_users, splits.row_count);
    splits.count = splits.user_count + ceil_div(p.num_items, splits.row_count);
  }
  uintptr_t address_bits = 0;
  for (const EmbeddingPair& pair : {p.input, p.weight, p.addend, p.saved_input, p.output})
    address_bits |= get_address_bits(pair);
  const bool is_aligned = p.dim % 4 == 0 && address_bits % 16 == 0;
  const int column_tile_count = ceil_div(p.dim, kTile);
  const dim3 grid(splits.count * column_tile_count + ceil_div(p.num_users, kTile) +
                      ceil_div(p.num_items, kTile),
                  column_tile_count);
  launch(is_aligned ? multiply_tiles<E, true> : multiply_tiles<E, false>, grid, kThreads, p,
         splits);
  if (p.split_count)
    launch(reduce_partials, dim3(ceil_div(p.dim * p.dim, kWarpSize), 2), kReduceGroups * kWarpSize,
           p, splits);
}

}  // namespace fastmb::linear
