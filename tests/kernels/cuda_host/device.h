// What the CUDA kernels' text needs, to be compiled for the host. driver.cc defines the rest.
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static  // One block runs at a time.

struct Position {
  unsigned x;
};
extern Position threadIdx, blockIdx, gridDim;
void __syncthreads();
// Waits for the lanes of the mask, and returns what each of the warp's lanes offered.
const unsigned* Exchange(unsigned mask, unsigned offered, unsigned needed);

template <typename To, typename From>
To BitCast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
template <typename T>
T Shuffle(unsigned mask, T value, unsigned lane) {
  return BitCast<T>(Exchange(mask, BitCast<unsigned>(value), 1u << lane)[lane]);
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int away) { return Shuffle(mask, value, threadIdx.x % 32 ^ away); }
template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width) {
  return Shuffle(mask, value, threadIdx.x % 32 / width * width + source % width);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned away) {
  return Shuffle(mask, value, threadIdx.x % 32 - (threadIdx.x % 32 >= away ? away : 0));
}
inline void __syncwarp(unsigned mask) { Exchange(mask, 0, 0); }
inline unsigned __ballot_sync(unsigned mask, bool vote) { return Exchange(mask, vote, 0)[32]; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
// Only for integers, since the order of floats would change a sum.
inline void atomicAdd(unsigned* total, unsigned x) { *total += x; }

// <cmath> would take longer to parse than the kernel takes to compile.
extern "C" float sqrtf(float), expf(float), logf(float), log1pf(float), expm1f(float), tanhf(float),
    floorf(float), ceilf(float), fabsf(float), powf(float, float);
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __int_as_float(int x) { return BitCast<float>(x); }
inline int __float_as_int(float x) { return BitCast<int>(x); }
