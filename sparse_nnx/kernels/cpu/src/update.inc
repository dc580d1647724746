// The fused update, the merge and the norm, over entries that are sorted by row.

// Sums the gradients of each distinct row. There is at least one entry, and a thread may have one
// `RowSums` at a time, since its lists are in that thread's memory.
template <int N>
class RowSums {
 public:
  // Lists the rows and the gradients' addresses, in a loop that has no branch to mispredict.
  explicit RowSums(const Sorted& shared)
      : weights_(shared.weights), padded_width_(shared.padded_width), ahead_(Distance(padded_width_, 48 * kReach)),
        is_bfloat16_(shared.is_bfloat16) {
    static thread_local std::vector<uint32_t> rows_memory, starts_memory;
    static thread_local std::vector<const char*> gradients_memory;
    const Sorted sorted = shared;  // A local copy, which no store can alias.
    const int64_t size = sorted.size;
    uint32_t *const rows = AtLeast(rows_memory, size), *const starts = AtLeast(starts_memory, size + 1);
    const char** const gradients = AtLeast(gradients_memory, size + ahead_);
    int64_t count = 0;
    uint32_t before = UINT32_MAX;
    for (int64_t e = 0; e < size; ++e) {
      const Entry entry = sorted.entries[e];
      rows[count] = entry.row, starts[count] = e, gradients[e] = sorted.Gradient(entry.bag);
      count += entry.row != before;
      before = entry.row;
    }
    starts[count] = size;
    std::fill_n(gradients + size, ahead_, gradients[size - 1]);
    for (int64_t e = 0; e < ahead_; ++e) PrefetchBytes(gradients[e], sorted.RowBytes());
    rows_ = rows, starts_ = starts, gradients_ = gradients, count_ = count;
  }

  int64_t count() const { return count_; }
  const uint32_t* rows() const { return rows_; }

  // Writes the sum of `rows()[r]`. The prefetches assume that `r` counts up.
  SPARSE_NNX_INLINE void Sum(int64_t r, float* out) const {
    const int64_t first = starts_[r], last = starts_[r + 1];
    if (__builtin_expect(last - first > kPiece || padded_width_ != N, 0)) return SumInPieces(first, last, out);
    SumPiece(first, last, 0, out);
  }

 private:
  SPARSE_NNX_INLINE void SumPiece(int64_t e, int64_t last, int64_t column, float* out) const {
    is_bfloat16_ ? SumPieceIn<Format::kBfloat16>(e, last, column, out) : SumPieceIn<Format::kFloat32>(e, last, column, out);
  }

  template <Format kFormat>
  SPARSE_NNX_INLINE void SumPieceIn(int64_t e, int64_t last, int64_t column, float* out) const {
    constexpr int64_t kBytes = BitsOf(kFormat) / 8;
    Columns<N> sum;
    do {
      PrefetchBytes(gradients_[e + ahead_] + column * kBytes, N * kBytes);
      sum.template Add<kFormat>(weights_ != nullptr ? weights_[e] : 1.0f, gradients_[e], column);
    } while (++e < last);
    sum.Write(out);
  }

  __attribute__((noinline)) void SumInPieces(int64_t first, int64_t last, float* out) const {
    for (int64_t column = 0; column < padded_width_; column += N) {
      LongSum<N> total;
      for (int64_t e = first; e < last; e += kPiece) {
        SumPiece(e, std::min(e + kPiece, last), column, out + column);
        if (last - first > kPiece) total.Add(out + column, e == first);
      }
    }
  }

  const float* const weights_;
  const int64_t padded_width_, ahead_;
  const bool is_bfloat16_;
  const uint32_t *rows_, *starts_;  // Row r has the entries from starts_[r] up to starts_[r + 1].
  const char* const* gradients_;    // For each entry, and `ahead_` more to prefetch.
  int64_t count_;
};

// Takes a block of rows at a time: sums their gradients, loads them, runs the rule and stores them.
template <int N>
struct UpdateKernel {
  static constexpr int64_t kBlockFloats = 1024, kBlockRows = 64;
  static constexpr int kFetches = (N + 63) / 64;  // For each N floats that are moved.

  template <Format kFormat = Format::kFloat32, typename T>
  static SPARSE_NNX_INLINE void CopyRow(const T* from, float* to, int64_t padded_width, Upcoming& upcoming) {
    for (int64_t column = 0; column < padded_width; column += N) {
      upcoming.Fetch(kFetches);
      Columns<N>::template Copy<kFormat>(from + column, to + column);
    }
  }

  // Lists the cache lines of some rows in every array.
  static Upcoming LinesOf(const UpdateJob& job, const uint32_t* rows, int64_t n, const void** lines) {
    const void** end = lines;
    for (size_t a = 0; a < job.arrays.size(); ++a) {
      const bool per_row = job.arrays[a].per_row;
      const int64_t element = job.arrays[a].is_bfloat16 ? 2 : 4;
      const int64_t bytes = per_row ? 4 : element * job.padded_width, step = per_row ? 4 : element * job.stride;
      const bool straddles = step % 64 != 0 && 64 % step != 0;
      for (int64_t r = 0; r < n; ++r) {
        const char* row = reinterpret_cast<const char*>(job.arrays[a].data) + rows[r] * step;
        for (int64_t i = 0; i < bytes; i += 64) *end++ = row + i;
        if (straddles) *end++ = row + bytes - 1;
      }
    }
    return {lines, end};
  }

