// How a team of lanes holds, loads and sums rows. No header is needed.
//
// The generated text before this defines:
//   kWidth    the columns that hold values
//   kPadded   the columns that are moved: a power of two up to 16, or a multiple of 16
//   kStride   the elements from one row of the table to the next
//   kTeam     the lanes that share a row, a power of two up to 32
//   kBuffers  the operands and results, which `Launch::at` lists in that order

using Index = long long;
constexpr int kBlock = 128;                        // Threads. It equals the one in launcher.cc.
constexpr int kPack = kPadded < 4 ? kPadded : 4;   // The columns of one load.
constexpr int kPacks = kPadded / kPack;            // In a row.
constexpr int kLoads = (kPacks + kTeam - 1) / kTeam, kOwn = kLoads * kPack;  // For each lane.
constexpr int kInFlight = kLoads == 1 ? 8 : kLoads == 2 ? 4 : kLoads <= 4 ? 2 : 1;  // Rows.

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define FOR_EACH_COLUMN(i) UNROLLED for (int i = 0; i < kOwn; ++i)
// Without the 1, ptxas saves registers by keeping fewer loads in flight.
#define KERNEL extern "C" __global__ __launch_bounds__(kBlock, 1) void

struct Launch {
  Index teams;
  void* at[kBuffers];
};

INLINE int Lane() { return threadIdx.x % kTeam; }
INLINE Index Team() { return (static_cast<Index>(blockIdx.x) * kBlock + threadIdx.x) / kTeam; }
INLINE unsigned TeamMask() { return (0xffffffffu >> (32 - kTeam)) << (threadIdx.x % 32 - Lane()); }

// A lane's share of a row. Neighbouring lanes hold neighbouring packs, so their loads coalesce.
template <typename T>
struct Share {
  T own[kOwn];
  INLINE T& operator[](int i) { return own[i]; }
  INLINE const T& operator[](int i) const { return own[i]; }
};
using Row = Share<float>;

INLINE int Column(int i) { return (i / kPack * kTeam + Lane()) * kPack + i % kPack; }

template <typename T>
struct alignas(sizeof(T) * kPack) Pack {
  T values[kPack];
};

template <typename T>
INLINE Share<T> LoadShare(const T* start) {
  Share<T> share = {};
  UNROLLED for (int i = 0; i < kOwn; i += kPack) {
    if (kPacks % kTeam != 0 && Column(i) >= kPadded) continue;
    const Pack<T> pack = *reinterpret_cast<const Pack<T>*>(start + Column(i));
    UNROLLED for (int j = 0; j < kPack; ++j) share[i + j] = pack.values[j];
  }
  return share;
}

template <typename T>
INLINE void StoreShare(T* start, const Share<T>& share) {
  UNROLLED for (int i = 0; i < kOwn; i += kPack) {
    if (kPacks % kTeam != 0 && Column(i) >= kPadded) continue;
    Pack<T> pack;
    UNROLLED for (int j = 0; j < kPack; ++j) pack.values[j] = share[i + j];
    *reinterpret_cast<Pack<T>*>(start + Column(i)) = pack;
  }
}

// An array of float32 rows that lie `Stride` elements apart.
template <int Stride>
struct Float32 {
  static INLINE Row Load(const void* array, Index row) {
    return LoadShare(static_cast<const float*>(array) + row * Stride);
  }
  static INLINE void Store(void* array, Index row, const Row& values) {
    StoreShare(static_cast<float*>(array) + row * Stride, values);
  }
};
using Dense = Float32<kPadded>;  // Results, gradients and partial sums.

// Folds a row's values with `combine`. Every lane of the team must call it, and gets the result.
template <typename Combine>
INLINE float Fold(const Row& row, float identity, Combine combine) {
  float x = identity;
  FOR_EACH_COLUMN(i) if (Column(i) < kWidth) x = combine(x, row[i]);
  UNROLLED for (int away = kTeam / 2; away > 0; away /= 2) {
    x = combine(x, __shfl_xor_sync(TeamMask(), x, away));
  }
  return x;
}
