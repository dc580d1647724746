// Dot products of rows with queries: for a few ids of each query, or for every row of a table.

// An integer row's scale and offset. Other rows have 1 and 0.
template <Format kFormat>
SPARSE_NNX_INLINE std::array<float, 2> FactorsOf(const GatherJob& job, const char* row) {
  std::array<float, 2> factors = {1.0f, 0.0f};
  if constexpr (kFormat == Format::kInt8 || kFormat == Format::kInt4) std::memcpy(&factors, row + job.code_bytes, sizeof factors);
  return factors;
}

inline float SumOf(const float* x, int64_t count) { return static_cast<float>(std::accumulate(x, x + count, 0.0)); }

// The lanes of the result add up to the dot product of a row, or of its codes, with a query.
template <Format kFormat, int N>
SPARSE_NNX_INLINE auto ProductsOf(const GatherJob& job, const char* row, const float* query) {
  Columns<N> values;
  values.template Load<kFormat>(row, 0);
  auto products = values.Products(query);
  for (int64_t column = N; __builtin_expect(column < job.padded_width, 0); column += N) {
    values.template Load<kFormat>(row, column);
    products += values.Products(query + column);
  }
  return products;
}

// The dot product of a row with a query whose elements add up to `query_sum`.
template <Format kFormat, int N>
SPARSE_NNX_INLINE float Dot(const GatherJob& job, const char* row, const float* query, float query_sum) {
  const float dot = SumOfLanes<Columns<N>::kWidth>(ProductsOf<kFormat, N>(job, row, query));
  if constexpr (kFormat == Format::kFloat32 || kFormat == Format::kBfloat16) return dot;
  const auto [scale, offset] = FactorsOf<kFormat>(job, row);
  return scale * dot + offset * query_sum;
}

// Lane i of the result is the sum of the lanes of `parts[i]`. It overwrites them.
template <int Half = kLanes / 2>
SPARSE_NNX_INLINE F SumEach(F* parts) {
  const auto is_upper = (LaneNumbers<kLanes>() & Half) != 0;
#pragma GCC unroll 8
  for (int i = 0; i < Half; ++i) {
    const F stays = is_upper ? parts[i + Half] : parts[i], moves = is_upper ? parts[i] : parts[i + Half];
    F moved;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) moved[lane] = moves[lane ^ Half];
    parts[i] = stays + moved;
  }
  if constexpr (Half > 1) return SumEach<Half / 2>(parts);
  return parts[0];
}

template <Format kFormat>
struct ScoresIn {
  template <int N>
  struct ForIds {
    static void Run(const GatherJob& job, const Group& group, int64_t first, int64_t last, float* out) {
      const char* const table = job.table + group.first_row * job.row_bytes;
      const int64_t ahead = Distance(job.row_bytes / 4, 64 * kReach), stop = last * group.length;
      for (int64_t bag = first; bag < last; ++bag) {
        const float* const query = reinterpret_cast<const float*>(group.values) + bag * job.padded_width;
        const float query_sum = BitsOf(kFormat) <= 8 ? SumOf(query, job.padded_width) : 0.0f;
        for (int64_t e = bag * group.length; e < (bag + 1) * group.length; ++e) {
          const uint32_t id = group.ids[e], coming = group.ids[std::min(e + ahead, stop - 1)];
          if (coming < group.limit) PrefetchUnaligned(table + coming * job.row_bytes, job.row_bytes);
          const float of_no_row = group.reads_nan && id != UINT32_MAX ? NAN : 0.0f;
          out[e] = id < group.limit ? Dot<kFormat, N>(job, table + id * job.row_bytes, query, query_sum) : of_no_row;
        }
      }
    }
  };

  // For a few queries, memory is the limit. The lanes are columns, and a row is read where it lies.
  // The sums of `kLanes` rows are finished together, since each alone is a long chain of additions.
  template <int N>
  struct FewQueries {
    static void Run(const ScanJob& shared, int64_t first, int64_t last, BestRows* best) {
      const GatherJob job = shared.table;
      constexpr int64_t kAheadBytes = 4096 * kReach;
      std::vector<float> sums;
      for (int64_t q = 0; q < shared.count; ++q) sums.push_back(SumOf(shared.queries + q * job.padded_width, job.padded_width));
      const char* const end = job.table + last * job.row_bytes;
      for (int64_t start = first; start < last; start += kLanes) {
        const int64_t count = std::min<int64_t>(kLanes, last - start);
        for (int64_t q = 0; q < shared.count; ++q) {
          const float* const query = shared.queries + q * job.padded_width;
          F parts[kLanes];
          float scales[kLanes], offsets[kLanes];
          for (int r = 0; r < kLanes; ++r) {
            const char* const row = job.table + (start + std::min<int64_t>(r, count - 1)) * job.row_bytes;
            if (q == 0 && end - row > kAheadBytes + job.row_bytes) PrefetchBytes(row + kAheadBytes, (job.row_bytes + 63) & ~63);
            const auto products = ProductsOf<kFormat, N>(job, row, query);
            parts[r] = F{};
            std::memcpy(parts + r, &products, sizeof products);
            const auto [scale, offset] = FactorsOf<kFormat>(job, row);
            scales[r] = scale, offsets[r] = offset;
          }
          F scores = SumEach(parts);
          if constexpr (BitsOf(kFormat) <= 8) scores = Load(scales) * scores + Load(offsets) * sums[q];
          if (SumOfLanes<kLanes>(scores <= best->thresholds()[q] ? F{} : Splat(1.0f)) == 0) continue;
          for (int r = 0; r < count; ++r) {
            if (!(scores[r] <= best->thresholds()[q])) best->Offer(q, start + r, scores[r]);
          }
        }
      }
    }
  };

