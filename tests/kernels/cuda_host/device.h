// What the CUDA kernels' text needs, to be compiled for the host. driver.cc defines the rest.
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct Position {
  unsigned x;
};
extern Position threadIdx, blockIdx;
float __shfl_xor_sync(unsigned mask, float value, int away);
void __syncwarp(unsigned mask);

// <cmath> would take longer to parse than the kernel takes to compile.
extern "C" float sqrtf(float), expf(float), logf(float), log1pf(float), expm1f(float), tanhf(float),
    floorf(float), ceilf(float), fabsf(float), powf(float, float);
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

template <typename To, typename From>
To BitCast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
inline float __int_as_float(int x) { return BitCast<float>(x); }
inline int __float_as_int(float x) { return BitCast<int>(x); }
