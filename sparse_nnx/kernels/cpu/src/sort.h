// Sorts a step's entries by row: one parallel pass into ranges of rows, then a radix sort of each
// range in cache. Both are stable, so a row's gradients are added in the order given, on any
// number of threads.
#ifndef SPARSE_NNX_SORT_H_
#define SPARSE_NNX_SORT_H_

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "kernels.h"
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

inline int64_t TotalSize(const std::vector<Group>& groups) {
  int64_t size = 0;
  for (const Group& group : groups) size += group.size;
  return size;
}

inline int BitWidth(uint32_t x) { return x == 0 ? 0 : 32 - __builtin_clz(x); }

// Numbers the bags of all groups. Each group starts a new block of 2^shift numbers, so that a small
// table leads from a number to its gradient.
struct BagNumbers {
  explicit BagNumbers(const std::vector<Group>& groups) {
    int64_t total = 0;
    for (const Group& group : groups) total += group.count;
    if (total > 1 << 30) throw std::invalid_argument("a step has more than 2^30 bags. Split the batch");
    shift = BitWidth(total / groups.size());
    firsts = {0};
    for (const Group& group : groups) firsts.push_back(firsts.back() + (((group.count >> shift) + 1) << shift));
  }

  std::vector<const char*> Blocks(const std::vector<Group>& groups, int64_t row_bytes) const {
    std::vector<const char*> blocks;
    for (const Group& group : groups) {
      for (int64_t bag = 0; bag <= group.count; bag += int64_t{1} << shift) blocks.push_back(group.values + bag * row_bytes);
    }
    return blocks;
  }

  int shift;
  std::vector<int64_t> firsts;  // Of each group.
};

// Cuts sorted entries into shares of similar size, each of whole rows. They depend on the entries
// alone, so neither do sums over them on the number of threads.
inline std::vector<Sorted> Shares(const Sorted& all) {
  const int64_t target = std::max(std::clamp<int64_t>(all.size / 16, 256, 2048), all.size / 128);
  std::vector<Sorted> shares;
  for (int64_t first = 0, last; first < all.size; first = last) {
    const uint32_t row = all.entries[std::min(first + target, all.size) - 1].row;
    auto is_within = [&](const Entry& e) { return e.row <= row; };
    last = std::partition_point(all.entries + first, all.entries + all.size, is_within) - all.entries;
    shares.push_back(all.Part(first, last));
  }
  return shares;
}

class Sorter {
 public:
  // There is room for every entry in `entries` and, unless it is null, in `weights`.
  Sorter(const std::vector<Group>& groups, Entry* entries, float* weights)
      : groups_(groups), numbers_(groups), entries_(entries), weights_(weights) {}

  // Returns how many entries there are without the padding.
  int64_t Sort(Team& team) {
    const int64_t size = TotalSize(groups_);
    uint32_t rows = 1;
    for (const Group& group : groups_) rows = std::max(rows, group.first_row + group.limit);
    shift_ = std::max(0, BitWidth(rows - 1) - kBinBits);
    // A task takes several slices where groups are small, since each task has its own counts.
    const int64_t grain = std::max<int64_t>(8192, size / 64);
    const std::vector<Slice> slices = Slices(groups_, grain);
    std::vector<size_t> tasks = {0};
    int64_t taken = 0;
    for (size_t i = 0; i < slices.size(); ++i) {
      taken += slices[i].group->StartOf(slices[i].last) - slices[i].group->StartOf(slices[i].first);
      if (2 * taken >= grain || i + 1 == slices.size()) tasks.push_back(i + 1), taken = 0;
    }
    const size_t count = tasks.size() - 1;
    std::vector<uint32_t> counts(count * kBins);
    team.Run(count, [&](int64_t task) {
      for (size_t i = tasks[task]; i < tasks[task + 1]; ++i) Count(slices[i], &counts[task * kBins]);
    });
    const std::vector<uint32_t> cursors = PlanRanges(counts, count, size);
    team.Run(count, [&](int64_t task) {
      uint32_t next[kBins];
      std::copy_n(cursors.data() + task * ranges(), ranges(), next);
      for (size_t i = tasks[task]; i < tasks[task + 1]; ++i) {
        weights_ ? Distribute<true>(slices[i], next) : Distribute<false>(slices[i], next);
      }
    });
    team.Run(ranges(), [&](int64_t range) { weights_ ? SortRange<true>(range) : SortRange<false>(range); });
    return starts_.back();
  }

