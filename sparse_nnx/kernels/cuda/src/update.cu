// Sums the gradient of each row, and hands it to a rule. It takes two launches.
//
// A team takes a chunk of sorted entries, whatever their rows, so all teams have the same work. It
// runs the rule on each run of equal rows that lies inside its chunk. Of a run that crosses an edge
// it leaves a partial sum: a *tail* in the chunk where the run begins, and a *head* in each later
// one. The second launch adds those up. Each row has one writer, and each sum a fixed order.
//
// The generated text defines kGradients, the most that the parameter has room for, kArrays, and:
//   Element                                                the type of the gradients
//   State                                                  a row of the table and of each slot
//   ReadState(arrays, row)                                 loads it
//   RunRule(words, gradient, old, arrays, row, position)   stores the new one. `position` is that
//                                                          of one of the row's entries.

struct Gradient {
  const Element* values;
  int first_bag, width;
};

struct Job {
  const int* rows;
  const int* bags;
  const float* weights;  // Null for ones.
  const bool* enabled;   // Null for true.
  const int* words;      // The rule's scalars.
  float *heads, *tails;
  void* arrays[kArrays];
  int size, chunk, count;
  int bags_each;  // If all gradients have the same number of bags, that. Otherwise 0.
  Gradient gradients[kGradients];

  INLINE int RowAt(Index i) const { return i >= 0 && i < size ? rows[i] : -1; }
};

// A sorted entry, with all that a team needs of it.
struct alignas(16) Entry {
  int row;       // -1 for padding.
  int gradient;  // Twice its index, plus 1 if the row's run ends here.
  int bag;       // In that gradient.
  float weight;
};

INLINE Entry LoadEntry(const Job& job, Index at) {
  const int row = job.RowAt(at);
  if (row < 0) return {-1};
  const int bag = job.bags[at];
  const int index = job.bags_each > 0 ? bag / job.bags_each
                                      : LastAtMost(job.count, bag, [&](int k) { return job.gradients[k].first_bag; });
  return {row, 2 * index + (row != job.RowAt(at + 1)), bag - job.gradients[index].first_bag,
          job.weights != nullptr ? job.weights[at] : 1.0f};
}

// A warp loads the next few entries of each of its teams together, as whole sectors of memory. So
// each entry is loaded, and its gradient found, by one lane and not by all.
constexpr int kTeamsAWarp = 32 / kTeamInWarp;
constexpr int kStaged = kTeamInWarp == 1 ? 4 : kTeamInWarp < 8 ? 8 : kTeamInWarp;  // For each team.
constexpr int kAtOnce = kInFlight < kStaged ? kInFlight : kStaged;

KERNEL(update, kBlock, Job) {
  __shared__ Entry of_warps[kBlock / 32][kTeamsAWarp][kStaged + 1];  // One more, so that teams read different banks.
  auto& staged = of_warps[threadIdx.x / 32];
  const int lane = threadIdx.x % 32, team = lane / kTeamInWarp;
  const Index chunk = (static_cast<Index>(blockIdx.x) * kBlock + threadIdx.x) / kTeam;
  const Index from = chunk * job.chunk, warp_from = from - team * job.chunk;
  if (job.RowAt(warp_from) < 0 || (job.enabled != nullptr && !*job.enabled)) return;
  const int continued = job.RowAt(from - 1);  // The row whose run may have begun in an earlier chunk.
  Row sum = {};
  NOT_UNROLLED for (int done = 0; done < job.chunk; done += kStaged) {
    __syncwarp(kWholeWarp);
    UNROLLED for (int i = lane; i < lane + kTeamsAWarp * kStaged; i += 32) {
      const int step = done + i % kStaged;
      staged[i / kStaged][i % kStaged] = LoadEntry(job, step < job.chunk ? warp_from + i / kStaged * job.chunk + step : -1);
    }
    __syncwarp(kWholeWarp);  // The entries are staged.
    NOT_UNROLLED for (int first = 0; first < kStaged && staged[team][first].row >= 0; first += kAtOnce) {
      Entry entries[kAtOnce];
      Row gradients[kAtOnce];
      State old[kAtOnce];
      UNROLLED for (int u = 0; u < kAtOnce; ++u) {
        const Entry entry = entries[u] = staged[team][first + u];
        if (entry.row < 0) continue;
        if (entry.gradient & 1 && entry.row != continued) old[u] = ReadState(job.arrays, entry.row);
        const Gradient& own = job.gradients[entry.gradient >> 1];
        gradients[u] = LoadExact(own.values, entry.bag, own.width);
      }
      UNROLLED for (int u = 0; u < kAtOnce; ++u) {
        const Entry entry = entries[u];
        if (entry.row < 0) continue;
        FOR_EACH_COLUMN(i) sum[i] += entry.weight * gradients[u][i];
        const bool ends = entry.gradient & 1;
        if (!ends && done + first + u + 1 < job.chunk) continue;
        if (entry.row == continued) {
          Partial::Store(job.heads, chunk, sum);
        } else if (ends) {
          RunRule(job.words, sum, old[u], job.arrays, entry.row, from + done + first + u);
        } else {
          Partial::Store(job.tails, chunk, sum);
        }
        sum = {};
      }
    }
  }
}

