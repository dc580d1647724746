// The pooled gather. Each block serves one feature.
//
// A bag is shared by a *span* of threads: a team, some teams of one warp, or the block. Their sums
// are joined in a fixed order. A ragged bag that is far too long for its span waits for the block.
//
// The generated text defines `Source`, the table's format, `Read(x)`, what becomes of each value
// that is loaded from it, and `Element`, the type of the results.

constexpr int kMostIdsATeam = 256;  // Of a ragged bag, before the block takes it.
// In a round, each lane loads this many ids, and a team goes through those of its lanes.
constexpr int kIdsALane = kInFlight > kTeamInWarp ? kInFlight / kTeamInWarp : 1;
constexpr int kAtOnce = kInFlight / kIdsALane;  // The lanes whose rows are in flight together.

struct Job {
  const void* table;
  Features features;
};

INLINE float OfInvalid(const Feature& f) { return f.reads_nan ? __int_as_float(0x7fc00000) : 0.0f; }

// A team's part of a bag. Each lane has a part of the divisor. An invalid id makes that NaN.
struct Part {
  Row sum;
  float divisor;
};

// Adds the rows whose numbers some of a team's lanes hold, from lane `source` on. If they are
// `Plain`, none is padding and none has a weight.
template <bool Plain>
INLINE void AddRows(const void* table, const int* rows, const float* weights, int source, Share<LongSum>& sum) {
  Row loaded[kIdsALane][kAtOnce];
  UNROLLED for (int k = 0; k < kIdsALane; ++k) {
    UNROLLED for (int u = 0; u < kAtOnce; ++u) {
      const int row = __shfl_sync(TeamMask(), rows[k], source + u, kTeamInWarp);
      loaded[k][u] = Plain || row >= 0 ? Source::Load(table, row) : Row{};
    }
  }
  UNROLLED for (int k = 0; k < kIdsALane; ++k) {
    UNROLLED for (int u = 0; u < kAtOnce; ++u) {
      const float weight = Plain ? 1.0f : __shfl_sync(TeamMask(), weights[k], source + u, kTeamInWarp);
      FOR_EACH_COLUMN(i) sum[i].recent += weight * Read(loaded[k][u][i]);
    }
  }
}

// `lanes` neighbouring lanes load the ids in [from, to) together. This is lane `lane` of them.
INLINE Part SumIds(const void* table, const Feature& f, unsigned from, unsigned to, int lane, int lanes) {
  constexpr int kRoundsBetweenCarries = 32 / (kIdsALane * kTeamInWarp) + 1;
  const int* const ids = f.ids;
  const float* const given = f.weights;
  const unsigned limit = f.rows, first_row = f.first_row, in_team = lane % kTeamInWarp;
  Share<LongSum> sum;
  LongSum divisor;
  int rounds = 0;
  NOT_UNROLLED for (unsigned first = from + lane - in_team; first < to; first += kIdsALane * lanes) {
    int rows[kIdsALane];
    float weights[kIdsALane];
    bool is_plain = given == nullptr;
    UNROLLED for (int k = 0; k < kIdsALane; ++k) {
      const unsigned at = first + in_team + k * lanes, id = at < to ? ids[at] : -1;
      const bool is_row = id < limit;
      rows[k] = is_row ? first_row + id : -1, is_plain &= is_row;
      weights[k] = !is_row ? 0.0f : given != nullptr ? given[at] : 1.0f;
      divisor.recent += is_row || id == -1 ? f.DivisorTerm(weights[k]) : OfInvalid(f);
    }
    // How many of the team's first lanes are plain, and how many have any id.
    const unsigned plain_lanes = __ballot_sync(TeamMask(), is_plain) >> (threadIdx.x % 32 - in_team);
    const int count = to - first < kTeamInWarp ? to - first : kTeamInWarp;
    const int plain = Min(__popc(plain_lanes & ~(plain_lanes + 1)), count);
    int source = 0;
    NOT_UNROLLED for (; source + kAtOnce <= plain; source += kAtOnce) AddRows<true>(table, rows, weights, source, sum);
    NOT_UNROLLED for (; source < count; source += kAtOnce) AddRows<false>(table, rows, weights, source, sum);
    if (++rounds < kRoundsBetweenCarries) continue;
    FOR_EACH_COLUMN(i) sum[i].Carry();
    divisor.Carry(), rounds = 0;
  }
  Part part = {{}, divisor.Value()};
  FOR_EACH_COLUMN(i) part.sum[i] = sum[i].Value();
  return part;
}

