// The vector code. dispatch.cc includes it once for each value of SPARSE_NNX_LANES.

#define SPARSE_NNX_INLINE inline __attribute__((always_inline))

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

  SPARSE_NNX_INLINE void Add(float gain, const float* p) {
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) parts[i] += gain * reinterpret_cast<const Part*>(p)[i];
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

// Runs Kernel<N, Whole> with the largest N that divides the pitch and fits the registers. `Whole`
// says that N is the pitch, which removes the loops over columns.
template <template <int, bool> class Kernel, int N = 8 * kLanes, typename... Args>
auto ForPitch(int64_t pitch, const Args&... args) {
  if (pitch == N) return Kernel<N, true>::Run(args...);
  if constexpr (N >= kCacheLine) {
    if (pitch % N == 0) return Kernel<N, false>::Run(args...);
  }
  if constexpr (N > 1) {
    return ForPitch<Kernel, N / 2>(pitch, args...);
  } else {
    return Kernel<1, true>::Run(args...);
  }
}

SPARSE_NNX_INLINE void Prefetch(const float* row, int64_t pitch) {
  for (int64_t i = 0; i < pitch; i += kCacheLine) __builtin_prefetch(row + i);
}

// How many rows ahead to prefetch, so that about `lines` cache lines are on their way.
SPARSE_NNX_INLINE int64_t Distance(int64_t pitch, int64_t lines) {
  return std::max<int64_t>(2, lines * kCacheLine / std::max<int64_t>(pitch, kCacheLine));
}

#include "gather.inc"
#include "rule.inc"
#include "update.inc"

constexpr Kernels kKernels = {Gather, Update, Merge};

#undef SPARSE_NNX_INLINE
