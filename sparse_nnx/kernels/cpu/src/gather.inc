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

  static void Run(const GatherJob& shared_job, const Group& shared_group, int64_t first, int64_t last) {
    const GatherJob job = shared_job;  // Local copies, which no store can alias.
    const Group group = shared_group;
    const int64_t padded_width = job.padded_width, row_bytes = job.row_bytes;
    const char* const table = job.table + group.first_row * row_bytes;
    constexpr int64_t kBytes = N * BitsOf(kFormat) / 8;  // Of N float columns.
    const int64_t ahead = std::min<int64_t>(Distance(row_bytes / 4, 128 * kReach), 96), stop = group.StartOf(last);
    int64_t begin = group.StartOf(first);
    auto prefetch = [&](int64_t e, int64_t column) SPARSE_NNX_ALWAYS {
      if (e >= stop) return;
      const uint32_t id = group.ids[e];
      const char* row = table + (id < group.limit ? id : 0) * row_bytes;
      if constexpr (kHasScale) {
        if (column == 0) PrefetchUnaligned(row, job.code_bytes + 8);
      } else {
        PrefetchBytes(row + column * (kBytes / N), kBytes);
      }
    };
    for (int64_t e = begin; e < begin + ahead; ++e) {
      for (int64_t column = 0; column < padded_width; column += N) prefetch(e, column);
    }
    bool has_invalid = false;
    auto pool = [&](int64_t from, int64_t to, int64_t column) SPARSE_NNX_ALWAYS {
      Columns<N> sum;
      float offsets = 0.0f;
      for (int64_t e = from; e < to; ++e) {
        prefetch(e + ahead, column);
        const uint32_t id = group.ids[e];
        if (id >= group.limit) {
          has_invalid |= id != UINT32_MAX;
          continue;
        }
        AddRow(job, table + id * row_bytes, column, group.weights != nullptr ? group.weights[e] : 1.0f, sum, offsets);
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
      for (int64_t bag = first; bag < last; ++bag) {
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
      for (int64_t bag = first; bag < last; ++bag) pool(bag, bag + 1, 0).Write(floats + bag * N);
    } else if (is_short) {
      const int64_t length = group.length;
      for (int64_t bag = first; bag < last; ++bag) pool(bag * length, (bag + 1) * length, 0).Write(floats + bag * N);
    } else {
      for (int64_t bag = first; bag < last; ++bag) {
        const int64_t end = group.StartOf(bag + 1);
        for (int64_t column = 0; column < padded_width; column += N) pool_any(begin, end, column, floats + bag * padded_width + column);
        begin = end;
      }
    }
    if (group.combiner != Combiner::kSum && !group.is_bfloat16) Divide(shared_group, padded_width, first, last);
    if (group.reads_nan && (has_invalid || group.bad_offsets)) MarkInvalid(shared_group, padded_width, first, last);
  }
};

template <Format kFormat>
struct GatherIn {
  template <int N>
  using Plain = GatherKernel<kFormat, false, N>;
  template <int N>
  using Quantized = GatherKernel<kFormat, true, N>;

  static void Run(const GatherJob& job, const Group& group, int64_t first, int64_t last) {
    if (job.levels != nullptr) return ForWidth<Quantized, 16>(job.padded_width, job, group, first, last);
    return ForWidth<Plain>(job.padded_width, job, group, first, last);
  }
};

void Gather(const GatherJob& job, const Group& group, int64_t first, int64_t last) {
  switch (job.format) {
    case Format::kBfloat16: return GatherIn<Format::kBfloat16>::Run(job, group, first, last);
    case Format::kInt8: return GatherIn<Format::kInt8>::Run(job, group, first, last);
    case Format::kInt4: return GatherIn<Format::kInt4>::Run(job, group, first, last);
    default: return GatherIn<Format::kFloat32>::Run(job, group, first, last);
  }
}