INLINE void Finish(const Feature& f, Index bag, Part part) {
  const float scale = part.divisor == part.divisor ? f.Scale(part.divisor) : part.divisor;
  FOR_EACH_COLUMN(i) part.sum[i] *= scale;
  StoreExact(static_cast<Element*>(f.pooled), bag, f.width, part.sum);
}

// A team that is a whole block does this in each of its warps, for that warp's columns.
INLINE void PoolInWarp(const void* table, const Feature& f, Index bag, unsigned from, unsigned to) {
  const int lanes = kTeam >= 32 ? 32 : f.span, lane = threadIdx.x & (lanes - 1);
  Part part = SumIds(table, f, from, to, lane, lanes);
  const unsigned mask = MaskOfLanes(lanes);
  NOT_UNROLLED for (int away = kTeam; away < lanes; away *= 2) {
    FOR_EACH_COLUMN(i) part.sum[i] += __shfl_xor_sync(mask, part.sum[i], away);
  }
  if (f.combiner != kSum) {
    NOT_UNROLLED for (int away = 1; away < lanes; away *= 2) part.divisor += __shfl_xor_sync(mask, part.divisor, away);
  } else {
    part.divisor = __ballot_sync(mask, part.divisor != part.divisor) & mask ? __int_as_float(0x7fc00000) : 0.0f;
  }
  if (lane < kTeam) Finish(f, bag, part);
}

INLINE void PoolInBlock(const void* table, const Feature& f, Index bag) {
  Part part = SumIds(table, f, f.StartOf(bag), f.StartOf(bag + 1), threadIdx.x, kBlock);
  SumOverTeams<kBlock>(part.sum);
  part.divisor = SumOverBlock<kBlock>(part.divisor);
  if (threadIdx.x >= kTeam) return;
  part.divisor = __shfl_sync(TeamMask(), part.divisor, 0, kTeamInWarp);
  Finish(f, bag, part);
}

// Bags of one id. A team takes several, to keep its loads in flight.
INLINE void CopyRows(const void* table, const Feature& f, Index block) {
  constexpr int kTeams = kBlock / kTeam;
  const Index first = block * kTeams * kInFlight + threadIdx.x / kTeam;
  int ids[kInFlight];
  Row rows[kInFlight];
  UNROLLED for (int u = 0; u < kInFlight; ++u) ids[u] = first + u * kTeams < f.count ? f.ids[first + u * kTeams] : -1;
  UNROLLED for (int u = 0; u < kInFlight; ++u) rows[u] = f.IsRow(ids[u]) ? Source::Load(table, f.first_row + ids[u]) : Row{};
  UNROLLED for (int u = 0; u < kInFlight; ++u) {
    const float of_no_row = ids[u] == -1 ? 0.0f : OfInvalid(f);
    FOR_EACH_COLUMN(i) rows[u][i] = f.IsRow(ids[u]) ? Read(rows[u][i]) : of_no_row;
    if (first + u * kTeams < f.count) StoreExact(static_cast<Element*>(f.pooled), first + u * kTeams, f.width, rows[u]);
  }
}

KERNEL(gather, kBlock, Job) {
  const int index = job.features.OfBlock();
  const Feature& f = job.features.at[index];
  const int block = blockIdx.x - f.first_block;
  if (f.span == 0) return CopyRows(job.table, f, block);

  const int bags_a_block = kBlock / f.span, first = block * bags_a_block;
  const unsigned bag = first + threadIdx.x / f.span;
  if (job.features.HasBadOffsets(index)) {
    if (bag < f.count && threadIdx.x % f.span < kTeam) Finish(f, bag, {{}, OfInvalid(f)});
    return;
  }
  auto is_for_block = [&](unsigned ids) {
    return kTeam < kBlock && (f.span == kBlock || (f.offsets != nullptr && ids > kMostIdsATeam * (f.span / kTeam)));
  };
  bool waits = false;
  if (bag < f.count) {
    const unsigned from = f.StartOf(bag), to = f.StartOf(bag + 1);
    waits = is_for_block(to - from);
    if (!waits) PoolInWarp(job.table, f, bag, from, to);
  }
  if constexpr (kTeam < kBlock) {
    if (f.offsets == nullptr ? f.span < kBlock : !AnyInBlock<kBlock>(waits)) return;
    NOT_UNROLLED for (unsigned own = first; own < first + bags_a_block && own < f.count; ++own) {
      if (is_for_block(f.StartOf(own + 1) - f.StartOf(own))) PoolInBlock(job.table, f, own);
    }
  }
}
