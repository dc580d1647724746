// Copies whole rows between an array in host memory and a dense buffer on the card. Neighbouring
// threads move neighbouring units, so that a row crosses the bus in few transfers.
//
// The generated text defines kUnitBytes, the largest power of two up to 16 that divides a row.

constexpr int kThreads = 256;  // As in host_rows.py.

struct alignas(kUnitBytes) Unit {
  char bytes[kUnitBytes];
};

struct Job {
  Unit* array;
  const int* rows;  // -1 reads as zeros, and is not written.
  Unit* buffer;
  int count, stride, width;  // The rows, and the units in one of `array` and in one of `buffer`.
  int writes;
};

KERNEL(copy_rows, kThreads, Job) {
  const Index at = static_cast<Index>(blockIdx.x) * kThreads + threadIdx.x;
  if (at / job.width >= job.count) return;
  const Index row = job.rows[at / job.width], unit = at % job.width;
  if (row < 0) {
    if (!job.writes) job.buffer[at] = {};
  } else if (job.writes) {
    job.array[row * job.stride + unit] = job.buffer[at];
  } else {
    job.buffer[at] = job.array[row * job.stride + unit];
  }
}