constexpr int kFinishBlock = kTeam > 32 ? kTeam : 256;  // As in backend.py.
constexpr int kFinishTeams = kFinishBlock / kTeam;
constexpr int kMostHeadsATeam = 16;

// The sum of every `step`th head in [from, to).
INLINE Row SumHeads(const Job& job, Index from, Index to, int step) {
  constexpr int kHeads = kLoads == 1 ? 8 : kLoads == 2 ? 4 : 1;
  Share<LongSum> sum;
  NOT_UNROLLED for (; from < to; from += kHeads * step) {
    Row heads[kHeads];
    UNROLLED for (int u = 0; u < kHeads; ++u) {
      heads[u] = from + u * step < to ? Partial::Load(job.heads, from + u * step) : Row{};
    }
    FOR_EACH_COLUMN(i) {
      UNROLLED for (int u = 0; u < kHeads; ++u) sum[i].recent += heads[u][i];
      sum[i].Carry();
    }
  }
  Row total;
  FOR_EACH_COLUMN(i) total[i] = sum[i].Value();
  return total;
}

// Runs the rule on the row whose run begins in `chunk`, given the sum of its heads.
INLINE void FinishRun(const Job& job, Index chunk, Row sum) {
  const Index position = (chunk + 1) * job.chunk - 1;
  const int row = job.rows[position];
  State old = ReadState(job.arrays, row);
  const Row tail = Partial::Load(job.tails, chunk);
  FOR_EACH_COLUMN(i) sum[i] += tail[i];
  RunRule(job.words, sum, old, job.arrays, row, position);
}

// A team for each chunk. It finishes a short run that begins there, and its block a long one.
KERNEL(finish_update, kFinishBlock, Job) {
  __shared__ int heads_of_long_run[kFinishTeams];
  if (job.enabled != nullptr && !*job.enabled) return;
  const int team = threadIdx.x / kTeam;
  const Index first_chunk = static_cast<Index>(blockIdx.x) * kFinishTeams, chunk = first_chunk + team;
  const int row = job.RowAt((chunk + 1) * job.chunk - 1);
  auto has_head = [&](Index later) { return job.RowAt((chunk + later) * job.chunk) == row; };
  int heads = 0;
  if (row >= 0 && has_head(1) && job.RowAt(chunk * job.chunk - 1) != row) {
    int step = 1;  // It gallops, since most runs are short.
    for (heads = 1; has_head(heads + step); step *= 2) heads += step;
    for (step /= 2; step > 0; step /= 2) heads += has_head(heads + step) ? step : 0;
  }
  if (Lane() == 0) heads_of_long_run[team] = heads > kMostHeadsATeam ? heads : 0;
  if (heads > 0 && heads <= kMostHeadsATeam) FinishRun(job, chunk, SumHeads(job, chunk + 1, chunk + 1 + heads, 1));
  __syncthreads();  // The long runs are known.

  NOT_UNROLLED for (int owner = 0; owner < kFinishTeams; ++owner) {
    if (heads_of_long_run[owner] == 0) continue;
    const Index from = first_chunk + owner + 1;
    Row sum = SumHeads(job, from + team, from + heads_of_long_run[owner], kFinishTeams);
    SumOverTeams<kFinishBlock>(sum);
    if (team == 0) FinishRun(job, from - 1, sum);
  }
}
