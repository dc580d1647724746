// A stable radix sort of entries by row, least significant digit first.
//
// A pass is two launches, in which each block has the same range of entries. The first counts each
// block's digits. In the second a block adds up the counts before its own, and moves its entries.
// So no block waits for another, nothing has to be cleared, and no atomic leaves shared memory.
// Padding has the row -1, all of whose digits are the greatest, so it ends up last.

constexpr int kDigitBits = 9, kDigits = 1 << kDigitBits;  // These three are as in sort.py.
constexpr int kThreads = kDigits, kWarps = kThreads / 32;  // A thread for each digit.
constexpr int kEach = 4, kTile = kEach * kThreads;         // The entries that a block moves at once.

struct alignas(8) Pair {
  int row, bag;
};

// Between passes, a row and its bag lie side by side, and move as one word.
struct Entries {
  int* rows;       // Or pairs, if `bags` is null.
  int* bags;
  float* weights;  // Null for ones.

  INLINE int RowAt(Index i) const { return rows[bags != nullptr ? i : 2 * i]; }
  INLINE Pair Load(Index i) const { return bags != nullptr ? Pair{rows[i], bags[i]} : reinterpret_cast<Pair*>(rows)[i]; }
  INLINE void Store(Index i, Pair pair) const {
    if (bags != nullptr) rows[i] = pair.row, bags[i] = pair.bag;
    else reinterpret_cast<Pair*>(rows)[i] = pair;
  }
};

struct Pass {
  Entries from, to;
  unsigned* counts;  // `[blocks, kDigits]`.
  int size, entries_a_block, shift, bits;

  INLINE int DigitOf(int row) const { return static_cast<unsigned>(row) >> shift & ((1 << bits) - 1); }
  INLINE Index StartOf(Index block) const { return Min(size, block * entries_a_block); }
};

// Counts the digits of `row_at(i)` over this block's entries.
template <typename RowAt>
INLINE void CountDigits(const Pass& pass, RowAt row_at) {
  __shared__ unsigned counts[kDigits];
  counts[threadIdx.x] = 0;
  __syncthreads();
  const Index to = pass.StartOf(blockIdx.x + 1);
  for (Index i = pass.StartOf(blockIdx.x) + threadIdx.x; i < to; i += kThreads) {
    atomicAdd(counts + pass.DigitOf(row_at(i)), 1u);
  }
  __syncthreads();  // The counts are complete.
  pass.counts[blockIdx.x * kDigits + threadIdx.x] = counts[threadIdx.x];
}

KERNEL(count_digits, kThreads, Pass) {
  CountDigits(job, [&](Index i) { return job.from.RowAt(i); });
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
    const int row = is_row ? f.first_row + id : -1;
    made.Store(i, {row, job.first_bag + f.first_bag + bag});
    if (made.weights != nullptr) {
      const float scale = is_row && f.combiner != kSum ? job.scales[f.first_bag + bag] : 1.0f;
      made.weights[i] = is_row ? f.WeightAt(position) * scale : 0.0f;
    }
    return row;
  });
  valid = SumOverBlock<kThreads>(valid), invalid = SumOverBlock<kThreads>(invalid);
  if (threadIdx.x == 0) job.id_counts[2 * blockIdx.x] = valid, job.id_counts[2 * blockIdx.x + 1] = invalid;
}

// The sum of `x` over the threads before this one. All threads must call it.
INLINE unsigned SumBefore(unsigned x) {
  __shared__ unsigned of_warp[kWarps];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  unsigned sum = x;
  UNROLLED for (int away = 1; away < 32; away *= 2) {
    const unsigned lower = __shfl_up_sync(kWholeWarp, sum, away);
    if (lane >= away) sum += lower;
  }
  if (lane == 31) of_warp[warp] = sum;
  __syncthreads();
  sum += SumOverLanes<32>(lane < warp ? of_warp[lane] : 0);
  __syncthreads();
  return sum - x;
}

// A block sorts each tile of its entries in shared memory. It then writes runs of equal digits,
// which fill whole sectors of memory, where single entries would not.
KERNEL(move_entries, kThreads, Pass) {
  // `places` first counts each warp's digits, and then holds where in the tile they start.
  __shared__ unsigned short places[kWarps][kDigits];
  __shared__ unsigned to_global[kDigits];  // From a place in the tile to one in the result.
  __shared__ Pair pairs[kTile];
  __shared__ float weights[kTile];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, digit = threadIdx.x;
  const bool has_weights = job.from.weights != nullptr;

  unsigned earlier = 0, every = 0;
  _Pragma("unroll 8") for (unsigned block = 0; block < gridDim.x; ++block) {
    const unsigned count = job.counts[block * kDigits + digit];
    every += count, earlier += block < blockIdx.x ? count : 0;
  }
  unsigned next = SumBefore(every) + earlier;  // Where this block's next entry of the digit goes.

  const Index stop = job.StartOf(blockIdx.x + 1);
  NOT_UNROLLED for (Index tile = job.StartOf(blockIdx.x); tile < stop; tile += kTile) {
    const int size = Min(kTile, stop - tile), first = warp * 32 * kEach + lane;
    Pair own[kEach] = {};
    float own_weights[kEach] = {};
    int ranks[kEach];  // Among the warp's entries of the same digit.
    UNROLLED for (int k = 0; k < kEach; ++k) {
      if (first + 32 * k >= size) continue;
      own[k] = job.from.Load(tile + first + 32 * k);
      if (has_weights) own_weights[k] = job.from.weights[tile + first + 32 * k];
    }
    UNROLLED for (int i = 0; i < kDigits; i += 32) places[warp][i + lane] = 0;
    UNROLLED for (int k = 0; k < kEach; ++k) {
      if (first - lane + 32 * k >= size) continue;
      const unsigned found = job.DigitOf(own[k].row);
      unsigned same = __ballot_sync(kWholeWarp, first + 32 * k < size);  // Becomes the lanes that have this digit.
      UNROLLED for (int bit = 0; bit < kDigitBits; ++bit) {
        if (bit < job.bits) same &= __ballot_sync(kWholeWarp, found >> bit & 1) ^ ((found >> bit & 1) - 1);
      }
      __syncwarp(kWholeWarp);
      ranks[k] = places[warp][found] + __popc(same & ((1u << lane) - 1));
      __syncwarp(kWholeWarp);
      if (same >> lane == 1) places[warp][found] = ranks[k] + 1;  // The last of those lanes.
    }
    __syncthreads();

    unsigned total = 0;
    UNROLLED for (int w = 0; w < kWarps; ++w) total += places[w][digit];
    unsigned start = SumBefore(total);
    to_global[digit] = next - start, next += total;
    UNROLLED for (int w = 0; w < kWarps; ++w) {
      const unsigned count = places[w][digit];
      places[w][digit] = start, start += count;
    }
    __syncthreads();  // Every warp's first places are known.

    UNROLLED for (int k = 0; k < kEach; ++k) {
      if (first + 32 * k >= size) continue;
      const int place = places[warp][job.DigitOf(own[k].row)] + ranks[k];
      pairs[place] = own[k], weights[place] = own_weights[k];
    }
    __syncthreads();  // The tile is sorted.
    for (int i = threadIdx.x; i < size; i += kThreads) {
      const unsigned place = to_global[job.DigitOf(pairs[i].row)] + i;
      job.to.Store(place, pairs[i]);
      if (has_weights) job.to.weights[place] = weights[i];
    }
  }
}
