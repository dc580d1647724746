// For each range of rows, sums what squares.cuh wrote and counts the distinct rows, in a few parts.

constexpr int kThreads = 256;  // As in backend.py.

struct Job {
  const int* rows;  // Sorted, and then -1s.
  const float* squares;
  const int* bounds;  // The first row of each range, and then the end of the last.
  float* sums;        // `[ranges, parts]`, as is the next.
  int* distinct;
  int size, parts;

  // The position of the first entry whose row is at least `row`.
  INLINE Index Find(int row) const {
    return LastAtMost(size + 1, row, [&](int k) { return Index{static_cast<unsigned>(rows[k - 1])} + 1; });
  }
};

KERNEL(sum_norms, kThreads, Job) {
  const int range = blockIdx.x / job.parts;
  const Index from = job.Find(job.bounds[range]), to = job.Find(job.bounds[range + 1]);
  LongSum sum;
  int distinct = 0;
  for (Index i = from + blockIdx.x % job.parts * kThreads + threadIdx.x; i < to; i += job.parts * kThreads) {
    sum.recent += job.squares[i];
    sum.Carry();
    distinct += i == from || job.rows[i] != job.rows[i - 1];
  }
  const float total = SumOverBlock<kThreads>(sum.Value());
  distinct = SumOverBlock<kThreads>(distinct);
  if (threadIdx.x == 0) job.sums[blockIdx.x] = total, job.distinct[blockIdx.x] = distinct;
}
