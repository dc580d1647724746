// What every kernel starts with. No header is needed, so NVRTC alone compiles them.
//
// Each kernel takes one struct, which launcher.py packs. Its fields are those that the Python
// lists, in the same order.

using Index = long long;
constexpr unsigned kWholeWarp = 0xffffffffu;

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define NOT_UNROLLED _Pragma("unroll 1")
// Without the 1, ptxas saves registers by keeping fewer loads in flight.
#define KERNEL(name, threads, Job) \
  extern "C" __global__ __launch_bounds__(threads, 1) void sparse_nnx_##name(const __grid_constant__ Job job)

INLINE Index Min(Index a, Index b) { return a < b ? a : b; }

// The last of `count` rising values that is at most `x`, or 0.
template <typename At>
INLINE int LastAtMost(int count, Index x, At at) {
  int low = 0;
  NOT_UNROLLED while (count > 1) {
    const int half = count / 2;
    low += at(low + half) <= x ? half : 0;
    count -= half;
  }
  return low;
}

// The aligned group of that many lanes which this lane is in.
INLINE unsigned MaskOfLanes(int lanes) { return (kWholeWarp >> (32 - lanes)) << (threadIdx.x % 32 & -lanes); }

// The sum over each aligned group of `Lanes` lanes, all of which must call it.
template <int Lanes, typename T>
INLINE T SumOverLanes(T x) {
  UNROLLED for (int away = Lanes / 2; away > 0; away /= 2) x += __shfl_xor_sync(MaskOfLanes(Lanes), x, away);
  return x;
}

// The sum over a block, in a fixed order. All threads must call it, and the first gets the result.
template <int Threads, typename T>
INLINE T SumOverBlock(T x) {
  __shared__ T of_warp[Threads / 32];
  x = SumOverLanes<32>(x);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  T total = 0;
  for (int warp = 0; warp < Threads / 32 && threadIdx.x == 0; ++warp) total += of_warp[warp];
  __syncthreads();
  return total;
}

// Whether a flag is set in any thread of a block. All must call it, and once at most.
template <int Threads>
INLINE bool AnyInBlock(bool flag) {
  __shared__ unsigned of_warp[Threads / 32];
  const unsigned votes = __ballot_sync(kWholeWarp, flag);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = votes;
  __syncthreads();
  unsigned any = 0;
  UNROLLED for (int warp = 0; warp < Threads / 32; ++warp) any |= of_warp[warp];
  return any != 0;
}

// A sum whose error does not grow with its length, if `Carry` is called every few terms.
struct LongSum {
  float total = 0, recent = 0;

  // Moves `recent` into `total`, and keeps what that rounds off.
  INLINE void Carry() {
    const float sum = total + recent;
    recent = fabsf(sum) <= 3.402823466e38f ? recent - (sum - total) : 0.0f;
    total = sum;
  }
  INLINE float Value() const { return total + recent; }
};
