// One layer of propagation on the CPU: dst = x_weight x + hop_weight A src + addends.
//
// A row's sum stays in registers while its neighbours' rows are gathered, and is written once, by
// the task that owns it (graph.h).
#pragma once

#include "gemm.h"
#include "graph.h"
#include "huge_pages.h"

namespace fastmb::propagate {

// A group of columns, summed in float. T is Vec or, for very narrow rows, float.
template <class T>
struct FloatAccumulator {
  using Element = float;
  static constexpr int kColumns = sizeof(T) / sizeof(float);
  T total{};

  FASTMB_INLINE void add(float weight, const float* src) {
    total = mul_add(weight - T{}, load<T>(src), total);
  }
  FASTMB_INLINE void multiply(float scale) { total *= scale; }
  FASTMB_INLINE void write(float* dst) const { store(dst, total); }
};

// A bfloat16 is a float's high half, so a 32-bit lane widens into two with no shuffle.
struct BFloat16Accumulator {
  using Element = uint16_t;
  using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
  static constexpr int kColumns = 2 * kLanes;
  Vec even{}, odd{};

  FASTMB_INLINE void add(float weight, const uint16_t* src) {
    const Bits packed = load<Bits>(src);
    even = mul_add(splat(weight), Vec(packed << 16), even);
    odd = mul_add(splat(weight), Vec(packed & 0xffff0000), odd);
  }
  FASTMB_INLINE void multiply(float scale) { even *= scale, odd *= scale; }
  FASTMB_INLINE void write(uint16_t* dst) const {
    const auto round_to_bfloat16 = [](Vec x) {
      return (Bits(x) + 0x7fff + (Bits(x) >> 16 & 1)) >> 16;
    };
    const Bits packed = round_to_bfloat16(even) | round_to_bfloat16(odd) << 16;
    std::memcpy(dst, &packed, sizeof packed);
  }
};

// The columns from `first`, as Count groups. The last may overlap the one before, which covers any
// width without masks.
template <class Accumulator, int Count>
void spmm_columns(const Layer& layer, const Partition partition, int64_t first) {
  using Element = typename Accumulator::Element;
  constexpr int kStep = Accumulator::kColumns;
  const int64_t dim = layer.dim, last = std::min<int64_t>((Count - 1) * kStep, dim - kStep - first);
  const auto column = [last](int j) { return j == Count - 1 ? last : j * kStep; };
  const NeighborRows<Element, Count * kStep> neighbors(
      partition, partition.select_neighbor_table<Element>(layer.src) + first, dim);
  const float* values = layer.graph.values;

  for (int64_t row = partition.begin; row < partition.end; ++row) {
    Accumulator sums[Count];
    const auto add_row = [&](float weight, const Element* src) FASTMB_LAMBDA {
      FASTMB_UNROLL
      for (int j = 0; j < Count; ++j) sums[j].add(weight, src + column(j));
    };
    const auto get_row = [&](const EmbeddingPair& pair) FASTMB_LAMBDA {
      return partition.select_table<Element>(pair) + row * dim + first;
    };
    const auto [begin, end] = partition.get_entries(row);
    for (int64_t entry = begin; entry < end; ++entry)
      add_row(values[entry], neighbors.get_row(entry));
    FASTMB_UNROLL
    for (int j = 0; j < Count; ++j) sums[j].multiply(layer.hop_weight);
    if (layer.x_weight != 0) add_row(layer.x_weight, get_row(layer.x));
    for (int i = 0; i < layer.addends.count; ++i) add_row(1.f, get_row(layer.addends.tables[i]));
    Element* dst = get_row(layer.dst);
    FASTMB_UNROLL
    for (int j = 0; j < Count; ++j) sums[j].write(dst + column(j));
  }
}

template <class Accumulator, int MaxCount>
void spmm_rows(const Layer& layer, const Partition& partition) {
  constexpr int kStep = Accumulator::kColumns;
  for_each_block<MaxCount>(ceil_div(layer.dim, kStep), [&](int64_t first, auto count) {
    spmm_columns<Accumulator, count()>(layer, partition, first * kStep);
  });
}

inline void run(const Problem& p, int num_threads) {
  // fastmb/ops sends bfloat16 only at 32 columns or more, and never float16.
  const auto run_rows = p.dtype == DType::kBFloat16 ? spmm_rows<BFloat16Accumulator, 4>
                        : p.dim < kLanes            ? spmm_rows<FloatAccumulator<float>, 8>
                                                    : spmm_rows<FloatAccumulator<Vec>, 8>;
  const int64_t row_bytes = p.dim * (p.dtype == DType::kBFloat16 ? 2 : 4);
  for (const EmbeddingPair& tables : {p.output, p.scratch}) {
    advise_huge_pages(tables.users, p.graph.num_users * row_bytes);
    advise_huge_pages(tables.items, p.graph.num_items * row_bytes);
  }
  // A worker alternates between user and item rows, so it gathers the rows that it just wrote.
  // Where cores share no cache, that keeps those rows off the interconnect.
  bool swap_sides = p.layer_weights.size() % 2;
  for_each_layer(p, [&](const Layer& layer) {
    const auto visit = [&](const Partition& partition) { run_rows(layer, partition); };
    for_each_partition(p.graph, 8. * p.dim, num_threads, visit, swap_sides);
    swap_sides = !swap_sides;
  });
}

}  // namespace fastmb::propagate
