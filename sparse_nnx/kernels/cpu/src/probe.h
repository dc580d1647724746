// Seeks keys in a vocabulary's buckets. kernels/buckets.py describes those.
#ifndef SPARSE_NNX_PROBE_H_
#define SPARSE_NNX_PROBE_H_

#include <algorithm>
#include <cstdint>

namespace sparse_nnx {

constexpr int kCells = 16;

struct Bucket {
  int32_t low[kCells], high[kCells], state[kCells], time[kCells];

  // A bit for each cell whose key has that low half.
  uint32_t Candidates(int32_t wanted) const {
    typedef int32_t Four __attribute__((vector_size(16), aligned(4), may_alias));
    Four bits = {};
    for (int i = 0; i < kCells; i += 4) {
      bits |= (*reinterpret_cast<const Four*>(low + i) == wanted) & (Four{1, 2, 4, 8} << i);
    }
    return bits[0] | bits[1] | bits[2] | bits[3];
  }
};

struct ProbeJob {
  Bucket* buckets;
  const int32_t *rows, *low, *high;  // Two rows for each key, of which -1 is none.
  const int32_t* now;                // A time for each key, or null if nothing is to be written.
  int32_t *states, *cells;
};

// Each key waits for memory twice: for the low halves of both buckets, and then for the rest of
// the one that matches. So each turn works on three keys, at different stages.
inline void Probe(const ProbeJob job, int64_t first, int64_t last) {
  constexpr int64_t kAhead = 32;
  uint32_t candidates[kAhead];
  auto bucket = [&](int64_t i, int which) { return job.buckets + std::max(job.rows[2 * i + which], 0); };
  for (int64_t i = first - 2 * kAhead; i < last; ++i) {
    if (i >= first) {
      int32_t state = 0, own = -1;
      for (uint32_t left = candidates[i % kAhead]; left != 0; left &= left - 1) {
        const int index = __builtin_ctz(left), cell = index % kCells;
        Bucket& found = *bucket(i, index / kCells);
        if (found.high[cell] != job.high[i] || found.state[cell] == 0) continue;
        state = found.state[cell], own = index;
        // Threads that have the same key write the same value. Reading first keeps the line shared.
        if (job.now != nullptr && __atomic_load_n(found.time + cell, __ATOMIC_RELAXED) != job.now[i]) {
          __atomic_store_n(found.time + cell, job.now[i], __ATOMIC_RELAXED);
        }
        break;
      }
      job.states[i] = state, job.cells[i] = own;
    }
    if (const int64_t next = i + kAhead; next >= first && next < last) {
      const uint32_t one = job.rows[2 * next] < 0 ? 0 : bucket(next, 0)->Candidates(job.low[next]);
      const uint32_t two = job.rows[2 * next + 1] < 0 ? 0 : bucket(next, 1)->Candidates(job.low[next]);
      candidates[next % kAhead] = one | two << kCells;
      const Bucket* likely = bucket(next, one == 0);
      __builtin_prefetch(likely->high);
      __builtin_prefetch(likely->state);
      if (job.now != nullptr) __builtin_prefetch(likely->time);
    }
    if (const int64_t later = i + 2 * kAhead; later < last) {
      __builtin_prefetch(bucket(later, 0));
      __builtin_prefetch(bucket(later, 1));
    }
  }
}

}  // namespace sparse_nnx

#endif  // SPARSE_NNX_PROBE_H_
