// Transparent huge pages for large arrays, which NumPy requests too, but torch does not.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace fastmb {

// Call before the first write to a new array: its page faults and TLB misses then cover 2 MB each,
// not 4 KB. It is only advice, so a failure changes nothing.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t byte_count) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kHugePageBytes = 2 << 20;
  if (!data || byte_count < kHugePageBytes) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data), offset = address % getpagesize();
  madvise(reinterpret_cast<void*>(address - offset), byte_count + offset, MADV_HUGEPAGE);
#endif
}

}  // namespace fastmb
