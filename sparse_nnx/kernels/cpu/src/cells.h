// Chooses the cell in which a vocabulary keeps a new key, as kernels/cells.py does.
#ifndef SPARSE_NNX_CELLS_H_
#define SPARSE_NNX_CELLS_H_

#include <algorithm>
#include <cstdint>

#include "probe.h"

namespace sparse_nnx {

// The arrays of `CellRequest` and of `Choice`.
struct ChooseJob {
  const Bucket* buckets;
  const int32_t *rows, *low, *high;
  const int32_t *wanted_state, *min_count, *now, *protected_age, *is_full;
  int32_t *own, *cell, *state, *outcome;
};

// The first cell with the greatest score, or -1 if none is above zero.
struct BestCell {
  int32_t cell = -1;
  uint32_t score = 0;

  void Offer(int32_t candidate, uint32_t its_score) {
    cell = its_score > score ? candidate : cell;
    score = std::max(score, its_score);
  }
};

inline void ChooseOne(const ChooseJob& job, int64_t i) {
  const Bucket* const two[2] = {job.buckets + std::max(job.rows[2 * i], 0), job.buckets + std::max(job.rows[2 * i + 1], 0)};
  auto state_at = [&](int cell) { return two[cell / kCells]->state[cell % kCells]; };
  auto age_at = [&](int cell) { return static_cast<uint32_t>(job.now[i]) - two[cell / kCells]->time[cell % kCells]; };

  int32_t own = -1;
  for (uint32_t left = two[0]->Candidates(job.low[i]) | two[1]->Candidates(job.low[i]) << kCells; left != 0; left &= left - 1) {
    const int cell = __builtin_ctz(left);
    if (two[cell / kCells]->high[cell % kCells] == job.high[i] && state_at(cell) != 0) own = cell;
  }
  const bool is_admitted = job.min_count[i] > 0;
  int64_t state = job.wanted_state[i];
  if (is_admitted && own >= 0) state = std::max<int64_t>(state + state_at(own), -INT32_MAX);
  const bool needs_row = is_admitted ? -state >= job.min_count[i] : state > 0;

  int loads[2] = {0, 0};
  for (int which = 0; which < 2; ++which) {
    int held = 0, used = 0;
    for (int32_t x : two[which]->state) held += x > 0, used += x != 0;
    loads[which] = needs_row ? held : used * (kCells + 1) + held;
  }
  const int first = loads[1] < loads[0] ? kCells : 0;  // Of the emptier bucket.
  BestCell best;
  if (own >= 0 && (own - own % kCells == first || !needs_row)) {
    best.cell = own;
  } else {
    for (int cell = first; cell < first + kCells && best.score < UINT32_MAX - 1; ++cell) {
      const int32_t x = state_at(cell);
      if (x <= 0) best.Offer(cell, x == 0 ? UINT32_MAX - 1 : std::min(age_at(cell), UINT32_MAX - 3) + needs_row);
    }
  }
  const bool evicts = is_admitted && needs_row && (best.cell < 0 || job.is_full[i] > 0);
  if (evicts) {
    best = {};
    for (int cell = 0; cell < 2 * kCells; ++cell) {
      if (state_at(cell) > 0 && age_at(cell) >= static_cast<uint32_t>(job.protected_age[i])) best.Offer(cell, age_at(cell));
    }
    state = state_at(std::max(best.cell, 0));
  }
  job.own[i] = own, job.cell[i] = best.cell, job.state[i] = static_cast<int32_t>(state), job.outcome[i] = needs_row + evicts;
}

inline void ChooseCells(const ChooseJob& job, int64_t first, int64_t last) {
  constexpr int64_t kAhead = 8;
  for (int64_t i = first; i < last; ++i) {
    for (int which = 0; which < 2 && i + kAhead < last; ++which) {
      const Bucket& coming = job.buckets[std::max(job.rows[2 * (i + kAhead) + which], 0)];
      __builtin_prefetch(coming.low);
      __builtin_prefetch(coming.state);
    }
    ChooseOne(job, i);
  }
}

}  // namespace sparse_nnx

#endif  // SPARSE_NNX_CELLS_H_
