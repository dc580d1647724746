// Writes a zero. XLA runs it after its operands, which it does not read: see ops/ordering.py.

struct Job {
  unsigned* token;
};

KERNEL(token, 32, Job) {
  if (threadIdx.x == 0) *job.token = 0;
}
