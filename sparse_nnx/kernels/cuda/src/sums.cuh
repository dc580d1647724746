// Sums a range of entries without atomics, and in an order that depends on nothing but the range.
//
// A team would take too long over a run of thousands of entries with one key. So `partials` first
// sums each aligned chunk of 64 entries that lies inside a run, then each chunk of 64 such sums,
// and so on. A range is then at most two ends on each level. That also keeps long sums accurate.
//
// The generated text defines:
//   Source     the format of the rows that are summed
//   Read(x)    what becomes of each value that is loaded from them
//   kWeighted  whether entries have weights
//   kSorted    whether entry i stands for entry `order[i]` of `sources` and `weights`
//   kLevels    the levels of partial sums that exist

constexpr int kChunk = 64, kChunkBits = 6;  // As in backend.py.

// The operands that every kernel starts with. The partial sums follow, level by level.
enum Operand { kRows, kKeys, kSources, kWeights, kOrder, kPartials };

INLINE const int* Integers(const Launch& launch, int operand) {
  return static_cast<const int*>(launch.at[operand]);
}

struct Term {
  int row;  // Negative for padding.
  float weight;
};

// Adds `load(row) * weight` for terms [from, to), with several loads in flight.
template <typename Terms, typename Load>
INLINE void AddTerms(Row& sum, Index from, Index to, Terms term_at, Load load) {
  _Pragma("unroll 1") for (; from < to; from += kInFlight) {
    Term terms[kInFlight];
    Row rows[kInFlight];
    UNROLLED for (int u = 0; u < kInFlight; ++u) terms[u] = from + u < to ? term_at(from + u) : Term{-1, 0};
    UNROLLED for (int u = 0; u < kInFlight; ++u) rows[u] = terms[u].row < 0 ? Row{} : load(terms[u].row);
    UNROLLED for (int u = 0; u < kInFlight; ++u) {
      const float weight = terms[u].row < 0 ? 0.0f : terms[u].weight;  // Padding's may be NaN.
      FOR_EACH_COLUMN(i) sum[i] += weight * rows[u][i];
    }
  }
}

// Adds items [from, to) of a level: entries on level 0, and partial sums above it.
INLINE void AddLevel(const Launch& launch, int level, Index from, Index to, Row& sum) {
  if (level > 0) {
    auto term_at = [](Index i) { return Term{static_cast<int>(i), 1.0f}; };
    auto load = [&](int row) { return Dense::Load(launch.at[kPartials + level - 1], row); };
    return AddTerms(sum, from, to, term_at, load);
  }
  auto term_at = [&](Index i) {
    const Index entry = kSorted ? Integers(launch, kOrder)[i] : i;
    const float weight = kWeighted ? static_cast<const float*>(launch.at[kWeights])[entry] : 1.0f;
    return Term{Integers(launch, kSources)[entry], weight};
  };
  auto load = [&](int row) {
    Row values = Source::Load(launch.at[kRows], row);
    FOR_EACH_COLUMN(i) values[i] = Read(values[i]);
    return values;
  };
  AddTerms(sum, from, to, term_at, load);
}

// The sum of entries [from, to), which have one key.
INLINE Row SumRun(const Launch& launch, Index from, Index to) {
  Row sum = {};
  UNROLLED for (int level = 0; level <= kLevels; ++level) {
    const Index first = (from + kChunk - 1) / kChunk, last = to / kChunk;
    const bool goes_up = level < kLevels && first < last;
    _Pragma("unroll 1") for (int end = 0; end <= goes_up; ++end) {
      AddLevel(launch, level, end ? last * kChunk : from, goes_up && !end ? first * kChunk : to, sum);
    }
    if (!goes_up) break;
    from = first, to = last;
  }
  return sum;
}
