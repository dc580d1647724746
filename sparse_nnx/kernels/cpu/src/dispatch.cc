// Builds the vector code once for each instruction set, and picks one at run time.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"
#include "sort.h"
#include "top_k.h"

#define SPARSE_NNX_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define SPARSE_NNX_BEGIN_TARGET(features) \
  SPARSE_NNX_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define SPARSE_NNX_END_TARGET _Pragma("clang attribute pop")
#else
#define SPARSE_NNX_BEGIN_TARGET(features) \
  _Pragma("GCC push_options") SPARSE_NNX_PRAGMA(GCC target(features))
#define SPARSE_NNX_END_TARGET _Pragma("GCC pop_options")
#endif

namespace sparse_nnx {
namespace {

namespace baseline {
#define SPARSE_NNX_LANES 4
#include "vector.inc"
#undef SPARSE_NNX_LANES
}  // namespace baseline

#if defined(__x86_64__)
SPARSE_NNX_BEGIN_TARGET("avx2,fma")
namespace avx2 {
#define SPARSE_NNX_LANES 8
#include "vector.inc"
#undef SPARSE_NNX_LANES
}  // namespace avx2
SPARSE_NNX_END_TARGET

SPARSE_NNX_BEGIN_TARGET("avx2,fma,avx512f,avx512dq,avx512vl")
namespace avx512 {
#define SPARSE_NNX_LANES 16
#include "vector.inc"
#undef SPARSE_NNX_LANES
}  // namespace avx512
SPARSE_NNX_END_TARGET
#endif

const Kernels& Choose() {
#if defined(__x86_64__)
  const char* setting = std::getenv("SPARSE_NNX_CPU_LANES");  // Lets tests reach every build.
  const int limit = setting != nullptr ? std::atoi(setting) : 16;
  if (limit >= 16 && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return avx512::kKernels;
  }
  if (limit >= 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return avx2::kKernels;
  }
#endif
  return baseline::kKernels;
}

}  // namespace

const Kernels& BestKernels() {
  static const Kernels& best = Choose();
  return best;
}

}  // namespace sparse_nnx
