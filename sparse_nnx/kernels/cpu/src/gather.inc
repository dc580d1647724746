// The pooled gather.

inline void Quantize(const float* levels, const float* from, float* to, int count) {
  const float low = levels[0], high = levels[1], step = levels[2], inverse = levels[3];
  for (int i = 0; i < count; ++i) {
    const float x = from[i] < low ? low : from[i] > high ? high : from[i];
    to[i] = low + step * std::floor((x - low) * inverse + 0.5f);
  }
}

// Applies the combiner to the sums of bags [first, last), which are still in the cache.
__attribute__((noinline)) void Divide(const Group& group, int64_t padded_width, int64_t first, int64_t last) {
  for (int64_t bag = first; bag < last; ++bag) {
    const float scale = group.Scale(group.StartOf(bag), group.StartOf(bag + 1));
    float* const row = reinterpret_cast<float*>(group.values) + bag * padded_width;
    for (int64_t column = 0; column < padded_width; ++column) row[column] *= scale;
  }
}

// Of bags [first, last), overwrites those that have an invalid id with NaN.
__attribute__((noinline)) void MarkInvalid(const Group& group, int64_t padded_width, int64_t first, int64_t last) {
  for (int64_t bag = first; bag < last; ++bag) {
    bool is_invalid = group.bad_offsets;
    for (int64_t e = group.StartOf(bag); e < group.StartOf(bag + 1); ++e) {
      is_invalid |= group.ids[e] != -1 && static_cast<uint32_t>(group.ids[e]) >= group.limit;
    }
    if (is_invalid && group.is_bfloat16) std::fill_n(reinterpret_cast<uint16_t*>(group.values) + bag * padded_width, padded_width, 0x7fc0);
    if (is_invalid && !group.is_bfloat16) std::fill_n(reinterpret_cast<float*>(group.values) + bag * padded_width, padded_width, NAN);
  }
}

// Bags [first, last) of a group as a group of their own, in which every id is a row. So the loop over
// rows has no test to mispredict. Ids that have padding among them are copied to this thread's memory.
class ValidBags {
 public:
  ValidBags(const Group& all, int64_t first, int64_t last, int64_t padded_width) : group(all) {
    const int64_t begin = all.StartOf(first), size = all.StartOf(last) - begin;
    const uint32_t* const ids = reinterpret_cast<const uint32_t*>(all.ids) + begin;
    group.values += first * padded_width * (all.is_bfloat16 ? 2 : 4);
    group.count = last - first;
    uint32_t most = 0, most_but_padding = 0;
    for (int64_t e = 0; e < size; ++e) most = std::max(most, ids[e]), most_but_padding = std::max(most_but_padding, ids[e] + 1);
    has_invalid = most_but_padding > all.limit;
    if (most >= all.limit) {
      Compact(all, first, begin, size);
    } else if (all.offsets != nullptr) {
      group.offsets += first;
    } else {
      group.ids += begin;
      if (all.weights != nullptr) group.weights += begin;
    }
  }

  Group group;
  bool has_invalid;

 private:
  void Compact(const Group& all, int64_t first, int64_t begin, int64_t size) {
    static thread_local std::vector<int32_t> ids_memory, before_memory, offsets_memory;
    static thread_local std::vector<float> weights_memory;
    const int32_t* const given = all.ids + begin;
    const uint32_t limit = all.limit;
    int32_t *const ids = AtLeast(ids_memory, size + 1), *const before = AtLeast(before_memory, size + 1);
    int32_t count = 0;
    for (int64_t e = 0; e < size; ++e) {
      const int32_t id = given[e];
      before[e] = count, ids[count] = id;
      count += static_cast<uint32_t>(id) < limit;
    }
    before[size] = count;
    int32_t* const offsets = AtLeast(offsets_memory, group.count + 1);
    for (int64_t bag = 0; bag <= group.count; ++bag) offsets[bag] = before[all.StartOf(first + bag) - begin];
    group.ids = ids, group.offsets = offsets;
    if (all.weights == nullptr) return;
    float* const weights = AtLeast(weights_memory, size + 1);
    for (int64_t e = 0; e < size; ++e) weights[before[e]] = all.weights[begin + e];
    group.weights = weights;
  }
};

template <Format kFormat, bool kQuantized, int N>
struct GatherKernel {
  static constexpr bool kHasScale = kFormat == Format::kInt8 || kFormat == Format::kInt4;

  // Adds N columns of a row to `sum`, but for an integer row's offset, which goes to `offsets`.
  static SPARSE_NNX_INLINE void AddRow(const GatherJob& job, const char* row, int64_t column, float weight,
                                       Columns<N>& sum, float& offsets) {
    float factors[2] = {1.0f, 0.0f};
    if constexpr (kHasScale) std::memcpy(factors, row + job.code_bytes, sizeof factors);
    if constexpr (kQuantized) {
      Columns<N> values;
      float rounded[N];
      values.template Add<kFormat>(factors[0], row, column);
      values.AddToAll(factors[1]);
      values.Write(rounded);
      Quantize(job.levels, rounded, rounded, N);
      sum.Add(weight, rounded);
    } else {
      sum.template Add<kFormat>(kHasScale ? weight * factors[0] : weight, row, column);
      if constexpr (kHasScale) offsets += weight * factors[1];
    }
  }

