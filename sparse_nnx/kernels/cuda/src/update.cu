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
  Gradient gradients[kGradients];

  INLINE int RowAt(Index i) const { return i >= 0 && i < size ? rows[i] : -1; }
  INLINE Row GradientOf(int bag) const {
    const Gradient& own = gradients[LastAtMost(count, bag, [&](int k) { return gradients[k].first_bag; })];
    return LoadExact(own.values, bag - own.first_bag, own.width);
  }
};

KERNEL(update, kBlock, Job) {
  const Index chunk = (static_cast<Index>(blockIdx.x) * kBlock + threadIdx.x) / kTeam;
  const Index from = chunk * job.chunk, to = Min(from + job.chunk, job.size);
  if (job.RowAt(from) < 0 || (job.enabled != nullptr && !*job.enabled)) return;
  const int continued = job.RowAt(from - 1);  // The row whose run may have begun in an earlier chunk.
  int rows[kInFlight + 1], bags[kInFlight];
  auto load_entries = [&](Index at) {
    UNROLLED for (int u = 0; u <= kInFlight; ++u) rows[u] = job.RowAt(at + u);
    UNROLLED for (int u = 0; u < kInFlight; ++u) bags[u] = at + u < to ? job.bags[at + u] : 0;
  };
  load_entries(from);
  Row sum = {};
  NOT_UNROLLED for (Index at = from; at < to; at += kInFlight) {
    Row gradients[kInFlight];
    State old[kInFlight];
    float weights[kInFlight];
    int own[kInFlight];
    bool ends[kInFlight];
    UNROLLED for (int u = 0; u < kInFlight; ++u) {
      own[u] = at + u < to ? rows[u] : -1, ends[u] = rows[u] != rows[u + 1];
      if (own[u] < 0) continue;
      if (ends[u] && own[u] != continued) old[u] = ReadState(job.arrays, own[u]);
      gradients[u] = job.GradientOf(bags[u]);
      weights[u] = job.weights != nullptr ? job.weights[at + u] : 1.0f;
    }
    load_entries(at + kInFlight);
    UNROLLED for (int u = 0; u < kInFlight; ++u) {
      if (own[u] < 0) continue;
      FOR_EACH_COLUMN(i) sum[i] += weights[u] * gradients[u][i];
      if (!ends[u] && at + u + 1 < to) continue;
      if (own[u] == continued) {
        Partial::Store(job.heads, chunk, sum);
      } else if (ends[u]) {
        RunRule(job.words, sum, old[u], job.arrays, own[u], at + u);
      } else {
        Partial::Store(job.tails, chunk, sum);
      }
      sum = {};
    }
  }
}

constexpr int kFinishBlock = 256, kFinishTeams = kFinishBlock / kTeam;  // As in backend.py.
constexpr int kMostHeadsATeam = 16;

// The sum of every `step`th head in [from, to).
INLINE Row SumHeads(const Job& job, Index from, Index to, int step) {
  constexpr int kAtOnce = kLoads == 1 ? 8 : kLoads == 2 ? 4 : 1;
  Share<LongSum> sum;
  NOT_UNROLLED for (; from < to; from += kAtOnce * step) {
    Row heads[kAtOnce];
    UNROLLED for (int u = 0; u < kAtOnce; ++u) {
      heads[u] = from + u * step < to ? Partial::Load(job.heads, from + u * step) : Row{};
    }
    FOR_EACH_COLUMN(i) {
      UNROLLED for (int u = 0; u < kAtOnce; ++u) sum[i].recent += heads[u][i];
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
  __shared__ float parts[kPack][kFinishBlock];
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
    UNROLLED for (int i = 0; i < kOwn; i += kPack) {
      UNROLLED for (int j = 0; j < kPack; ++j) parts[j][threadIdx.x] = sum[i + j];
      __syncthreads();  // Every team's part is there.
      NOT_UNROLLED for (int other = 1; other < kFinishTeams && team == 0; ++other) {
        UNROLLED for (int j = 0; j < kPack; ++j) sum[i + j] += parts[j][other * kTeam + Lane()];
      }
      __syncthreads();
    }
    if (team == 0) FinishRun(job, from - 1, sum);
  }
}
