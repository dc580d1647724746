// The vector code. dispatch.cc includes it once for each value of SPARSE_NNX_LANES.

#define SPARSE_NNX_ALWAYS __attribute__((always_inline))
#define SPARSE_NNX_INLINE inline SPARSE_NNX_ALWAYS

constexpr int kLanes = SPARSE_NNX_LANES;
constexpr int kCacheLine = 16;  // In floats.

// N floats at any address, which may hold the bits of integers.
template <int N>
struct Floats {
  typedef float Type __attribute__((vector_size(4 * N), aligned(4), may_alias));
};
typedef float F __attribute__((vector_size(4 * kLanes)));
typedef int32_t I __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U __attribute__((vector_size(4 * kLanes)));

SPARSE_NNX_INLINE F Load(const float* p) { return *reinterpret_cast<const Floats<kLanes>::Type*>(p); }
SPARSE_NNX_INLINE void Store(float* p, F x) { *reinterpret_cast<Floats<kLanes>::Type*>(p) = x; }

// N neighbouring columns of a row, held in registers.
template <int N>
struct Columns {
  static constexpr int kWidth = N < kLanes ? N : kLanes, kCount = N / kWidth;
  typedef typename Floats<kWidth>::Type Part;
  Part parts[kCount] = {};

  SPARSE_NNX_INLINE void Add(float weight, const float* p) {
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) parts[i] += weight * reinterpret_cast<const Part*>(p)[i];
  }
  SPARSE_NNX_INLINE void Write(float* p) const {
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) reinterpret_cast<Part*>(p)[i] = parts[i];
  }
  static SPARSE_NNX_INLINE void Copy(const float* from, float* to) {
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) {
      reinterpret_cast<Part*>(to)[i] = reinterpret_cast<const Part*>(from)[i];
    }
  }
};

// The error of a float sum grows with its length. So longer sums than this are taken in pieces,
// which are added up as doubles.
constexpr int64_t kPiece = 128;

template <int N>
struct LongSum {
  double total[N];

  // Takes the sum of a piece from `piece`, and leaves the total so far there.
  __attribute__((noinline)) void Add(float* piece, bool is_first) {
    for (int i = 0; i < N; ++i) piece[i] = total[i] = is_first ? piece[i] : total[i] + piece[i];
  }
};

// Runs Kernel<N, Whole> with the largest N that divides the padded width and fits the registers.
// `Whole` says that N is the padded width, which removes the loops over columns.
template <template <int, bool> class Kernel, int N = 8 * kLanes, typename... Args>
auto ForWidth(int64_t padded_width, const Args&... args) {
  if (padded_width == N) return Kernel<N, true>::Run(args...);
  if constexpr (N >= kCacheLine) {
    if (padded_width % N == 0) return Kernel<N, false>::Run(args...);
  }
  if constexpr (N > 1) {
    return ForWidth<Kernel, N / 2>(padded_width, args...);
  } else {
    return Kernel<1, true>::Run(args...);
  }
}

SPARSE_NNX_INLINE void Prefetch(const float* row, int64_t padded_width) {
  for (int64_t i = 0; i < padded_width; i += kCacheLine) __builtin_prefetch(row + i);
}

// How many rows ahead to prefetch, so that about `lines` cache lines are on their way.
SPARSE_NNX_INLINE int64_t Distance(int64_t padded_width, int64_t lines) {
  return std::max<int64_t>(2, lines * kCacheLine / std::max<int64_t>(padded_width, kCacheLine));
}

#include "gather.inc"
#include "rule.inc"
#include "update.inc"

constexpr Kernels kKernels = {Gather, Update, Merge};

#undef SPARSE_NNX_INLINE
#undef SPARSE_NNX_ALWAYS
