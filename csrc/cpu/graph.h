// How the CPU graph kernels traverse a graph: the division of its rows into tasks, and the checked,
// prefetched gather of a row's neighbours.
//
// Tasks have equal cost in entries. One task owns each row and visits its entries in order, so no
// result depends on the number of threads.
#pragma once

#include <stdexcept>

#include "../propagate.h"
#include "runtime.h"
#include "simd.h"

namespace fastmb::propagate {

constexpr int64_t kRowCost = 3;               // reading and writing a row, in entries
constexpr int64_t kBytesInFlight = 4 * 1024;  // prefetched but not yet used
constexpr int64_t kCachedBytes = 512 * 1024;  // a table this small stays in L2

struct EntryRange {
  int64_t begin, end;
};

// Consecutive rows of the users or of the items, numbered within that side.
struct Partition {
  const Graph& graph;
  bool is_item;
  int64_t begin, end;

  int64_t get_neighbor_count() const { return is_item ? graph.num_users : graph.num_items; }

  template <class T>
  T* select_table(const EmbeddingPair& pair) const {
    return static_cast<T*>(is_item ? pair.items : pair.users);
  }

  template <class T>
  T* select_neighbor_table(const EmbeddingPair& pair) const {
    return static_cast<T*>(is_item ? pair.users : pair.items);
  }

  // The entries of `row_count` rows from `row`.
  FASTMB_INLINE EntryRange get_entries(int64_t row, int64_t row_count = 1) const {
    const int64_t* indptr = graph.indptr + (is_item ? graph.num_users : 0) + row;
    if (indptr[0] < 0 || indptr[0] > indptr[row_count] || indptr[row_count] > graph.num_entries)
      throw std::invalid_argument("graph has a malformed row pointer");
    return {indptr[0], indptr[row_count]};
  }
};

FASTMB_INLINE int64_t check_index(int32_t index, int64_t size) {
  if (uint32_t(index) >= size) throw std::out_of_range("graph has an index out of range");
  return uint32_t(index);
}

// Finds the neighbours' rows in a table, of which the caller reads kColumns elements from `table`.
template <class Element, int kColumns>
class NeighborRows {
 public:
  NeighborRows(const Partition& partition, const Element* table, int64_t dim)
      : indices_(partition.graph.indices),
        table_(table),
        dim_(dim),
        row_count_(partition.get_neighbor_count()),
        prefetch_end_(row_count_ * kBytes > kCachedBytes
                          ? partition.graph.num_entries - kPrefetchDistance
                          : 0) {}

  FASTMB_INLINE const Element* get_row(int64_t entry) const {
    if (entry < prefetch_end_) {
      const auto address = reinterpret_cast<uintptr_t>(table_) +
                           sizeof(Element) * dim_ * uint32_t(indices_[entry + kPrefetchDistance]);
      FASTMB_UNROLL
      for (int byte = 0; byte < kBytes; byte += 64)
        __builtin_prefetch(reinterpret_cast<const void*>(address + byte));
    }
    return table_ + check_index(indices_[entry], row_count_) * dim_;
  }

 private:
  static constexpr int64_t kBytes = kColumns * sizeof(Element);
  static constexpr int64_t kPrefetchDistance = std::min<int64_t>(64, kBytesInFlight / kBytes);
  const int32_t* indices_;
  const Element* table_;
  int64_t dim_, row_count_, prefetch_end_;
};

// The first row whose preceding rows have a total cost of at least `cost`.
inline int64_t find_row_by_cost(const Graph& graph, int64_t cost) {
  int64_t low = 0, high = graph.num_users + graph.num_items;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (graph.indptr[middle] < cost - kRowCost * middle)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

// Calls visit(partition) in parallel, for partitions that cover each row once. The first half of
// the workers starts on the users and the second on the items, or the reverse if `swap_sides`.
template <class Visit>
void for_each_partition(const Graph& graph, double flops_per_entry, int num_threads, Visit visit,
                        bool swap_sides = false) {
  const int64_t num_users = graph.num_users, row_count = num_users + graph.num_items;
  const int64_t cost = graph.num_entries + kRowCost * row_count;
  const int num_workers = choose_worker_count(flops_per_entry * cost, num_threads);
  const int task_count = num_workers == 1 ? 1 : 16 * num_workers;
  std::vector<int64_t> boundaries(task_count + 1, row_count);
  boundaries[0] = 0;
  for (int i = 1; i < task_count; ++i)
    boundaries[i] = std::max(boundaries[i - 1], find_row_by_cost(graph, cost * i / task_count));
  run_tasks_from_both_ends(num_workers, task_count, swap_sides, [&](int64_t i) {
    const int64_t begin = boundaries[i], end = boundaries[i + 1];
    if (begin < num_users) visit(Partition{graph, false, begin, std::min(end, num_users)});
    if (end > num_users)
      visit(Partition{graph, true, std::max<int64_t>(begin - num_users, 0), end - num_users});
  });
}

// Calls visit(partition, row, entries) for each row, for kernels with a few flops per entry.
template <class Visit>
void for_each_row(const Graph& graph, int num_threads, Visit visit) {
  for_each_partition(graph, 32, num_threads, [&](const Partition& partition) {
    for (int64_t row = partition.begin; row < partition.end; ++row)
      visit(partition, row, partition.get_entries(row));
  });
}

}  // namespace fastmb::propagate
