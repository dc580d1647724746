// The fused update and the merge, over entries that are sorted by row.

constexpr int64_t kBlockFloats = 512, kBlockRows = 64;

// Writes the summed gradient of the row at `first`, and returns the next row's first entry.
template <int N>
SPARSE_NNX_INLINE const Entry* SumRow(const Entry* first, const Entry* end, int64_t padded_width, float* out) {
  const int64_t ahead = Distance(padded_width, 64);
  const uint32_t row = first->row;
  const Entry* e = first;
  for (int64_t column = 0; column < padded_width; column += N) {
    LongSum<N> total;
    for (e = first;;) {
      const Entry *const piece = e, *const limit = end - e > kPiece ? e + kPiece : end;
      Columns<N> sum;
      do {
        if (ahead < end - e) Prefetch(e[ahead].source + column, N);
        sum.Add(e->weight, e->source, column);
      } while (++e < limit && e->row == row);
      sum.Write(out + column);
      if (__builtin_expect(e - first < kPiece, 1)) break;
      total.Add(out + column, piece == first);
      if (e == end || e->row != row) break;
    }
  }
  return e;
}

template <int N>
struct UpdateKernel {
  template <Format kFormat = Format::kFloat32, typename T>
  static SPARSE_NNX_INLINE void CopyRow(const T* from, float* to, int64_t padded_width) {
    for (int64_t column = 0; column < padded_width; column += N) {
      Columns<N>::template Copy<kFormat>(from + column, to + column);
    }
  }

  static void Run(const UpdateJob& job, const Entry* entries, int64_t size) {
    const int64_t padded_width = job.padded_width, stride = job.stride, width = job.width;
    const int64_t block = std::clamp<int64_t>(kBlockFloats / padded_width, 1, kBlockRows);
    const int64_t count = job.arrays.size();
    const Array* const arrays = job.arrays.data();
    const Machine machine(job, block);
    uint16_t* const halves = job.is_bfloat16 ? reinterpret_cast<uint16_t*>(arrays[0].data) : nullptr;

    static thread_local std::vector<uint32_t> distinct;
    if (static_cast<int64_t>(distinct.size()) <= size) distinct.resize(size + 1);
    uint32_t* const rows = distinct.data();
    int64_t total = 0;
    for (int64_t i = 0; i < size; ++i) {
      rows[total] = entries[i].row;
      total += i + 1 == size || entries[i].row != entries[i + 1].row;
    }

    auto prefetch = [&](int64_t i) {
      const int64_t row = rows[std::min(i, total - 1)];
      for (int64_t a = 0; a < count; ++a) {
        if (arrays[a].per_row) {
          Prefetch(arrays[a].data + row, 1);
        } else if (a == 0 && halves != nullptr) {
          PrefetchUnaligned(reinterpret_cast<const char*>(halves + row * stride), 2 * padded_width);
        } else {
          for (int64_t column = 0; column < padded_width; column += N) Prefetch(arrays[a].data + row * stride + column, N);
        }
      }
    };
    const int64_t ahead = std::min(total, Distance(padded_width * count, 96));
    for (int64_t i = 0; i < ahead; ++i) prefetch(i);

    const Entry *next = entries, *const end = entries + size;
    for (int64_t first = 0; first < total; first += block) {
      const int64_t n = std::min(block, total - first);
      for (int64_t r = 0; r < n; ++r) {
        prefetch(first + r + ahead);
        next = SumRow<N>(next, end, padded_width, machine.Register(0) + r * padded_width);
      }
      for (int64_t a = 0; a < count; ++a) {
        float* to = machine.Register(1 + a);
        const float* data = arrays[a].data;
        const uint32_t* row = rows + first;
        if (arrays[a].per_row) {
          for (int64_t r = 0; r < n; ++r) std::memcpy(to + r, data + row[r], 4);
        } else if (a == 0 && halves != nullptr) {
          for (int64_t r = 0; r < n; ++r) {
            CopyRow<Format::kBfloat16>(halves + row[r] * stride, to + r * padded_width, padded_width);
          }
        } else {
          for (int64_t r = 0; r < n; ++r) CopyRow(data + row[r] * stride, to + r * padded_width, padded_width);
        }
      }
      machine.Run(n);
      for (int64_t a = 0; a < count; ++a) {
        const float* from = machine.Register(job.outputs[a]);
        float* data = arrays[a].data;
        const uint32_t* row = rows + first;
        if (arrays[a].per_row) {
          for (int64_t r = 0; r < n; ++r) std::memcpy(data + row[r], from + r, 4);
        } else if (a == 0 && halves != nullptr) {
          const uint32_t seed = job.scalars.back();
          for (int64_t r = 0; r < n; ++r) {
            for (int64_t column = 0; column < padded_width; column += Columns<N>::kWidth) {
              StoreRounded<Columns<N>::kWidth>(from + r * padded_width, halves + row[r] * stride, column, width, seed);
            }
          }
        } else if (width == padded_width) {
          for (int64_t r = 0; r < n; ++r) CopyRow(from + r * padded_width, data + row[r] * stride, padded_width);
        } else {
          for (int64_t r = 0; r < n; ++r) std::memcpy(data + row[r] * stride, from + r * padded_width, 4 * width);
        }
      }
    }
  }
};

template <int N>
struct MergeKernel {
  static void Run(const Entry* entries, int64_t size, int64_t padded_width, int32_t* rows, float* sums) {
    for (const Entry *next = entries, *end = entries + size; next < end; sums += padded_width) {
      *rows++ = static_cast<int32_t>(next->row);
      next = SumRow<N>(next, end, padded_width, sums);
    }
  }
};

void Update(const UpdateJob& job, const Entry* entries, int64_t size) {
  ForWidth<UpdateKernel>(job.padded_width, job, entries, size);
}

void Merge(const Entry* entries, int64_t size, int64_t padded_width, int32_t* rows, float* sums) {
  ForWidth<MergeKernel>(padded_width, entries, size, padded_width, rows, sums);
}
