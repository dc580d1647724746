// Hashes the values of an Arrow array of strings or bytes, where they lie in its buffers.
//
// The hash is XXH64 with seed 0, written from its specification:
// https://github.com/Cyan4973/xxHash/blob/dev/doc/xxhash_spec.md

#include <cstdint>
#include <cstring>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "XXH64 reads little-endian words");

namespace {

constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87;
constexpr uint64_t kPrime2 = 0xC2B2AE3D27D4EB4F;
constexpr uint64_t kPrime3 = 0x165667B19E3779F9;
constexpr uint64_t kPrime4 = 0x85EBCA77C2B2AE63;
constexpr uint64_t kPrime5 = 0x27D4EB2F165667C5;
constexpr int64_t kPadding = -1;

template <typename T>
T Read(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

uint64_t Rotate(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }

uint64_t Round(uint64_t sum, uint64_t lane) { return Rotate(sum + lane * kPrime2, 31) * kPrime1; }

// The accumulator after some whole stripes of 32 bytes, of which there is at least one.
uint64_t HashStripes(const uint8_t* bytes, int64_t stripes) {
  uint64_t sums[4] = {kPrime1 + kPrime2, kPrime2, 0, 0 - kPrime1};
  for (; stripes > 0; --stripes, bytes += 32) {
    for (int i = 0; i < 4; ++i) sums[i] = Round(sums[i], Read<uint64_t>(bytes + 8 * i));
  }
  uint64_t hash =
      Rotate(sums[0], 1) + Rotate(sums[1], 7) + Rotate(sums[2], 12) + Rotate(sums[3], 18);
  for (uint64_t sum : sums) hash = (hash ^ Round(0, sum)) * kPrime1 + kPrime4;
  return hash;
}

inline int64_t Hash(const uint8_t* bytes, int64_t size) {
  uint64_t hash = (size >= 32 ? HashStripes(bytes, size / 32) : kPrime5) + size;
  const uint8_t* end = bytes + size;
  for (bytes += size / 32 * 32; end - bytes >= 8; bytes += 8) {
    hash = Rotate(hash ^ Round(0, Read<uint64_t>(bytes)), 27) * kPrime1 + kPrime4;
  }
  if (end - bytes >= 4) {
    hash = Rotate(hash ^ Read<uint32_t>(bytes) * kPrime1, 23) * kPrime2 + kPrime3;
    bytes += 4;
  }
  for (; bytes < end; ++bytes) hash = Rotate(hash ^ *bytes * kPrime5, 11) * kPrime1;
  hash = (hash ^ hash >> 33) * kPrime2;
  hash = (hash ^ hash >> 29) * kPrime3;
  return static_cast<int64_t>(hash ^ hash >> 32);
}

// Arrow's layouts take their buffers in its order: validity bits, offsets or views, then data.
using Buffers = const uint8_t* const*;

template <typename Offset>
int64_t HashBetweenOffsets(Buffers buffers, int64_t i) {
  const Offset start = Read<Offset>(buffers[1] + i * sizeof(Offset));
  const Offset end = Read<Offset>(buffers[1] + (i + 1) * sizeof(Offset));
  return Hash(buffers[2] + start, end - start);
}

// A view is a length, then up to 12 bytes of the value, or 4 of them, a buffer and an offset.
int64_t HashView(Buffers buffers, int64_t i) {
  const uint8_t* view = buffers[1] + 16 * i;
  const int32_t size = Read<int32_t>(view);
  if (size <= 12) return Hash(view + 4, size);
  return Hash(buffers[2 + Read<int32_t>(view + 8)] + Read<int32_t>(view + 12), size);
}

template <int64_t (*HashValue)(Buffers, int64_t)>
void HashAll(Buffers buffers, int64_t first, const int64_t* rows, int64_t count, int64_t* keys) {
  const uint8_t* validity = buffers[0];
  for (int64_t n = 0; n < count; ++n) {
    const int64_t row = rows ? rows[n] : n, i = first + row;
    const bool is_null = row < 0 || (validity && !(validity[i / 8] >> (i % 8) & 1));
    keys[n] = is_null ? kPadding : HashValue(buffers, i);
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int SparseNnxInterface() { return 1; }
int SparseNnxFfiVersion() { return 0; }  // XLA does not call this library.

// Writes the keys of `count` values: those at `rows`, or the first ones if that is null. A negative
// row is a null. `first` is the array's offset, and `item_size` that of an offset or a view.
void SparseNnxHashTexts(Buffers buffers, int64_t item_size, int64_t first, const int64_t* rows,
                        int64_t count, int64_t* keys) {
  if (item_size == 4) HashAll<HashBetweenOffsets<int32_t>>(buffers, first, rows, count, keys);
  if (item_size == 8) HashAll<HashBetweenOffsets<int64_t>>(buffers, first, rows, count, keys);
  if (item_size == 16) HashAll<HashView>(buffers, first, rows, count, keys);
}

}  // extern "C"
#pragma GCC visibility pop