  // Writes rows as floats, `padded_width` apart.
  template <int N>
  struct Decoder {
    static void Run(const GatherJob& job, int64_t first, int64_t count, float* out) {
      for (int64_t r = 0; r < count; ++r) {
        const char* const row = job.table + (first + r) * job.row_bytes;
        const auto [scale, offset] = FactorsOf<kFormat>(job, row);
        for (int64_t column = 0; column < job.padded_width; column += N) {
          Columns<N> values;
          values.AddToAll(offset);
          values.template Add<kFormat>(scale, row, column);
          values.Write(out + r * job.padded_width + column);
        }
      }
    }
  };

  static void Dots(const GatherJob& job, const Group& group, int64_t first, int64_t last, float* out) {
    ForWidth<ForIds>(job.padded_width, job, group, first, last, out);
  }
  static void ScanFew(const ScanJob& job, int64_t first, int64_t last, BestRows* best) {
    ForWidth<FewQueries>(job.table.padded_width, job, first, last, best);
  }
  static void Decode(const GatherJob& job, int64_t first, int64_t count, float* out) {
    ForWidth<Decoder, 16>(job.padded_width, job, first, count, out);
  }
};

template <typename Use>
void InFormat(Format format, Use use) {
  switch (format) {
    case Format::kBfloat16: return use(ScoresIn<Format::kBfloat16>{});
    case Format::kInt8: return use(ScoresIn<Format::kInt8>{});
    case Format::kInt4: return use(ScoresIn<Format::kInt4>{});
    default: return use(ScoresIn<Format::kFloat32>{});
  }
}

void Dots(const GatherJob& job, const Group& group, int64_t first, int64_t last, float* out) {
  InFormat(job.format, [&](auto kernels) { kernels.Dots(job, group, first, last, out); });
}

// For many queries, arithmetic is the limit. The lanes are queries, and the sums of a tile of rows
// and of two vectors of queries fill most of the registers.
constexpr int kTileRows = kLanes == 16 ? 12 : 6;

SPARSE_NNX_INLINE void ScoreTile(const ScanJob& job, const float* rows, int64_t first_row, int64_t real_rows,
                                 int64_t first_query, BestRows& best, Upcoming& upcoming) {
  const int64_t padded_width = job.table.padded_width;
  const float* queries = job.transposed + first_query / kQueryTile * padded_width * kQueryTile + first_query % kQueryTile;
  F sums[kTileRows][2] = {};
  for (int64_t column = 0; column < job.width; ++column, queries += kQueryTile) {
    const F left = Load(queries), right = Load(queries + kLanes);
    upcoming.Fetch();
#pragma GCC unroll 16
    for (int r = 0; r < kTileRows; ++r) {
      const float x = rows[r * padded_width + column];
      sums[r][0] += x * left, sums[r][1] += x * right;
    }
  }
  const F thresholds[2] = {Load(best.thresholds() + first_query), Load(best.thresholds() + first_query + kLanes)};
  I all_lose = I{} - 1;
  float scores[kTileRows][2 * kLanes];
#pragma GCC unroll 16
  for (int r = 0; r < kTileRows; ++r) {
    all_lose &= (sums[r][0] <= thresholds[0]) & (sums[r][1] <= thresholds[1]);
    Store(scores[r], sums[r][0]), Store(scores[r] + kLanes, sums[r][1]);
  }
  uint32_t hopeful = 0;  // A bit for each lane.
  for (int lane = 0; lane < kLanes; ++lane) hopeful |= uint32_t{all_lose[lane] == 0} << lane;
  for (; hopeful != 0; hopeful &= hopeful - 1) {
    for (int q = __builtin_ctz(hopeful); q < 2 * kLanes && first_query + q < job.count; q += kLanes) {
      for (int r = 0; r < real_rows; ++r) {
        if (!(scores[r][q] <= best.thresholds()[first_query + q])) best.Offer(first_query + q, first_row + r, scores[r][q]);
      }
    }
  }
}

void Scan(const ScanJob& job, int64_t first, int64_t last, BestRows& best) {
  const GatherJob& table = job.table;
  if (job.count <= kLanes / 2) return InFormat(table.format, [&](auto kernels) { kernels.ScanFew(job, first, last, &best); });
  std::vector<float> rows(kTileRows * table.padded_width);
  std::vector<const void*> lines;
  for (int64_t start = first; start < last; start += kTileRows) {
    const int64_t count = std::min<int64_t>(kTileRows, last - start);
    InFormat(table.format, [&](auto kernels) { kernels.Decode(table, start, count, rows.data()); });
    lines.clear();
    const int64_t from = std::min(start + 2 * kTileRows, last), to = std::min(from + kTileRows, last);
    for (int64_t byte = from * table.row_bytes; byte < to * table.row_bytes; byte += 64) lines.push_back(table.table + byte);
    Upcoming upcoming{lines.data(), lines.data() + lines.size()};
    for (int64_t q = 0; q < job.count; q += 2 * kLanes) ScoreTile(job, rows.data(), start, count, q, best, upcoming);
  }
}
