// Keeps the best rows for each of some queries, while a table is being scanned.
#ifndef SPARSE_NNX_TOP_K_H_
#define SPARSE_NNX_TOP_K_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "kernels.h"

namespace sparse_nnx {

// Which rows may win.
struct Eligibility {
  const bool* allowed;  // For each row from `first_row` on, or null for all.
  int64_t first_row;
  std::vector<uint64_t> excluded;  // Sorted, as `Pair` gives them.

  static uint64_t Pair(int64_t query, int64_t row) { return static_cast<uint64_t>(query) << 32 | row; }
  bool Admits(int64_t query, int64_t row) const {
    return (allowed == nullptr || allowed[row - first_row]) && !std::binary_search(excluded.begin(), excluded.end(), Pair(query, row));
  }
};

struct Candidate {
  float score;
  int32_t row;

  // Whether it ranks before the other. Of equal scores, the first row does.
  bool operator<(const Candidate& other) const { return score > other.score || (score == other.score && row < other.row); }
};

// Rows must be offered to a query in rising order.
class BestRows {
 public:
  BestRows(int64_t queries, int64_t k, const Eligibility& eligibility)
      : k_(k), eligibility_(eligibility), candidates_(queries), thresholds_(queries, NAN) {
    thresholds_.resize(queries + kQueryTile, INFINITY);  // For the lanes beyond the last query.
  }

  // For each query, a score that a row must beat. NaN until it has k candidates.
  const float* thresholds() const { return thresholds_.data(); }

  // A list grows to twice k, and is then cut back. That costs less than keeping a heap.
  __attribute__((noinline)) void Offer(int64_t query, int64_t row, float score) {
    if (std::isnan(score) || !eligibility_.Admits(query, row)) return;
    std::vector<Candidate>& own = candidates_[query];
    own.push_back({score, static_cast<int32_t>(row)});
    if (own.size() < 2 * k_) return;
    std::nth_element(own.begin(), own.begin() + k_ - 1, own.end());
    own.resize(k_);
    thresholds_[query] = own.back().score;
  }

  const std::vector<Candidate>& candidates(int64_t query) const { return candidates_[query]; }

 private:
  const size_t k_;
  const Eligibility& eligibility_;
  std::vector<std::vector<Candidate>> candidates_;
  std::vector<float> thresholds_;
};

}  // namespace sparse_nnx

#endif  // SPARSE_NNX_TOP_K_H_
