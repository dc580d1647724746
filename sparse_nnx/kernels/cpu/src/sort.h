// Sorts a step's entries by row: one parallel pass into ranges of rows, then a radix sort of each
// range in cache. Both are stable, so a row's gradients are added in the order given, on any
// number of threads.
#ifndef SPARSE_NNX_SORT_H_
#define SPARSE_NNX_SORT_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>
#include <vector>

#include "kernels.h"
#include "buffers.h"
#include "team.h"

namespace sparse_nnx {

// Bags [first, last) of a group.
struct Slice {
  const Group* group;
  int64_t first, last;
};

// Cuts the groups into slices of about `grain` entries.
inline std::vector<Slice> Slices(const std::vector<Group>& groups, int64_t grain) {
  std::vector<Slice> slices;
  for (const Group& group : groups) {
    const int64_t bags = std::max<int64_t>(1, grain * group.count / std::max<int64_t>(1, group.size));
    for (int64_t first = 0; first < group.count; first += bags) {
      slices.push_back({&group, first, std::min(first + bags, group.count)});
    }
  }
  return slices;
}

// The position of the first entry of a bag.
inline int64_t StartOf(const Group& group, int64_t bag) {
  if (group.bags == nullptr) return bag * group.length;
  return std::lower_bound(group.bags, group.bags + group.size, bag) - group.bags;
}

inline int64_t TotalSize(const std::vector<Group>& groups) {
  int64_t size = 0;
  for (const Group& group : groups) size += group.size;
  return size;
}

inline int BitWidth(uint32_t x) { return x == 0 ? 0 : 32 - __builtin_clz(x); }

class Sorter {
 public:
  explicit Sorter(const std::vector<Group>& groups)
      : groups_(groups), size_(TotalSize(groups)), scratch_(size_) {}

  // Moves the entries into ranges. False, with nothing moved, if a row is not in [-1, rows).
  bool Partition(Team& team, int64_t rows, int64_t padded_width) {
    const std::vector<Slice> slices = Slices(groups_, std::max<int64_t>(8192, size_ / 64));
    const int shift = std::max(0, BitWidth(static_cast<uint32_t>(rows - 1)) - kBinBits);
    std::vector<uint32_t> counts(slices.size() * kBins);
    std::atomic<bool> valid{true};
    team.Run(slices.size(), [&](int64_t i) {
      const Group& group = *slices[i].group;
      uint32_t* count = &counts[i * kBins];
      const int64_t end = StartOf(group, slices[i].last);
      for (int64_t e = StartOf(group, slices[i].first); e < end; ++e) {
        const uint32_t row = group.rows[e];
        if (row < rows) {
          ++count[row >> shift];
        } else if (group.rows[e] != -1) {
          valid = false;
        }
      }
    });
    if (!valid) return false;
    std::vector<int64_t> cursors = PlanRanges(counts, slices.size(), shift);
    team.Run(slices.size(), [&](int64_t i) {
      Distribute(slices[i], shift, padded_width, cursors.data() + i * ranges());
    });
    return true;
  }

  int64_t ranges() const { return starts_.size() - 1; }
  int64_t size(int64_t range) const { return starts_[range + 1] - starts_[range]; }

  // Sorts one range in place, and returns its entries.
  const Entry* Sort(int64_t range) const {
    static thread_local std::vector<Entry> spare;  // It stays in this core's cache.
    const int64_t n = size(range);
    Entry* const entries = scratch_.data() + starts_[range];
    if (static_cast<int64_t>(spare.size()) < n) spare.resize(n);
    const uint32_t low = lows_[range];
    const int bits = BitWidth(lows_[range + 1] - 1 - low);
    const int passes = bits <= 2 * kDigitBits ? 2 : 4, digit = (bits + passes - 1) / passes;
    for (int shift = 0; shift < bits; shift += 2 * digit) {
      SortByTwoDigits(entries, spare.data(), n, low, shift, digit);
    }
    return entries;
  }

