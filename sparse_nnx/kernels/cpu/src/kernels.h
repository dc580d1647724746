// What the handlers hand to the vector code.
#ifndef SPARSE_NNX_KERNELS_H_
#define SPARSE_NNX_KERNELS_H_

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace sparse_nnx {

// Room for `size` values in scratch memory that is reused from call to call, and only grows.
template <typename T>
T* AtLeast(std::vector<T>& memory, size_t size) {
  if (memory.size() < size) memory.resize(size);
  return memory.data();
}

enum class Combiner : int32_t { kSum, kMean, kSqrtn };

// One feature's bags. An id below `limit` is row `first_row + id`, -1 is padding, and any other is
// invalid.
struct Group {
  const int32_t* ids;
  const float* weights;    // Null for ones.
  const int32_t* offsets;  // Where each bag starts, or null if all bags have `length` entries.
  char* values;            // [count, padded_width]: a gather's result, the bags' gradients, or queries.
  int64_t size, count, length;
  uint32_t first_row, limit;
  Combiner combiner = Combiner::kSum;
  bool reads_nan = false;    // Whether a bag with an invalid id is NaN. If not, that id is padding.
  bool is_bfloat16 = false;  // Of `values`, which are otherwise float32.
  bool bad_offsets = false;  // If so, every bag is empty here, and every id invalid.

  // The position of the first entry of a bag.
  int64_t StartOf(int64_t bag) const { return offsets != nullptr ? offsets[bag] : bag * length; }

  // What the combiner multiplies the sum of entries [from, to) by.
  float Scale(int64_t from, int64_t to) const {
    if (combiner == Combiner::kSum) return 1.0f;
    double total = 0;
    if (weights == nullptr) {
      int32_t valid = 0;
      for (int64_t e = from; e < to; ++e) valid += static_cast<uint32_t>(ids[e]) < limit;
      total = valid;
    } else {
      for (int64_t e = from; e < to; ++e) {
        const double weight = static_cast<uint32_t>(ids[e]) < limit ? weights[e] : 0.0f;
        total += combiner == Combiner::kMean ? weight : weight * weight;
      }
    }
    const float divisor = static_cast<float>(combiner == Combiner::kMean ? total : std::sqrt(total));
    return divisor == 0 ? 0.0f : 1 / divisor;
  }
};

// One term of a row's gradient. Its bag has a number among those of all groups: see `BagNumbers`.
struct Entry {
  uint32_t row, bag;
};

// Entries in order of row, and the gradients that they add up.
struct Sorted {
  const Entry* entries;
  const float* weights;  // One for each entry, or null for ones.
  int64_t size;
  const char* const* blocks;  // The gradient of the first of each 2^shift bags.
  int shift;
  int64_t padded_width;
  bool is_bfloat16;  // Of the gradients.

  int64_t RowBytes() const { return padded_width * (is_bfloat16 ? 2 : 4); }
  Sorted Part(int64_t first, int64_t last) const {
    return {entries + first, weights != nullptr ? weights + first : nullptr, last - first, blocks, shift, padded_width, is_bfloat16};
  }
  const char* Gradient(uint32_t bag) const { return blocks[bag >> shift] + (bag & ((1u << shift) - 1)) * RowBytes(); }
};

// How a table's rows are stored. See `Storage` in storage/array.py, and `_FORMATS` in backend.py.
enum class Format : int32_t { kFloat32, kBfloat16, kInt8, kInt4 };

struct GatherJob {
  const char* table;
  Format format;
  int64_t row_bytes, padded_width;
  int64_t code_bytes;   // Of an integer row. Its scale and offset follow.
  const float* levels;  // Null, or the quantizer's low, high, step and 1 / step.
};

// The table or a slot. Integer slots travel as the bits of floats.
struct Array {
  float* data;
  bool per_row;
  bool is_bfloat16;
  uint32_t seed;  // For the rounding of bfloat16.
};

#define SPARSE_NNX_OPCODES(X)                                                                     \
  X(copy) X(spread) X(sum_products) X(reduce_sum_f) X(reduce_max_f) X(reduce_min_f) X(sub_scaled) \
  X(add_f) X(sub_f) X(mul_f) X(div_f) X(max_f) X(min_f) X(neg_f) X(abs_f) X(sign_f) X(sqrt_f)     \
  X(rsqrt_f) X(exp_f) X(log_f) X(log1p_f) X(expm1_f) X(tanh_f) X(logistic_f) X(pow_f) X(floor_f)  \
  X(ceil_f) X(is_finite_f) X(lt_f) X(le_f) X(gt_f) X(ge_f) X(eq_f) X(ne_f)                        \
  X(add_i) X(sub_i) X(mul_i) X(max_i) X(min_i) X(lt_i) X(le_i) X(gt_i) X(ge_i) X(eq_i) X(ne_i)    \
  X(and_bits) X(or_bits) X(xor_bits) X(not_bits) X(select_n_bits)                                 \
  X(convert_if) X(convert_bf) X(convert_bi) X(add_product) X(sub_product) X(zero_if_equal)

enum class Op : int32_t {
#define SPARSE_NNX_ENUM(name) name,
  SPARSE_NNX_OPCODES(SPARSE_NNX_ENUM) kCount
#undef SPARSE_NNX_ENUM
};

// See `Bytecode` in assemble.py.
struct Instruction {
  Op op;
  int32_t kind, result, operands[3];
};
constexpr int32_t kPerRow = 1;

struct UpdateJob {
  std::vector<Array> arrays;
  std::vector<Instruction> code;
  std::vector<int32_t> outputs, scalars;
  int64_t registers, stride, width, padded_width;
};

// A search for each query's best rows. See top_k.h.
class BestRows;
struct ScanJob {
  GatherJob table;
  const float* queries;     // [count, padded_width].
  const float* transposed;  // The same as [tiles, padded_width, kQueryTile], with zeros for the rest.
  int64_t count, width;
};
constexpr int kQueryTile = 32;

// One build of the vector code.
struct Kernels {
  // Pools bags [first, last) of a group.
  void (*gather)(const GatherJob&, const Group&, int64_t first, int64_t last);
  // For bags [first, last) of a group, the dot product of each id's row with the bag's values.
  void (*dots)(const GatherJob&, const Group&, int64_t first, int64_t last, float* out);
  // Scores rows [first, last), and offers those that may win.
  void (*scan)(const ScanJob&, int64_t first, int64_t last, BestRows&);
  // Runs the rule on each row.
  void (*update)(const UpdateJob&, const Sorted&);
  // Writes the distinct rows, and the sum of each. If `rows` is null, each sum goes to its own row of `sums`.
  void (*merge)(const Sorted&, int32_t* rows, float* sums);
  // The sum of the squares of those sums. It also counts the rows.
  double (*squares)(const Sorted&, int32_t* rows);
  // Hashes the first `padded_width` columns of some float rows.
  void (*hash)(const GatherJob&, const int32_t* rows, int64_t count, uint32_t* out);
};

// The widest build that this processor can run.
const Kernels& BestKernels();

}  // namespace sparse_nnx

#endif  // SPARSE_NNX_KERNELS_H_