 private:
  static constexpr int kBinBits = 10, kBins = 1 << kBinBits, kDigitBits = 11;
  // The places of this many entries are taken before any is moved. Where rows repeat, a processor
  // holds each read of a cursor until it knows where all earlier writes go, so that one loop for
  // both would run an entry at a time.
  static constexpr int64_t kChunk = 256;

  int64_t ranges() const { return starts_.size() - 1; }

  // Lists the entries of a chunk that are rows, counted from `first`, and returns how many there are.
  // Padding may come at random, so no loop here has a branch on it.
  static int64_t ValidIn(const Group& group, int64_t first, int64_t last, uint32_t* __restrict kept) {
    const uint32_t* const ids = reinterpret_cast<const uint32_t*>(group.ids) + first;
    const uint32_t size = last - first;
    uint32_t others = 0, n = 0;
    for (uint32_t i = 0; i < size; ++i) kept[i] = i, others |= ids[i] >= group.limit;
    if (others == 0) return size;
    for (uint32_t i = 0; i < size; ++i) kept[n] = i, n += ids[i] < group.limit;
    return n;
  }

  // Writes the bag of each entry of a chunk. `bag` is that of the entry before it, or any earlier one.
  static void BagsIn(const Group& group, int64_t first, int64_t last, int64_t bag, uint32_t* __restrict bags) {
    const int64_t size = last - first;
    if (group.offsets == nullptr && group.length == 1) return std::iota(bags, bags + size, static_cast<uint32_t>(first));
    while (group.StartOf(bag + 1) <= first) ++bag;
    std::fill_n(bags, size, 0);
    bags[0] = bag;
    for (int64_t start; (start = group.StartOf(++bag)) < last;) bags[start - first] = bag;
    uint32_t latest = 0;
    for (int64_t i = 0; i < size; ++i) bags[i] = latest = std::max(latest, bags[i]);
  }

  void Count(const Slice& slice, uint32_t* count) const {
    const Group group = *slice.group;
    const int shift = shift_;
    for (int64_t first = group.StartOf(slice.first), end = group.StartOf(slice.last); first < end; first += kChunk) {
      uint32_t kept[kChunk];
      const int64_t n = ValidIn(group, first, std::min(first + kChunk, end), kept);
      for (int64_t i = 0; i < n; ++i) ++count[(group.first_row + group.ids[first + kept[i]]) >> shift];
    }
  }

  // Joins neighbouring bins into ranges of similar size. Returns where each task writes in each.
  std::vector<uint32_t> PlanRanges(const std::vector<uint32_t>& counts, size_t tasks, int64_t size) {
    const int64_t target = std::max<int64_t>(4096, size / 128);
    std::vector<uint32_t> totals(kBins);
    for (size_t i = 0; i < tasks; ++i) {
      for (int bin = 0; bin < kBins; ++bin) totals[bin] += counts[i * kBins + bin];
    }
    starts_ = {0};
    first_bins_ = {0};
    uint32_t position = 0;
    for (int bin = 0; bin < kBins; position += totals[bin++]) {
      const int64_t filled = position - starts_.back();
      if (filled > 0 && totals[bin] > 0 && filled + totals[bin] > target) {
        starts_.push_back(position);
        first_bins_.push_back(bin);
      }
      range_of_bin_[bin] = static_cast<uint16_t>(starts_.size() - 1);
    }
    starts_.push_back(position);
    first_bins_.push_back(kBins);
    std::vector<uint32_t> cursors(tasks * ranges());
    for (int64_t range = 0; range < ranges(); ++range) {
      uint32_t next = starts_[range];
      for (size_t i = 0; i < tasks; ++i) {
        cursors[i * ranges() + range] = next;
        for (uint32_t bin = first_bins_[range]; bin < first_bins_[range + 1]; ++bin) next += counts[i * kBins + bin];
      }
    }
    return cursors;
  }

