// Scratch memory and threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <exception>
#include <memory>
#include <new>
#include <vector>

#include "huge_pages.h"

namespace fastmb {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// An uninitialised array on a cache-line boundary, owned by one call.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size = 0)
      : size_(size), data_(static_cast<T*>(::operator new(size * sizeof(T), kAlignment))) {
    advise_huge_pages(data_.get(), size * sizeof(T));
  }

  static Buffer zeros(int64_t size) {
    Buffer buffer(size);
    buffer.clear();
    return buffer;
  }

  void clear() { std::memset(data_.get(), 0, size_ * sizeof(T)); }
  operator T*() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };
  int64_t size_;
  std::unique_ptr<T, Free> data_;
};

// The worker count at which each worker's part of `flops` outweighs the thread wake-up latency.
inline int choose_worker_count(double flops, int num_threads) {
  return static_cast<int>(std::clamp(flops / 1e6, 1.0, static_cast<double>(num_threads)));
}

// Calls work(0) .. work(num_workers - 1) on torch's thread pool. Results depend on the number of
// workers, never on which threads ran them. An exception is rethrown in the caller.
template <class Work>
void run_workers(int num_workers, Work work) {
  if (num_workers == 1) return work(0);
  std::vector<std::exception_ptr> errors(num_workers);
#pragma omp parallel for schedule(static, 1) num_threads(num_workers)
  for (int worker = 0; worker < num_workers; ++worker) {
    try {
      work(worker);
    } catch (...) {
      errors[worker] = std::current_exception();
    }
  }
  for (const auto& error : errors)
    if (error) std::rethrow_exception(error);
}

// Calls task(0) .. task(task_count - 1), each on whichever worker is free. For tasks that share no
// sums.
template <class Task>
void run_tasks(int num_workers, int64_t task_count, Task task) {
  std::atomic<int64_t> next{0};
  run_workers(std::clamp<int64_t>(task_count, 1, num_workers), [&](int) {
    for (int64_t i; (i = next++) < task_count;) task(i);
  });
}

// As run_tasks, but half of the workers take tasks from the start of the range and half from its
// end, so the halves access mostly disjoint data. `swap_ends` exchanges the halves.
template <class Task>
void run_tasks_from_both_ends(int num_workers, int64_t task_count, bool swap_ends, Task task) {
  std::atomic<int64_t> claimed_count{0}, first{0}, end{task_count};
  run_workers(num_workers, [&](int worker) {
    const bool is_forward = (2 * worker < num_workers) != swap_ends;
    while (claimed_count++ < task_count) task(is_forward ? first++ : --end);
  });
}

}  // namespace fastmb
