// The vector code. dispatch.cc includes it once for each value of SPARSE_NNX_LANES.

#define SPARSE_NNX_ALWAYS __attribute__((always_inline))
#define SPARSE_NNX_INLINE inline SPARSE_NNX_ALWAYS

constexpr int kLanes = SPARSE_NNX_LANES;
constexpr int kCacheLine = 16;  // In floats.

// N values at any address, whatever was stored there.
template <typename T, int N>
struct Vector {
  typedef T Type __attribute__((vector_size(sizeof(T) * N), aligned(1), may_alias));
};
typedef float F __attribute__((vector_size(4 * kLanes)));
typedef int32_t I __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U __attribute__((vector_size(4 * kLanes)));

SPARSE_NNX_INLINE F Load(const float* p) { return *reinterpret_cast<const Vector<float, kLanes>::Type*>(p); }
SPARSE_NNX_INLINE void Store(float* p, F x) { *reinterpret_cast<Vector<float, kLanes>::Type*>(p) = x; }

// Makes the compiler reach a row's parts from this one address. Otherwise GCC keeps an offset for
// each part, on the stack.
SPARSE_NNX_INLINE const char* InRegister(const char* p) {
  asm("" : "+r"(p));
  return p;
}

#include "formats.inc"

// N neighbouring columns of a row, held in registers.
template <int N>
struct Columns {
  static constexpr int kWidth = N < kLanes ? N : kLanes, kCount = N / kWidth;
  typedef typename Vector<float, kWidth>::Type Part;
  Part parts[kCount] = {};

  template <Format kFormat = Format::kFloat32>
  SPARSE_NNX_INLINE void Add(float weight, const void* row, int64_t column = 0) {
    const char* start = InRegister(static_cast<const char*>(row) + column * BitsOf(kFormat) / 8);
#pragma GCC unroll 32
    for (int i = 0; i < kCount; ++i) parts[i] += weight * Decode<kFormat, kWidth>(start, i * kWidth);
  }
  template <Format kFormat>
  SPARSE_NNX_INLINE void Load(const void* row, int64_t column) {
    const char* start = static_cast<const char*>(row) + column * BitsOf(kFormat) / 8;
#pragma GCC unroll 32
    for (int i = 0; i < kCount; ++i) parts[i] = Decode<kFormat, kWidth>(start, i * kWidth);
  }
  SPARSE_NNX_INLINE void AddToAll(float x) {
#pragma GCC unroll 32
    for (int i = 0; i < kCount; ++i) parts[i] += x;
  }
  SPARSE_NNX_INLINE void Write(float* p) const {
#pragma GCC unroll 32
    for (int i = 0; i < kCount; ++i) reinterpret_cast<Part*>(p)[i] = parts[i];
  }
  SPARSE_NNX_INLINE void WriteBfloat16(float scale, uint16_t* p) const {
#pragma GCC unroll 32
    for (int i = 0; i < kCount; ++i) StoreNearest<kWidth>(scale * parts[i], p + i * kWidth);
  }
  // The lanes of the result add up to the dot product with N floats.
  SPARSE_NNX_INLINE Part Products(const float* p) const {
    Part totals[2] = {};  // Two chains of additions run side by side.
#pragma GCC unroll 32
    for (int i = 0; i < kCount; ++i) totals[i % 2] += parts[i] * Decode<Format::kFloat32, kWidth>(p, i * kWidth);
    return totals[0] + totals[1];
  }
  template <Format kFormat = Format::kFloat32>
  static SPARSE_NNX_INLINE void Copy(const void* from, float* to) {
#pragma GCC unroll 32
    for (int i = 0; i < kCount; ++i) reinterpret_cast<Part*>(to)[i] = Decode<kFormat, kWidth>(from, i * kWidth);
  }
};

template <int W, typename Floats>
SPARSE_NNX_INLINE float SumOfLanes(Floats x) {
  if constexpr (W == 1) {
    return x[0];
  } else {
    typename Vector<float, W / 2>::Type low, high;
    std::memcpy(&low, &x, sizeof low), std::memcpy(&high, reinterpret_cast<const char*>(&x) + sizeof low, sizeof high);
    return SumOfLanes<W / 2>(low + high);
  }
}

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

// Runs Kernel<N> with the largest N that divides the padded width and about fits the registers.
template <template <int> class Kernel, int N = kLanes < 8 ? 32 : 128, typename... Args>
auto ForWidth(int64_t padded_width, const Args&... args) {
  if constexpr (N > 1) {
    if (padded_width % N != 0) return ForWidth<Kernel, (N > 16 ? N - 16 : N / 2)>(padded_width, args...);
  }
  return Kernel<N>::Run(args...);
}

// Into the second cache, which has room for the many lines that hide memory's delay.
SPARSE_NNX_INLINE void PrefetchLine(const void* p) { __builtin_prefetch(p, 0, 2); }

// Rows start on a cache line only if their size is a multiple of one, or divides it.
SPARSE_NNX_INLINE void PrefetchBytes(const void* start, int64_t bytes) {
  const char* p = InRegister(static_cast<const char*>(start));
  for (int64_t i = 0; i < bytes; i += 64) PrefetchLine(p + i);
  if (bytes % 64 != 0 && 64 % bytes != 0) PrefetchLine(p + bytes - 1);
}

SPARSE_NNX_INLINE void PrefetchUnaligned(const char* p, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) PrefetchLine(p + i);
  PrefetchLine(p + bytes - 1);
}


// Scales how far ahead all prefetches go. 2 was fastest on a Xeon and a Zen 5 with AVX-512, and 1 on a
// Zen 3 with AVX2, whose second cache is smaller.
constexpr int64_t kReach = kLanes == 8 ? 1 : 2;

// How many rows ahead to prefetch, so that about `lines` cache lines are on their way.
SPARSE_NNX_INLINE int64_t Distance(int64_t padded_width, int64_t lines) {
  return std::max<int64_t>(2, lines * kCacheLine / std::max<int64_t>(padded_width, kCacheLine));
}

// The cache lines that the next block of rows will need. A core stalls if it asks for many at once,
// and memory idles while it computes, so each pass over the current block asks for a few.
struct Upcoming {
  const void* const* next;
  const void* const* end;

  SPARSE_NNX_INLINE void Fetch(int64_t lines = 1) {
    for (int64_t i = 0; i < lines && next < end; ++i) PrefetchLine(*next++);
  }
};

#include "gather.inc"
#include "hashes.inc"
#include "rule.inc"
#include "scores.inc"
#include "update.inc"

constexpr Kernels kKernels = {Gather, Dots, Scan, Update, Merge, Squares, Hash};

#undef SPARSE_NNX_INLINE
#undef SPARSE_NNX_ALWAYS
