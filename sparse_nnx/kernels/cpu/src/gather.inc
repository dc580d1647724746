// The pooled gather.

inline void Quantize(const float* levels, const float* from, float* to, int count) {
  const float low = levels[0], high = levels[1], step = levels[2], inverse = levels[3];
  for (int i = 0; i < count; ++i) {
    const float x = from[i] < low ? low : from[i] > high ? high : from[i];
    to[i] = low + step * std::floor((x - low) * inverse + 0.5f);
  }
}

template <int N, bool Whole>
struct GatherKernel {
  static bool Run(const GatherJob& shared_job, const Group& shared_group, int64_t first, int64_t last) {
    const GatherJob job = shared_job;  // Local copies, which no store can alias.
    const Group group = shared_group;
    const int64_t padded_width = Whole ? N : job.padded_width, ahead = Distance(padded_width, 96);
    const int64_t stop = StartOf(group, last);
    const uint32_t rows = static_cast<uint32_t>(job.rows);
    int64_t begin = StartOf(group, first);
    auto prefetch = [&](int64_t e, int64_t column, int64_t count) {
      if (e < stop && static_cast<uint32_t>(group.rows[e]) < rows) {
        Prefetch(job.table + group.rows[e] * job.stride + column, count);
      }
    };
    for (int64_t e = begin; e < begin + ahead; ++e) prefetch(e, 0, padded_width);
    bool valid = true;
    auto add = [&](Columns<N>& sum, int64_t from, int64_t to, int64_t column) SPARSE_NNX_ALWAYS {
      for (int64_t e = from; e < to; ++e) {
        prefetch(e + ahead, column, N);
        if (static_cast<uint32_t>(group.rows[e]) >= rows) {
          valid &= group.rows[e] == -1;
          continue;
        }
        const float* source = job.table + group.rows[e] * job.stride + column;
        float rounded[N];
        if (__builtin_expect(job.levels != nullptr, 0)) {
          Quantize(job.levels, source, rounded, N);
          source = rounded;
        }
        sum.Add(group.weights != nullptr ? group.weights[e] : 1.0f, source);
      }
    };
    for (int64_t bag = first; bag < last; ++bag) {
      int64_t end = begin + group.length;
      if (group.bags != nullptr) {
        while (end < stop && group.bags[end] == bag) ++end;
      }
      for (int64_t column = 0; column < padded_width; column += N) {
        float* out = group.values + bag * padded_width + column;
        LongSum<N> total;
        for (int64_t e = begin;; e += kPiece) {
          Columns<N> sum;
          add(sum, e, std::min(e + kPiece, end), column);
          sum.Write(out);
          if (__builtin_expect(end - begin <= kPiece, 1)) break;
          total.Add(out, e == begin);
          if (e + kPiece >= end) break;
        }
      }
      begin = end;
    }
    return valid;
  }
};

bool Gather(const GatherJob& job, const Group& group, int64_t first, int64_t last) {
  return ForWidth<GatherKernel>(job.padded_width, job, group, first, last);
}