  static SPARSE_NNX_INLINE void Load(const UpdateJob& job, size_t a, const uint32_t* rows, int64_t n, float* to,
                                     Upcoming& upcoming) {
    const int64_t padded_width = job.padded_width, stride = job.stride;
    const float* data = job.arrays[a].data;
    if (job.arrays[a].per_row) {
      for (int64_t r = 0; r < n; ++r) std::memcpy(to + r, data + rows[r], 4);
    } else if (job.arrays[a].is_bfloat16) {
      const uint16_t* halves = reinterpret_cast<const uint16_t*>(data);
      for (int64_t r = 0; r < n; ++r) {
        CopyRow<Format::kBfloat16>(halves + rows[r] * stride, to + r * padded_width, padded_width, upcoming);
      }
    } else {
      for (int64_t r = 0; r < n; ++r) CopyRow(data + rows[r] * stride, to + r * padded_width, padded_width, upcoming);
    }
  }

  static SPARSE_NNX_INLINE void Store(const UpdateJob& job, size_t a, const uint32_t* rows, int64_t n,
                                      const float* from, Upcoming& upcoming) {
    const int64_t padded_width = job.padded_width, stride = job.stride, width = job.width;
    float* data = job.arrays[a].data;
    if (job.arrays[a].per_row) {
      for (int64_t r = 0; r < n; ++r) std::memcpy(data + rows[r], from + r, 4);
    } else if (job.arrays[a].is_bfloat16) {
      const uint32_t seed = job.arrays[a].seed;
      for (int64_t r = 0; r < n; ++r) {
        uint16_t* row = reinterpret_cast<uint16_t*>(data) + rows[r] * stride;
        for (int64_t column = 0; column < padded_width; column += N) {
          upcoming.Fetch(kFetches);
#pragma GCC unroll 32
          for (int i = 0; i < N; i += Columns<N>::kWidth) {
            StoreRounded<Columns<N>::kWidth>(from + r * padded_width, row, column + i, width, seed);
          }
        }
      }
    } else if (width == padded_width) {
      for (int64_t r = 0; r < n; ++r) CopyRow(from + r * padded_width, data + rows[r] * stride, padded_width, upcoming);
    } else {
      for (int64_t r = 0; r < n; ++r) std::memcpy(data + rows[r] * stride, from + r * padded_width, 4 * width);
    }
  }

  static void Run(const UpdateJob& job, const Sorted& sorted) {
    const int64_t padded_width = job.padded_width;
    const int64_t block = std::clamp<int64_t>(kBlockFloats / padded_width, 1, kBlockRows), ahead = kReach * block;
    const Machine machine(job, block);
    static thread_local std::vector<const void*> room;
    room.resize(ahead * job.arrays.size() * (padded_width / kCacheLine + 2));
    const void** const lines = room.data();
    const RowSums<N> sums(sorted);
    const uint32_t* const rows = sums.rows();
    const int64_t total = sums.count();
    LinesOf(job, rows, std::min(ahead, total), lines).Fetch(INT64_MAX);
    for (int64_t first = 0; first < total; first += block) {
      const int64_t n = std::min(block, total - first), later = std::min(first + ahead, total);
      Upcoming upcoming = LinesOf(job, rows + later, std::min(block, total - later), lines);
      for (int64_t r = 0; r < n; ++r) {
        upcoming.Fetch(kFetches);
        sums.Sum(first + r, machine.Register(0) + r * padded_width);
      }
      for (size_t a = 0; a < job.arrays.size(); ++a) Load(job, a, rows + first, n, machine.Register(1 + a), upcoming);
      upcoming = machine.Run(n, upcoming);
      for (size_t a = 0; a < job.arrays.size(); ++a) Store(job, a, rows + first, n, machine.Register(job.outputs[a]), upcoming);
      upcoming.Fetch(INT64_MAX);
    }
  }
};

template <int N>
struct MergeKernel {
  static void Run(const Sorted& sorted, int32_t* rows, float* out) {
    const RowSums<N> sums(sorted);
    if (rows != nullptr) std::copy_n(sums.rows(), sums.count(), rows);
    for (int64_t r = 0; r < sums.count(); ++r) sums.Sum(r, out + (rows != nullptr ? r : sums.rows()[r]) * sorted.padded_width);
  }
};

template <int N>
struct SquaresKernel {
  static double Run(const Sorted& sorted, int32_t* rows) {
    constexpr int kWidth = Columns<N>::kWidth;
    constexpr int64_t kRows = 32;  // Few enough for floats to add accurately.
    std::vector<float> row(sorted.padded_width);
    double total = 0;
    const RowSums<N> sums(sorted);
    for (int64_t first = 0; first < sums.count(); first += kRows) {
      typename Columns<N>::Part squares = {};
      for (int64_t r = first; r < std::min(first + kRows, sums.count()); ++r) {
        sums.Sum(r, row.data());
        for (int64_t column = 0; column < sorted.padded_width; column += kWidth) {
          const auto x = Decode<Format::kFloat32, kWidth>(row.data(), column);
          squares += x * x;
        }
      }
      for (int i = 0; i < kWidth; ++i) total += squares[i];
    }
    *rows += sums.count();
    return total;
  }
};

void Update(const UpdateJob& job, const Sorted& sorted) { ForWidth<UpdateKernel>(job.padded_width, job, sorted); }

void Merge(const Sorted& sorted, int32_t* rows, float* sums) { ForWidth<MergeKernel>(sorted.padded_width, sorted, rows, sums); }

double Squares(const Sorted& sorted, int32_t* rows) { return ForWidth<SquaresKernel>(sorted.padded_width, sorted, rows); }