  // Pools all the bags of a group whose ids are all valid.
  static void Run(const GatherJob& shared_job, const Group& shared_group) {
    const GatherJob job = shared_job;  // Local copies, which no store can alias.
    const Group group = shared_group;
    const int64_t padded_width = job.padded_width, row_bytes = job.row_bytes, count = group.count;
    const char* const table = job.table + group.first_row * row_bytes;
    constexpr int64_t kBytes = N * BitsOf(kFormat) / 8;  // Of N float columns.
    const int64_t ahead = std::min(Distance(row_bytes / 4, 128 * kReach * kReach), 96 * kReach), stop = group.StartOf(count);
    int64_t begin = group.StartOf(0);
    auto prefetch = [&](int64_t e, int64_t column) SPARSE_NNX_ALWAYS {
      if (e >= stop) return;
      const char* row = table + group.ids[e] * row_bytes;
      if constexpr (kHasScale) {
        if (column == 0) PrefetchUnaligned(row, job.code_bytes + 8);
      } else {
        PrefetchBytes(row + column * (kBytes / N), kBytes);
      }
    };
    for (int64_t e = begin; e < begin + ahead; ++e) {
      for (int64_t column = 0; column < padded_width; column += N) prefetch(e, column);
    }
    auto pool = [&](int64_t from, int64_t to, int64_t column) SPARSE_NNX_ALWAYS {
      Columns<N> sum;
      float offsets = 0.0f;
      for (int64_t e = from; e < to; ++e) {
        prefetch(e + ahead, column);
        AddRow(job, table + group.ids[e] * row_bytes, column, group.weights != nullptr ? group.weights[e] : 1.0f, sum, offsets);
      }
      if constexpr (kHasScale) sum.AddToAll(offsets);
      return sum;
    };
    // Leaves the sum of entries [from, to) in `out`, however many they are.
    auto pool_any = [&](int64_t from, int64_t to, int64_t column, float* out) SPARSE_NNX_ALWAYS {
      LongSum<N> total;
      for (int64_t e = from;; e += kPiece) {
        pool(e, std::min(e + kPiece, to), column).Write(out);
        if (__builtin_expect(to - from <= kPiece, 1)) break;
        total.Add(out, e == from);
        if (e + kPiece >= to) break;
      }
    };
    float* const floats = reinterpret_cast<float*>(group.values);
    // For short bags, the general loops below would cost more than the rows.
    const bool is_short = padded_width == N && group.offsets == nullptr && group.length <= kPiece;
    if (group.is_bfloat16) {
      for (int64_t bag = 0; bag < count; ++bag) {
        const int64_t end = group.StartOf(bag + 1);
        const float scale = group.Scale(begin, end);
        for (int64_t column = 0; column < padded_width; column += N) {
          float piece[N];
          Columns<N> sum;
          pool_any(begin, end, column, piece);
          sum.Add(1.0f, piece);
          sum.WriteBfloat16(scale, reinterpret_cast<uint16_t*>(group.values) + bag * padded_width + column);
        }
        begin = end;
      }
    } else if (is_short && group.length == 1) {
      for (int64_t bag = 0; bag < count; ++bag) pool(bag, bag + 1, 0).Write(floats + bag * N);
    } else if (is_short) {
      const int64_t length = group.length;
      for (int64_t bag = 0; bag < count; ++bag) pool(bag * length, (bag + 1) * length, 0).Write(floats + bag * N);
    } else {
      for (int64_t bag = 0; bag < count; ++bag) {
        const int64_t end = group.StartOf(bag + 1);
        for (int64_t column = 0; column < padded_width; column += N) pool_any(begin, end, column, floats + bag * padded_width + column);
        begin = end;
      }
    }
  }
};

template <Format kFormat>
struct GatherIn {
  template <int N>
  using Plain = GatherKernel<kFormat, false, N>;
  template <int N>
  using Quantized = GatherKernel<kFormat, true, N>;

  static void Run(const GatherJob& job, const Group& group) {
    if (job.levels != nullptr) return ForWidth<Quantized, 16>(job.padded_width, job, group);
    return ForWidth<Plain>(job.padded_width, job, group);
  }
};

void Gather(const GatherJob& job, const Group& group, int64_t first, int64_t last) {
  const ValidBags valid(group, first, last, job.padded_width);
  switch (job.format) {
    case Format::kBfloat16: GatherIn<Format::kBfloat16>::Run(job, valid.group); break;
    case Format::kInt8: GatherIn<Format::kInt8>::Run(job, valid.group); break;
    case Format::kInt4: GatherIn<Format::kInt4>::Run(job, valid.group); break;
    default: GatherIn<Format::kFloat32>::Run(job, valid.group);
  }
  if (group.combiner != Combiner::kSum && !group.is_bfloat16) Divide(group, job.padded_width, first, last);
  if (group.reads_nan && (valid.has_invalid || group.bad_offsets)) MarkInvalid(group, job.padded_width, first, last);
}
