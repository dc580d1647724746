// How a team of lanes holds, loads and sums rows.
//
// The generated text before this defines:
//   kWidth    the columns that hold values
//   kPadded   the columns that are moved: a power of two up to 16, or a multiple of 16
//   kStride   the elements from one row of the table to the next
//   kTeam     the lanes that share a row, a power of two. Above 32, they are a whole block
//   kBlock    the threads of a block
//   kInFlight the rows that a team loads at once

constexpr int kPack = kPadded < 4 ? kPadded : 4;   // The columns of one load.
constexpr int kPacks = kPadded / kPack;            // In a row.
constexpr int kLoads = (kPacks + kTeam - 1) / kTeam, kOwn = kLoads * kPack;  // For each lane.

#define FOR_EACH_COLUMN(i) UNROLLED for (int i = 0; i < kOwn; ++i)

constexpr int kTeamInWarp = kTeam < 32 ? kTeam : 32;  // The lanes that a team has in one warp.

INLINE int Lane() { return threadIdx.x % kTeam; }
INLINE unsigned TeamMask() { return MaskOfLanes(kTeamInWarp); }
INLINE void SyncTeam() { kTeam > 32 ? __syncthreads() : __syncwarp(TeamMask()); }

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
// The table or a slot in 16 bits. It rounds as storage/rounding.py does, and columns past kWidth stay.
struct Bfloat16 {
  static INLINE Row Load(const void* array, Index row) {
    const auto halves = LoadShare(static_cast<const unsigned short*>(array) + row * kStride);
    Row values;
    FOR_EACH_COLUMN(i) values[i] = __int_as_float(static_cast<unsigned>(halves[i]) << 16);
    return values;
  }
  static INLINE void Store(void* array, Index row, const Row& values, const Row& old, unsigned seed) {
    Share<unsigned short> halves;
    FOR_EACH_COLUMN(i) {
      const unsigned before = __float_as_int(old[i]);
      unsigned hash = (before ^ Column(i) ^ seed) * 0x85ebca6bu;
      hash = (hash ^ hash >> 16) * 0xc2b2ae35u;
      const unsigned bits = values[i] == values[i] ? __float_as_int(values[i]) + (hash >> 16) : 0x7fc00000u;
      halves[i] = (Column(i) < kWidth ? bits : before) >> 16;
    }
    StoreShare(static_cast<unsigned short*>(array) + row * kStride, halves);
  }
};

// The table as codes of 8 or 4 bits, followed by a scale and an offset.
template <int Bits>
struct Codes {
  static INLINE Row Load(const void* array, Index row) {
    constexpr int kPerWord = 32 / Bits, kWords = kPadded < kPerWord ? 1 : kPadded / kPerWord;
    const unsigned* words = static_cast<const unsigned*>(array) + row * kStride;
    const float scale = __int_as_float(words[kWords]), offset = __int_as_float(words[kWords + 1]);
    Row values = {};
    UNROLLED for (int i = 0; i < kOwn; i += kPack) {
      if (Column(i) >= kPadded) continue;
      const unsigned codes = words[Column(i) / kPerWord] >> (Column(i) % kPerWord * Bits);
      UNROLLED for (int j = 0; j < kPack; ++j) values[i + j] = (codes >> j * Bits & ((1 << Bits) - 1)) * scale + offset;
    }
    return values;
  }
};

using Partial = Float32<kPadded>;  // Partial sums.

// The elements of outputs and gradients are floats, or the bits of bfloat16 numbers.
INLINE float Widen(float x) { return x; }
INLINE float Widen(unsigned short x) { return __int_as_float(static_cast<unsigned>(x) << 16); }
INLINE void Narrow(float x, float& to) { to = x; }
INLINE void Narrow(float x, unsigned short& to) {  // To the nearest, and at a tie to the even one.
  const unsigned bits = __float_as_int(x);
  to = x == x ? (bits + 0x7fffu + (bits >> 16 & 1)) >> 16 : 0x7fc0u;
}

// A row of a feature's own array, which has exactly `width` columns: its output, or that's gradient.
template <typename T>
INLINE Row LoadExact(const T* array, Index row, int width) {
  Row values = {};
  UNROLLED for (int i = 0; i < kOwn; i += kPack) {
    const T* const at = array + row * width + Column(i);
    if (width % kPack != 0) {
      UNROLLED for (int j = 0; j < kPack; ++j) values[i + j] = Column(i + j) < width ? Widen(at[j]) : 0.0f;
    } else if (Column(i) < width) {
      const Pack<T> pack = *reinterpret_cast<const Pack<T>*>(at);
      UNROLLED for (int j = 0; j < kPack; ++j) values[i + j] = Widen(pack.values[j]);
    }
  }
  return values;
}

template <typename T>
INLINE void StoreExact(T* array, Index row, int width, const Row& values) {
  UNROLLED for (int i = 0; i < kOwn; i += kPack) {
    T* const at = array + row * width + Column(i);
    if (width % kPack != 0) {
      UNROLLED for (int j = 0; j < kPack; ++j) if (Column(i + j) < width) Narrow(values[i + j], at[j]);
    } else if (Column(i) < width) {
      Pack<T> pack;
      UNROLLED for (int j = 0; j < kPack; ++j) Narrow(values[i + j], pack.values[j]);
      *reinterpret_cast<Pack<T>*>(at) = pack;
    }
  }
}

// Folds a row's values with `combine`. Every lane of the team must call it, and gets the result.
template <typename Combine>
INLINE float Fold(const Row& row, float identity, Combine combine) {
  float x = identity;
  FOR_EACH_COLUMN(i) if (Column(i) < kWidth) x = combine(x, row[i]);
  UNROLLED for (int away = kTeamInWarp / 2; away > 0; away /= 2) {
    x = combine(x, __shfl_xor_sync(TeamMask(), x, away));
  }
  if constexpr (kTeam > 32) {
    __shared__ float of_warp[(kTeam + 31) / 32];
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
    __syncthreads();
    x = identity;
    UNROLLED for (int warp = 0; warp < kTeam / 32; ++warp) x = combine(x, of_warp[warp]);
    __syncthreads();
  }
  return x;
}

// Adds the rows of a block's teams in a fixed order. All threads call it, and the first team gets the sum.
template <int Threads>
INLINE void SumOverTeams(Row& sum) {
  if constexpr (Threads > kTeam) {
    __shared__ float of_warp[kPack][Threads / 32][kTeam];
    UNROLLED for (int i = 0; i < kOwn; i += kPack) {
      UNROLLED for (int j = 0; j < kPack; ++j) {
        UNROLLED for (int away = kTeam; away < 32; away *= 2) sum[i + j] += __shfl_xor_sync(kWholeWarp, sum[i + j], away);
        if (threadIdx.x % 32 < kTeam) of_warp[j][threadIdx.x / 32][Lane()] = sum[i + j];
      }
      __syncthreads();  // Every warp's part is there.
      NOT_UNROLLED for (int warp = 1; warp < Threads / 32 && threadIdx.x < kTeam; ++warp) {
        UNROLLED for (int j = 0; j < kPack; ++j) sum[i + j] += of_warp[j][warp][Lane()];
      }
      __syncthreads();
    }
  }
}
