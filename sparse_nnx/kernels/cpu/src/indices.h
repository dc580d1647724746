// Small operations on arrays of integers. XLA takes several kernels for each, which are slow to
// compile and to run.
#ifndef SPARSE_NNX_INDICES_H_
#define SPARSE_NNX_INDICES_H_

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "kernels.h"

namespace sparse_nnx {

// A stable radix sort of `order` by `key[order[i]]`. It skips the digits that all keys share.
inline void SortByKey(const uint32_t* key, int32_t* order, int64_t count) {
  constexpr int kMostBits = 11;
  struct Pair {
    uint32_t key;
    int32_t position;
  };
  static thread_local std::vector<Pair> memory;
  Pair *from = AtLeast(memory, 2 * count), *to = from + count;
  uint32_t differing = 0;
  for (int64_t i = 0; i < count; ++i) from[i] = {key[order[i]], order[i]}, differing |= key[i] ^ key[0];
  const int bits = count < 4096 ? 8 : kMostBits;
  const uint32_t mask = (1u << bits) - 1;
  for (int shift = 0; shift < 32; shift += bits) {
    if ((differing >> shift & mask) == 0) continue;
    uint32_t next[1 << kMostBits];
    std::fill_n(next, mask + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++next[from[i].key >> shift & mask];
    for (uint32_t digit = 0, sum = 0; digit <= mask; ++digit) sum += std::exchange(next[digit], sum);
    for (int64_t i = 0; i < count; ++i) to[next[from[i].key >> shift & mask]++] = from[i];
    std::swap(from, to);
  }
  for (int64_t i = 0; i < count; ++i) order[i] = from[i].position;
}

// The order that sorts by several keys, of which the first is the most significant.
inline void SortByKeys(const std::vector<const uint32_t*>& keys, int32_t* order, int64_t count) {
  std::iota(order, order + count, 0);
  for (auto key = keys.rbegin(); key != keys.rend(); ++key) SortByKey(*key, order, count);
}

// Writes the positions of the flags that are set, and then zeros. Returns how many are set.
inline int32_t PositionsOf(const bool* flags, int32_t* positions, int64_t count) {
  int64_t found = 0;
  for (int64_t i = 0; i < count; ++i) positions[found] = static_cast<int32_t>(i), found += flags[i];
  std::fill(positions + found, positions + count, 0);
  return static_cast<int32_t>(found);
}

// How many of some rising numbers are at most `x`. The search has no branch to mispredict.
inline int32_t CountUpTo(const int32_t* rising, int64_t size, int32_t x) {
  if (size == 0) return 0;
  int64_t first = 0;
  for (; size > 1; size -= size / 2) first += rising[first + size / 2] <= x ? size / 2 : 0;
  return static_cast<int32_t>(first + (rising[first] <= x));
}

}  // namespace sparse_nnx

#endif  // SPARSE_NNX_INDICES_H_
