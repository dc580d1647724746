// Puts new keys into the cells of a vocabulary's buckets. kernels/cells.py explains the choices.
#ifndef SPARSE_NNX_CELLS_H_
#define SPARSE_NNX_CELLS_H_

#include <algorithm>
#include <cstdint>

#include "probe.h"

namespace sparse_nnx {

// After the keys come the arrays of a `CellRequest`, and those of a `Placed`.
struct PlaceJob {
  Bucket* buckets;
  const int32_t *pairs, *low, *high;
  const int32_t *wanted_state, *min_count, *time;
  int32_t *cell, *state, *forgets;
};

inline uint32_t Staleness(const Bucket& bucket, int cell, uint32_t now) {
  constexpr uint32_t kGolden = 0x9E3779B9;
  const uint32_t low = bucket.low[cell], high = bucket.high[cell], seen = bucket.time[cell];
  const bool lasts = (((low * kGolden) ^ high) + seen * seen) * kGolden >> 29 == 0 || bucket.state[cell] < -1;
  const uint32_t age = std::min(now - seen, uint32_t{1} << 26);
  return lasts ? age : age << 5;
}

inline void PlaceOne(const PlaceJob& job, int64_t i) {
  job.cell[i] = -1, job.state[i] = 0, job.forgets[i] = 0;
  if (job.pairs[2 * i] < 0 || job.pairs[2 * i + 1] < 0) return;
  Bucket* const two[2] = {job.buckets + job.pairs[2 * i], job.buckets + job.pairs[2 * i + 1]};
  auto state_at = [&](int cell) -> int32_t& { return two[cell / kCells]->state[cell % kCells]; };
  const int32_t min_count = job.min_count[i], time = job.time[i];

  int own = -1;
  for (uint32_t left = two[0]->Candidates(job.low[i]) | two[1]->Candidates(job.low[i]) << kCells; left != 0; left &= left - 1) {
    const int cell = __builtin_ctz(left);
    if (two[cell / kCells]->high[cell % kCells] == job.high[i] && state_at(cell) != 0) own = cell;
  }
  int64_t state = job.wanted_state[i];
  if (min_count > 0 && own >= 0) state = std::max<int64_t>(state + state_at(own), -INT32_MAX);
  const bool needs_row = min_count > 0 ? -state >= min_count : state > 0;

  uint32_t held = 0, empty = 0;  // A bit for each of the 32 cells.
  for (int which = 0; which < 2; ++which) {
    const Bucket& bucket = *two[which];
    const int32_t waits_from = min_count > 0 ? -min_count : INT32_MIN;
    uint32_t is_held = 0, is_empty = 0;
    for (int cell = 0; cell < kCells; ++cell) {
      const int32_t x = bucket.state[cell];
      is_held |= static_cast<uint32_t>((x > 0) | ((x <= waits_from) & (bucket.time[cell] == time))) << cell;
      is_empty |= static_cast<uint32_t>(x == 0) << cell;
    }
    held |= is_held << (which * kCells), empty |= is_empty << (which * kCells);
  }
  const uint32_t own_bit = own < 0 ? 0 : uint32_t{1} << own;
  held &= ~own_bit;
  const int surplus = __builtin_popcount(held >> kCells) - __builtin_popcount(held & 0xFFFF);
  const uint32_t emptier = surplus < 0 || (surplus == 0 && own >= kCells) ? 0xFFFF0000 : 0xFFFF;
  const uint32_t allowed = ~held & (needs_row ? emptier : 0xFFFFFFFF);

  int chosen = -1;
  if (allowed & own_bit) {
    chosen = own;
  } else if (allowed & empty) {
    chosen = __builtin_ctz(empty & emptier ? empty & emptier : empty);
  } else {
    uint32_t best = 0;
    for (uint32_t left = allowed; left != 0; left &= left - 1) {
      const int cell = __builtin_ctz(left);
      const uint32_t score = Staleness(*two[cell / kCells], cell % kCells, time) + needs_row;
      if (score > best) best = score, chosen = cell;
    }
  }
  job.state[i] = static_cast<int32_t>(state);
  if (chosen < 0 || state == 0) {
    job.forgets[i] = state < 0 && !needs_row;
    return;
  }
  job.cell[i] = chosen;
  job.forgets[i] = chosen != own && state_at(chosen) < 0 && state_at(chosen) > -min_count;
  if (own >= 0) state_at(own) = 0;
  Bucket& bucket = *two[chosen / kCells];
  const int cell = chosen % kCells;
  bucket.low[cell] = job.low[i], bucket.high[cell] = job.high[i], bucket.state[cell] = job.state[i], bucket.time[cell] = time;
}

inline void PlaceKeys(const PlaceJob& job, int64_t count) {
  constexpr int64_t kAhead = 4;
  for (int64_t i = 0; i < count; ++i) {
    for (int which = 0; which < 2 && i + kAhead < count; ++which) {
      const Bucket& coming = job.buckets[std::max(job.pairs[2 * (i + kAhead) + which], 0)];
      for (const int32_t* field : {coming.low, coming.high, coming.state, coming.time}) __builtin_prefetch(field);
    }
    PlaceOne(job, i);
  }
}

}  // namespace sparse_nnx

#endif  // SPARSE_NNX_CELLS_H_