 private:
  static constexpr int kBinBits = 10, kBins = 1 << kBinBits, kDigitBits = 11;

  static void SortByTwoDigits(Entry* entries, Entry* spare, int64_t n, uint32_t low, int shift, int digit) {
    const uint32_t mask = (1u << digit) - 1;
    auto first = [=](const Entry& e) { return ((e.row - low) >> shift) & mask; };
    auto second = [=](const Entry& e) { return ((e.row - low) >> (shift + digit)) & mask; };
    uint32_t next[2][1 << kDigitBits];
    for (uint32_t* each : next) std::fill_n(each, mask + 1, 0);
    for (int64_t i = 0; i < n; ++i) ++next[0][first(entries[i])], ++next[1][second(entries[i])];
    for (uint32_t* each : next) {
      for (uint32_t d = 0, sum = 0; d <= mask; ++d) sum += std::exchange(each[d], sum);
    }
    for (int64_t i = 0; i < n; ++i) spare[next[0][first(entries[i])]++] = entries[i];
    for (int64_t i = 0; i < n; ++i) entries[next[1][second(spare[i])]++] = spare[i];
  }

  // Joins neighbouring bins into ranges of similar size. Returns where each slice writes in each.
  std::vector<int64_t> PlanRanges(const std::vector<uint32_t>& counts, size_t slices, int shift) {
    const int64_t target = std::max(std::clamp<int64_t>(size_ / 16, 256, 2048), size_ / 128);
    std::vector<int64_t> totals(kBins);
    for (size_t i = 0; i < slices; ++i) {
      for (int bin = 0; bin < kBins; ++bin) totals[bin] += counts[i * kBins + bin];
    }
    starts_ = {0};
    lows_ = {0};
    int64_t position = 0;
    for (int bin = 0; bin < kBins; position += totals[bin++]) {
      const int64_t filled = position - starts_.back();
      if (filled > 0 && totals[bin] > 0 && filled + totals[bin] > target) {
        starts_.push_back(position);
        lows_.push_back(static_cast<uint32_t>(bin) << shift);
      }
      range_of_bin_[bin] = static_cast<uint16_t>(starts_.size() - 1);
    }
    starts_.push_back(position);
    lows_.push_back(static_cast<uint32_t>(kBins) << shift);
    std::vector<int64_t> cursors(slices * ranges()), next = starts_;
    for (size_t i = 0; i < slices; ++i) {
      std::copy_n(next.begin(), ranges(), cursors.begin() + i * ranges());
      for (int bin = 0; bin < kBins; ++bin) next[range_of_bin_[bin]] += counts[i * kBins + bin];
    }
    return cursors;
  }

  void Distribute(const Slice& slice, int shift, int64_t padded_width, const int64_t* cursors) const {
    const Group group = *slice.group;
    Entry* next[kBins];
    for (int64_t r = 0; r < ranges(); ++r) next[r] = scratch_.data() + cursors[r];
    const int64_t end = StartOf(group, slice.last);
    int64_t bag = slice.first, left = group.length;
    for (int64_t e = StartOf(group, slice.first); e < end; ++e) {
      if (group.bags != nullptr) {
        bag = group.bags[e];
      } else if (left-- == 0) {
        ++bag, left = group.length - 1;
      }
      if (group.rows[e] < 0) continue;
      const uint32_t row = group.rows[e];
      const float weight = group.weights != nullptr ? group.weights[e] : 1.0f;
      *next[range_of_bin_[row >> shift]]++ = {row, weight, group.values + bag * padded_width};
    }
  }

  const std::vector<Group>& groups_;
  const int64_t size_;
  Scratch scratch_;
  std::vector<int64_t> starts_;  // Each range's first entry, then the end.
  std::vector<uint32_t> lows_;   // Each range's least possible row, then a bound on all.
  uint16_t range_of_bin_[kBins];
};

}  // namespace sparse_nnx

#endif  // SPARSE_NNX_SORT_H_
