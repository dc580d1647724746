// Reads and writes the formats in which rows are stored.

// The bits that one column takes.
constexpr uint64_t BitsOf(Format format) {
  return format == Format::kFloat32 ? 32 : format == Format::kBfloat16 ? 16 : format == Format::kInt8 ? 8 : 4;
}

// W narrow integers, each widened to 32 bits. Compilers split the portable form into halves.
template <typename T, int W>
SPARSE_NNX_INLINE auto Widen(const T* p) {
  typedef typename Vector<int32_t, W>::Type Wide;
#if SPARSE_NNX_LANES == 16
  if constexpr (W == 16 && sizeof(T) == 1) return (Wide)_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128((const __m128i*)p));
  if constexpr (W == 16 && sizeof(T) == 2) return (Wide)_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_loadu_si256((const __m256i*)p));
#endif
#if SPARSE_NNX_LANES >= 8
  if constexpr (W == 8 && sizeof(T) == 1) return (Wide)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)p));
  if constexpr (W == 8 && sizeof(T) == 2) return (Wide)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p));
#endif
  return (Wide) __builtin_convertvector(*reinterpret_cast<const typename Vector<T, W>::Type*>(p), Wide);
}

template <int W>
SPARSE_NNX_INLINE auto LaneNumbers() {
  typename Vector<uint32_t, W>::Type numbers;
#pragma GCC unroll 16
  for (int i = 0; i < W; ++i) numbers[i] = i;
  return numbers;
}

// W columns of a row as floats, from a multiple of W on. An integer row gives its codes.
template <Format kFormat, int W>
SPARSE_NNX_INLINE auto Decode(const void* row, int64_t column) {
  typedef typename Vector<float, W>::Type Floats;
  typedef typename Vector<uint32_t, W>::Type Words;
  if constexpr (kFormat == Format::kFloat32) {
    return (Floats) * reinterpret_cast<const Floats*>(static_cast<const float*>(row) + column);
  } else if constexpr (kFormat == Format::kBfloat16) {
    return (Floats)((Words)Widen<uint16_t, W>(static_cast<const uint16_t*>(row) + column) << 16);
  } else if constexpr (kFormat == Format::kInt8) {
    return __builtin_convertvector(Widen<uint8_t, W>(static_cast<const uint8_t*>(row) + column), Floats);
  } else {
    const uint32_t* words = static_cast<const uint32_t*>(row) + column / 8;
    const Words lane = LaneNumbers<W>() + static_cast<uint32_t>(W < 8 ? column % 8 : 0);
#if SPARSE_NNX_LANES == 16
    if constexpr (W == 16) {  // A permutation reads four bits of each index, so it masks and converts at once.
      const __m512i both = _mm512_castsi128_si512(_mm_loadl_epi64((const __m128i*)words));
      const Words codes = (Words)_mm512_maskz_permutexvar_epi32(0xffff, (__m512i)(lane / 8), both) >> (lane % 8 * 4);
      return (Floats)_mm512_maskz_permutexvar_ps(0xffff, (__m512i)codes, (__m512) __builtin_convertvector(lane, Floats));
    }
#endif
    const Words word = W <= 8 ? words[0] - Words{} : lane < 8 ? words[0] - Words{} : words[W > 8] - Words{};
    return __builtin_convertvector((typename Vector<int32_t, W>::Type)(word >> (lane % 8 * 4) & 15), Floats);
  }
}

// Stores the low halves of W words.
template <int W, typename Words>
SPARSE_NNX_INLINE void StoreHalves(Words bits, uint16_t* to) {
#if SPARSE_NNX_LANES == 8
  if constexpr (W == 8) {
    const __m128i low = _mm256_castsi256_si128((__m256i)bits), high = _mm256_extracti128_si256((__m256i)bits, 1);
    return _mm_storeu_si128((__m128i*)to, _mm_packus_epi32(low, high));
  }
#endif
  typedef typename Vector<uint16_t, W>::Type Halves;
  *reinterpret_cast<Halves*>(to) = __builtin_convertvector(bits, Halves);
}

// Stores W floats as the nearest bfloat16, with ties to even.
template <int W, typename Floats>
SPARSE_NNX_INLINE void StoreNearest(Floats x, uint16_t* to) {
  typedef typename Vector<uint32_t, W>::Type Words;
  const Words bits = x == x ? (Words)x + 0x7fffu + ((Words)x >> 16 & 1) : 0x7fc00000u - Words{};
  StoreHalves<W>(bits >> 16, to);
}

// Stores W new values over bfloat16 ones, as storage/rounding.py does. Columns from `width` on stay.
template <int W>
SPARSE_NNX_INLINE void StoreRounded(const float* from, uint16_t* row, uint32_t column, uint32_t width, uint32_t seed) {
  typedef typename Vector<uint32_t, W>::Type Words;
  const auto x = Decode<Format::kFloat32, W>(from, column);
  const Words old = (Words)Decode<Format::kBfloat16, W>(row, column), columns = LaneNumbers<W>() + column;
  Words hash = (old ^ columns ^ seed) * 0x85ebca6bu;
  hash = (hash ^ hash >> 16) * 0xc2b2ae35u;
  Words bits = x == x ? (Words)x + (hash >> 16) : 0x7fc00000u - Words{};
  StoreHalves<W>((columns < width ? bits : old) >> 16, row + column);
}
