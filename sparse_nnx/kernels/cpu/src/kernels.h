// What the handlers hand to the vector code.
#ifndef SPARSE_NNX_KERNELS_H_
#define SPARSE_NNX_KERNELS_H_

#include <cstdint>
#include <vector>

namespace sparse_nnx {

// One feature's bags. A row of -1 is padding.
struct Group {
  const int32_t* rows;
  const float* weights;   // Null for ones.
  const int32_t* bags;  // Each entry's bag, or null if all bags have `length` entries.
  float* values;        // [count, padded_width]: a gather's result, or the bags' gradients.
  int64_t size, count, length;
};

// One term of a row's gradient.
struct Entry {
  uint32_t row;
  float weight;
  const float* source;
};

// How a table's rows are stored. See `Storage` in storage/array.py, and `_FORMATS` in backend.py.
enum class Format : int32_t { kFloat32, kBfloat16, kInt8, kInt4 };

struct GatherJob {
  const char* table;
  Format format;
  int64_t rows, row_bytes, padded_width;
  int64_t code_bytes;   // Of an integer row. Its scale and offset follow.
  const float* levels;  // Null, or the quantizer's low, high, step and 1 / step.
};

// The table or a slot. Integer slots travel as the bits of floats.
struct Array {
  float* data;
  bool per_row;
};

#define SPARSE_NNX_OPCODES(X)                                                                     \
  X(copy) X(spread) X(reduce_sum_f) X(reduce_max_f) X(reduce_min_f)                               \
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
  bool is_bfloat16 = false;  // Of the first array. The last scalar is then the rounding's seed.
};

// One build of the vector code.
struct Kernels {
  // Pools bags [first, last) of a group. False if a row is outside the table.
  bool (*gather)(const GatherJob&, const Group&, int64_t first, int64_t last);
  // Runs the rule on the rows of sorted entries.
  void (*update)(const UpdateJob&, const Entry* entries, int64_t size);
  // Writes the distinct rows of sorted entries, and the sum of each.
  void (*merge)(const Entry* entries, int64_t size, int64_t padded_width, int32_t* rows, float* sums);
};

// The widest build that this processor can run.
const Kernels& BestKernels();

}  // namespace sparse_nnx

#endif  // SPARSE_NNX_KERNELS_H_