  template <bool kWeighted>
  void Distribute(const Slice& slice, uint32_t* __restrict next) const {
    const Group group = *slice.group;
    const uint32_t first_bag = numbers_.firsts[slice.group - groups_.data()];
    const int shift = shift_;
    Entry* const entries = entries_;
    static thread_local std::vector<float> scales_memory;
    const bool has_scales = kWeighted && group.combiner != Combiner::kSum;
    float* const scales = AtLeast(scales_memory, has_scales ? slice.last - slice.first : 0);
    for (int64_t bag = slice.first; has_scales && bag < slice.last; ++bag) {
      scales[bag - slice.first] = group.Scale(group.StartOf(bag), group.StartOf(bag + 1));
    }
    int64_t bag = slice.first;
    for (int64_t first = group.StartOf(slice.first), end = group.StartOf(slice.last); first < end; first += kChunk) {
      const int64_t last = std::min(first + kChunk, end);
      const int32_t* const ids = group.ids + first;
      uint32_t kept[kChunk], bags[kChunk], places[kChunk];
      const int64_t n = ValidIn(group, first, last, kept);
      BagsIn(group, first, last, bag, bags);
      bag = bags[last - first - 1];
      for (int64_t i = 0; i < n; ++i) places[i] = next[range_of_bin_[(group.first_row + ids[kept[i]]) >> shift]]++;
      for (int64_t i = 0; i < n; ++i) {
        const uint32_t e = kept[i];
        entries[places[i]] = {group.first_row + ids[e], first_bag + bags[e]};
        if constexpr (kWeighted) {
          const float scale = has_scales ? scales[bags[e] - slice.first] : 1.0f;
          weights_[places[i]] = group.weights != nullptr ? group.weights[first + e] * scale : scale;
        }
      }
    }
  }

  template <bool kWeighted>
  void SortRange(int64_t range) const {
    static thread_local std::vector<Entry> spare_entries;  // These stay in this core's cache.
    static thread_local std::vector<float> spare_weights;
    const size_t n = starts_[range + 1] - starts_[range];
    Entry* const entries[2] = {entries_ + starts_[range], AtLeast(spare_entries, n)};
    float* const weights[2] = {kWeighted ? weights_ + starts_[range] : nullptr, AtLeast(spare_weights, n)};
    const uint32_t low = first_bins_[range] << shift_;
    const int bits = BitWidth((first_bins_[range + 1] << shift_) - 1 - low);
    const int passes = bits <= 2 * kDigitBits ? 2 : 4, digit = (bits + passes - 1) / passes;
    const uint32_t mask = (1u << digit) - 1;
    for (int shift = 0; shift < bits; shift += 2 * digit) {
      uint32_t next[2][1 << kDigitBits];
      for (uint32_t* each : next) std::fill_n(each, mask + 1, 0);
      for (size_t i = 0; i < n; ++i) {
        const uint32_t digits = (entries[0][i].row - low) >> shift;
        ++next[0][digits & mask], ++next[1][(digits >> digit) & mask];
      }
      for (int pass = 0; pass < 2; ++pass) {
        for (uint32_t d = 0, sum = 0; d <= mask; ++d) sum += std::exchange(next[pass][d], sum);
        for (size_t first = 0; first < n; first += kChunk) {
          const size_t last = std::min<size_t>(first + kChunk, n);
          uint32_t places[kChunk];
          for (size_t i = first; i < last; ++i) {
            places[i - first] = next[pass][((entries[pass][i].row - low) >> (shift + pass * digit)) & mask]++;
          }
          for (size_t i = first; i < last; ++i) {
            entries[1 - pass][places[i - first]] = entries[pass][i];
            if constexpr (kWeighted) weights[1 - pass][places[i - first]] = weights[pass][i];
          }
        }
      }
    }
  }

  const std::vector<Group>& groups_;
  const BagNumbers numbers_;
  Entry* const entries_;
  float* const weights_;
  int shift_ = 0;                     // From a row to its bin.
  std::vector<uint32_t> starts_;      // Each range's first entry, then the end.
  std::vector<uint32_t> first_bins_;  // Likewise.
  uint16_t range_of_bin_[kBins];
};

}  // namespace sparse_nnx

#endif  // SPARSE_NNX_SORT_H_
