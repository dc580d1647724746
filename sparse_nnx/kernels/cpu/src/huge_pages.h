// Huge pages for tables, and for large results.
#ifndef SPARSE_NNX_HUGE_PAGES_H_
#define SPARSE_NNX_HUGE_PAGES_H_

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace sparse_nnx {

constexpr uintptr_t kHugePage = 2 << 20;

// Gives Linux some advice on the huge pages that lie wholly inside a buffer.
inline void Advise([[maybe_unused]] const void* data, [[maybe_unused]] size_t bytes, [[maybe_unused]] int advice) {
#if defined(__linux__)
  static const bool enabled = [] {
    const char* setting = std::getenv("SPARSE_NNX_HUGE_PAGES");
    return setting == nullptr || std::strcmp(setting, "0") != 0;
  }();
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (address + kHugePage - 1) & ~(kHugePage - 1);
  if (enabled) madvise(reinterpret_cast<void*>(first), ((address + bytes) & ~(kHugePage - 1)) - first, advice);
#endif
}

// malloc may map a large buffer anew for each call, and a fault for each 4 KiB of it would take
// longer than the kernel that fills it.
inline void WillFill(void* data, size_t bytes) {
  constexpr int kPreferHugePages = 14;  // MADV_HUGEPAGE.
  if (bytes >= 2 * kHugePage) Advise(data, bytes, kPreferHugePages);
}

// With 4 KiB pages nearly every row of a large table misses the TLB. This asks Linux, once for
// each buffer, to move it to huge pages. The contents stay as they are, and failure is harmless.
inline void UseHugePages(const void* data, size_t bytes) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1; older headers lack the name.
  constexpr size_t kRemembered = 1024, kCallsBetween = 1024;
  if (bytes < 4 * kHugePage) return;
  // An address can be reused for another buffer, so a known one is asked for again now and then.
  struct Known {
    const void* data;
    size_t bytes;
    uint64_t calls;
  };
  static std::mutex mutex;
  static std::vector<Known> known;
  {
    std::lock_guard<std::mutex> lock(mutex);
    auto it = std::find_if(known.begin(), known.end(),
                           [&](const Known& k) { return k.data == data && k.bytes == bytes; });
    if (it == known.end()) {
      if (known.size() == kRemembered) known.clear();
      it = known.insert(known.end(), {data, bytes, 0});
    }
    if (it->calls++ % kCallsBetween != 0) return;
  }
  Advise(data, bytes, kCollapse);
}

}  // namespace sparse_nnx

#endif  // SPARSE_NNX_HUGE_PAGES_H_
