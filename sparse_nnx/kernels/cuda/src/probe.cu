// Seeks keys in a vocabulary's buckets, which kernels/buckets.py describes.
// Eight lanes share a key, and each compares four of the cells in its two buckets.

constexpr int kThreads = 256, kLanesAKey = 8;  // As in backend.py.

struct alignas(16) Four {
  int at[4];
};

struct Bucket {
  Four low[4], high[4], state[4], time[4];
};

struct Job {
  Bucket* buckets;
  const int *rows, *low, *high;  // Two rows for each key, of which -1 is none.
  const int* now;                // A time for each key, or null if nothing is to be written.
  int *states, *cells;
  int count, limit;  // Of keys, and of buckets.
};

KERNEL(probe, kThreads, Job) {
  const Index key = (static_cast<Index>(blockIdx.x) * kThreads + threadIdx.x) / kLanesAKey;
  if (key >= job.count) return;
  const int lane = threadIdx.x % kLanesAKey, part = lane % 4, row = job.rows[2 * key + lane / 4];
  int state = 0, cell = 0;  // The cell counts from 1 here, so that the lanes can add theirs up.
  if (row >= 0 && row < job.limit) {
    Bucket& bucket = job.buckets[row];
    const Four low = bucket.low[part];
    UNROLLED for (int i = 0; i < 4; ++i) {
      if (low.at[i] != job.low[key] || bucket.high[part].at[i] != job.high[key]) continue;
      if (bucket.state[part].at[i] == 0) continue;
      state = bucket.state[part].at[i], cell = 4 * lane + i + 1;
      if (job.now != nullptr) bucket.time[part].at[i] = job.now[key];  // Equal keys write equal times.
    }
  }
  state = SumOverLanes<kLanesAKey>(state), cell = SumOverLanes<kLanesAKey>(cell);
  if (lane == 0) job.states[key] = state, job.cells[key] = cell - 1;
}
