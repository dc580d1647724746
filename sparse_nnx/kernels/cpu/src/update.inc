// The fused update, the merge and the norm, over entries that are sorted by row.

// Sums the gradients of one row after another.
template <int N>
class RowSums {
 public:
  explicit RowSums(const Sorted& sorted) : sorted_(sorted), ahead_(Distance(sorted.padded_width, 96)) {}

  bool done() const { return next_ == sorted_.size; }
  uint32_t row() const { return sorted_.entries[next_].row; }

  // Writes the sum of `row()`, and moves on to the next.
  SPARSE_NNX_INLINE void Next(float* out) {
    const int64_t first = next_, size = sorted_.size;
    const Entry* const entries = sorted_.entries;
    const uint32_t own = row();
    int64_t e = first;
    for (int64_t column = 0; column < sorted_.padded_width; column += N) {
      LongSum<N> total;
      for (e = first;;) {
        const int64_t piece = e, limit = std::min(e + kPiece, size);
        Columns<N> sum;
        do {
          Prefetch(sorted_.Gradient(entries[std::min(e + ahead_, size - 1)].bag) + column, N);
          sum.Add(sorted_.weights != nullptr ? sorted_.weights[e] : 1.0f, sorted_.Gradient(entries[e].bag), column);
        } while (++e < limit && entries[e].row == own);
        sum.Write(out + column);
        if (__builtin_expect(e - first < kPiece, 1)) break;
        total.Add(out + column, piece == first);
        if (e == size || entries[e].row != own) break;
      }
    }
    next_ = e;
  }

 private:
  const Sorted sorted_;
  const int64_t ahead_;
  int64_t next_ = 0;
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
      const int64_t element = a == 0 && job.is_bfloat16 ? 2 : 4;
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
    } else if (a == 0 && job.is_bfloat16) {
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
    } else if (a == 0 && job.is_bfloat16) {
      const uint32_t seed = job.scalars.back();
      for (int64_t r = 0; r < n; ++r) {
        uint16_t* row = reinterpret_cast<uint16_t*>(data) + rows[r] * stride;
        for (int64_t column = 0; column < padded_width; column += Columns<N>::kWidth) {
          StoreRounded<Columns<N>::kWidth>(from + r * padded_width, row, column, width, seed);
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
    const int64_t block = std::clamp<int64_t>(kBlockFloats / padded_width, 1, kBlockRows), ahead = 2 * block;
    const Machine machine(job, block);
    static thread_local std::vector<uint32_t> distinct;
    static thread_local std::vector<const void*> room;
    if (static_cast<int64_t>(distinct.size()) <= sorted.size) distinct.resize(sorted.size + 1);
    room.resize(ahead * job.arrays.size() * (padded_width / kCacheLine + 2));
    uint32_t* const rows = distinct.data();
    const void** const lines = room.data();
    int64_t total = 1;
    rows[0] = sorted.entries[0].row;
    for (int64_t i = 1; i < sorted.size; ++i) {
      rows[total] = sorted.entries[i].row;
      total += sorted.entries[i].row != sorted.entries[i - 1].row;
    }
    LinesOf(job, rows, std::min(ahead, total), lines).Fetch(INT64_MAX);
    RowSums<N> sums(sorted);
    for (int64_t first = 0; first < total; first += block) {
      const int64_t n = std::min(block, total - first), later = std::min(first + ahead, total);
      Upcoming upcoming = LinesOf(job, rows + later, std::min(block, total - later), lines);
      for (int64_t r = 0; r < n; ++r) {
        upcoming.Fetch(kFetches);
        sums.Next(machine.Register(0) + r * padded_width);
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
    for (RowSums<N> sums(sorted); !sums.done(); out += sorted.padded_width) {
      *rows++ = static_cast<int32_t>(sums.row());
      sums.Next(out);
    }
  }
};

template <int N>
struct SquaresKernel {
  static double Run(const Sorted& sorted, int32_t* rows) {
    constexpr int kWidth = Columns<N>::kWidth;
    std::vector<float> row(sorted.padded_width);
    double total = 0;
    for (RowSums<N> sums(sorted); !sums.done();) {
      typename Columns<N>::Part squares = {};
      int taken = 0;
      for (; taken < 32 && !sums.done(); ++taken) {  // Few enough for floats to add accurately.
        sums.Next(row.data());
        for (int64_t column = 0; column < sorted.padded_width; column += kWidth) {
          const auto x = Decode<Format::kFloat32, kWidth>(row.data(), column);
          squares += x * x;
        }
      }
      for (int i = 0; i < kWidth; ++i) total += squares[i];
      *rows += taken;
    }
    return total;
  }
};

void Update(const UpdateJob& job, const Sorted& sorted) { ForWidth<UpdateKernel>(job.padded_width, job, sorted); }

void Merge(const Sorted& sorted, int32_t* rows, float* sums) { ForWidth<MergeKernel>(sorted.padded_width, sorted, rows, sums); }

double Squares(const Sorted& sorted, int32_t* rows) { return ForWidth<SquaresKernel>(sorted.padded_width, sorted, rows); }
