// Hashes float rows as storage/hashes.py does. vector.inc includes it.

template <typename Words>
SPARSE_NNX_INLINE Words Mix(Words x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

// `Element` is uint32_t for float32, or uint16_t for bfloat16, which hashes as the float32 that equals it.
template <typename Element>
SPARSE_NNX_INLINE uint32_t HashRow(const char* row, int64_t width) {
  constexpr uint32_t kGolden = 0x9E3779B9u;
  constexpr int kShift = 32 - 8 * sizeof(Element);
  U salts, sums = {};
  for (int i = 0; i < kLanes; ++i) salts[i] = (i + 1) * kGolden;
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes, salts += kLanes * kGolden) {
    const auto stored = *reinterpret_cast<const typename Vector<Element, kLanes>::Type*>(row + column * sizeof(Element));
    sums += Mix((__builtin_convertvector(stored, U) << kShift) + salts);
  }
  uint32_t hash = 0;
  for (int i = 0; i < kLanes; ++i) hash += sums[i];
  for (; column < width; ++column) {
    Element stored;
    std::memcpy(&stored, row + column * sizeof stored, sizeof stored);
    hash += Mix((uint32_t{stored} << kShift) + static_cast<uint32_t>(column + 1) * kGolden);
  }
  return hash;
}

void Hash(const GatherJob& job, const int32_t* rows, int64_t count, uint32_t* out) {
  for (int64_t i = 0; i < count; ++i) {
    const char* coming = job.table + std::max(rows[std::min(i + 16, count - 1)], 0) * job.row_bytes;
    for (int64_t byte = 0; byte < std::min<int64_t>(job.row_bytes, 512); byte += 64) PrefetchLine(coming + byte);
    const char* row = job.table + std::max(rows[i], 0) * job.row_bytes;
    out[i] = job.format == Format::kBfloat16 ? HashRow<uint16_t>(row, job.padded_width) : HashRow<uint32_t>(row, job.padded_width);
  }
}
