// A stable radix sort of entries by row, least significant digit first.
//
// A pass is two launches, in which each block has the same range of entries. The first counts each
// block's digits. In the second a block adds up the counts before its own, and moves its entries.
// So no block waits for another, nothing has to be cleared, and no atomic leaves shared memory.
// Padding has the row -1, all of whose digits are the greatest, so it ends up last.
//
// The generated text defines kSortWarps, the warps of a block.

constexpr int kThreads = 32 * kSortWarps, kDigitBits = 8, kDigits = 1 << kDigitBits;
static_assert(kThreads % kDigits == 0, "Each digit needs the same number of threads.");

struct Entries {
  int* rows;
  int* bags;
  float* weights;  // Null for ones.
};

struct Pass {
  Entries from, to;
  unsigned* counts;  // `[blocks, kDigits]`.
  int size, entries_a_warp, shift, bits;

  INLINE int DigitOf(int row) const { return static_cast<unsigned>(row) >> shift & ((1 << bits) - 1); }
  INLINE Index StartOfWarp(int warp) const {
    return Min(size, (static_cast<Index>(blockIdx.x) * kSortWarps + warp) * entries_a_warp);
  }
};

// Counts the digits of `row_at(i)` over this block's entries.
template <typename RowAt>
INLINE void CountDigits(const Pass& pass, RowAt row_at) {
  __shared__ unsigned counts[kDigits];
  if (threadIdx.x < kDigits) counts[threadIdx.x] = 0;
  __syncthreads();
  const Index to = pass.StartOfWarp(kSortWarps);
  for (Index i = pass.StartOfWarp(0) + threadIdx.x; i < to; i += kThreads) {
    atomicAdd(counts + pass.DigitOf(row_at(i)), 1u);
  }
  __syncthreads();  // The counts are complete.
  if (threadIdx.x < kDigits) pass.counts[blockIdx.x * kDigits + threadIdx.x] = counts[threadIdx.x];
}

KERNEL(count_digits, kThreads, Pass) {
  CountDigits(job, [&](Index i) { return job.from.rows[i]; });
}

struct MakeJob {
  Pass pass;            // The first. This kernel writes its `from`.
  int* id_counts;       // `[blocks, 2]`: the valid ids and the invalid ones.
  const float* scales;  // From bag_scales.
  int first_bag;        // The bags of earlier launches.
  Features features;
};

// Makes an entry of each id, and does the first pass's counting.
KERNEL(make_entries, kThreads, MakeJob) {
  const Features& all = job.features;
  const Entries& made = job.pass.from;
  int valid = 0, invalid = 0;
  CountDigits(job.pass, [&](Index i) {
    const int index = LastAtMost(all.count, i, [&](int k) { return all.at[k].first_entry; });
    const Feature& f = all.at[index];
    const int position = i - f.first_entry;
    int id = f.ids[position], bag = 0;
    if (f.offsets == nullptr) {
      bag = position / f.length;
    } else if (all.HasBadOffsets(index)) {
      id = -2;
    } else if (position < f.offsets[0] || position >= f.offsets[f.count]) {
      id = -1;
    } else {
      bag = LastAtMost(f.count, position, [&](int k) { return f.offsets[k]; });
    }
    const bool is_row = f.IsRow(id);
    valid += is_row, invalid += !is_row && id != -1;
    made.bags[i] = job.first_bag + f.first_bag + bag;
    if (made.weights != nullptr) {
      const float scale = is_row && f.combiner != kSum ? job.scales[f.first_bag + bag] : 1.0f;
      made.weights[i] = is_row ? f.WeightAt(position) * scale : 0.0f;
    }
    return made.rows[i] = is_row ? f.first_row + id : -1;
  });
  valid = SumOverBlock<kThreads>(valid), invalid = SumOverBlock<kThreads>(invalid);
  if (threadIdx.x == 0) job.id_counts[2 * blockIdx.x] = valid, job.id_counts[2 * blockIdx.x + 1] = invalid;
}

KERNEL(move_entries, kThreads, Pass) {
  // `next` first counts each warp's digits, and then holds where its next entry of each goes.
  __shared__ unsigned next[kSortWarps][kDigits], before[kDigits], total[kDigits], of_warp[kDigits / 32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, digit = threadIdx.x % kDigits;
  const Index from = job.StartOfWarp(warp), to = job.StartOfWarp(warp + 1);
  for (int d = lane; d < kDigits; d += 32) next[warp][d] = 0;
  if (threadIdx.x < kDigits) before[digit] = total[digit] = 0;
  __syncthreads();

  unsigned earlier = 0, every = 0;
  _Pragma("unroll 8") for (unsigned block = threadIdx.x / kDigits; block < gridDim.x; block += kThreads / kDigits) {
    const unsigned count = job.counts[block * kDigits + digit];
    every += count, earlier += block < blockIdx.x ? count : 0;
  }
  atomicAdd(before + digit, earlier), atomicAdd(total + digit, every);
  _Pragma("unroll 4") for (Index i = from + lane; i < to; i += 32) {
    atomicAdd(&next[warp][job.DigitOf(job.from.rows[i])], 1u);
  }
  __syncthreads();

  // A running sum of the digits' totals: within each warp, and then over warps.
  unsigned start = total[digit];
  if (threadIdx.x < kDigits) {
    UNROLLED for (int away = 1; away < 32; away *= 2) {
      const unsigned lower = __shfl_up_sync(kWholeWarp, start, away);
      if (lane >= away) start += lower;
    }
    if (lane == 31) of_warp[warp] = start;
  }
  __syncthreads();
  if (threadIdx.x < kDigits) {
    start += before[digit] - total[digit];
    for (int w = 0; w < warp; ++w) start += of_warp[w];
    for (int w = 0; w < kSortWarps; ++w) {
      const unsigned count = next[w][digit];
      next[w][digit] = start, start += count;
    }
  }
  __syncthreads();  // Every warp's first places are known.

  struct Entry {
    int row, bag;
    float weight;
  };
  auto load = [&](Index i) {
    if (i >= to) return Entry{};
    return Entry{job.from.rows[i], job.from.bags[i], job.from.weights != nullptr ? job.from.weights[i] : 1.0f};
  };
  Entry ahead = load(from + lane);
  for (Index i = from + lane; i - lane < to; i += 32) {
    const Entry entry = ahead;
    ahead = load(i + 32);
    const unsigned own = job.DigitOf(entry.row);
    unsigned same = __ballot_sync(kWholeWarp, i < to);  // Becomes the lanes that have this digit.
    UNROLLED for (int bit = 0; bit < kDigitBits; ++bit) {
      if (bit < job.bits) same &= __ballot_sync(kWholeWarp, own >> bit & 1) ^ ((own >> bit & 1) - 1);
    }
    const unsigned place = next[warp][own] + __popc(same & ((1u << lane) - 1));
    __syncwarp(kWholeWarp);
    if (i < to) {
      job.to.rows[place] = entry.row, job.to.bags[place] = entry.bag;
      if (job.to.weights != nullptr) job.to.weights[place] = entry.weight;
      if (same >> lane == 1) next[warp][own] = place + 1;  // The last of those lanes.
    }
    __syncwarp(kWholeWarp);
  }
}
