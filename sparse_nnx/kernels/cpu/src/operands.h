// Reads and checks the operands of a call from XLA.
#ifndef SPARSE_NNX_OPERANDS_H_
#define SPARSE_NNX_OPERANDS_H_

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "huge_pages.h"
#include "kernels.h"
#include "sort.h"
#include "xla/ffi/api/ffi.h"

namespace sparse_nnx {

namespace ffi = xla::ffi;
using Ints = ffi::Span<const int32_t>;

inline void Require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

template <typename Body>
ffi::Error Guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                      "sparse_nnx: out of memory for this batch's ids. Use a smaller batch.");
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("sparse_nnx: ") + error.what());
  }
}

inline ffi::AnyBuffer Argument(ffi::RemainingArgs& args, size_t index) {
  auto buffer = args.get<ffi::AnyBuffer>(index);
  Require(buffer.has_value(), "an operand is missing");
  return *buffer;
}

inline ffi::AnyBuffer Result(ffi::RemainingRets& results, size_t index) {
  auto buffer = results.get<ffi::AnyBuffer>(index);
  Require(buffer.has_value(), "a result is missing");
  WillFill((*buffer)->untyped_data(), (*buffer)->size_bytes());
  return **buffer;
}

template <typename T>
T* Data(const ffi::AnyBuffer& buffer, ffi::DataType type, int64_t size) {
  Require(buffer.element_type() == type, "an operand has the wrong type");
  Require(static_cast<int64_t>(buffer.element_count()) == size, "an operand has the wrong size");
  return static_cast<T*>(buffer.untyped_data());
}

// The attribute `groups` has these numbers for each group. The operands are each group's ids, then
// its weights if bit 0 of `optionals` is set, and then its offsets if bit 1 is.
struct Description {
  int32_t optionals, count, first_row, limit, combiner, reads_nan;
};

inline bool AreSound(const int32_t* offsets, int64_t count, int64_t size) {
  int decreases = 0;
  for (int64_t bag = 0; bag < count; ++bag) decreases |= offsets[bag + 1] < offsets[bag];
  return !decreases && offsets[0] >= 0 && offsets[count] <= size;
}

inline std::vector<Group> ReadGroups(ffi::RemainingArgs& args, Ints numbers) {
  constexpr size_t kNumbers = sizeof(Description) / sizeof(int32_t);
  Require(numbers.size() > 0 && numbers.size() % kNumbers == 0, "there are no ids");
  std::vector<Group> groups;
  for (size_t i = 0, next = 0; i < numbers.size(); i += kNumbers) {
    Description given;
    std::memcpy(&given, &numbers[i], sizeof given);
    Require(given.count >= 0 && given.first_row >= 0 && given.limit >= 0, "a group is malformed");
    Group& group = groups.emplace_back();
    const ffi::AnyBuffer ids = Argument(args, next++);
    group.count = given.count;
    group.size = ids.element_count();
    group.ids = Data<int32_t>(ids, ffi::S32, group.size);
    group.first_row = given.first_row;
    group.limit = given.limit;
    group.combiner = Combiner{given.combiner};
    group.reads_nan = given.reads_nan != 0;
    Require(int64_t{group.first_row} + group.limit <= INT32_MAX, "a row is outside the table");
    if (given.optionals & 1) group.weights = Data<float>(Argument(args, next++), ffi::F32, group.size);
    if (given.optionals & 2) {
      group.offsets = Data<int32_t>(Argument(args, next++), ffi::S32, group.count + 1);
      group.bad_offsets = !AreSound(group.offsets, group.count, group.size);
      if (group.bad_offsets) group.offsets = nullptr;
    } else {
      group.length = group.count > 0 ? group.size / group.count : 0;
      Require(group.length * group.count == group.size, "ids and values differ in batch size");
    }
  }
  Require(TotalSize(groups) <= INT32_MAX, "a step has more ids than int32 can count");
  return groups;
}

// Gives each group `values(i)`, which is [count, padded_width]. Returns that width.
template <typename Values>
int64_t ReadValues(std::vector<Group>& groups, Values values) {
  int64_t padded_width = 0;
  for (size_t i = 0; i < groups.size(); ++i) {
    const ffi::AnyBuffer array = values(i);
    Require(array.dimensions().size() == 2, "values must have two axes");
    if (i == 0) padded_width = array.dimensions()[1];
    groups[i].is_bfloat16 = array.element_type() == ffi::BF16;
    groups[i].values = Data<char>(array, groups[i].is_bfloat16 ? ffi::BF16 : ffi::F32, groups[i].count * padded_width);
  }
  Require(padded_width > 0 && (padded_width % 16 == 0 || 16 % padded_width == 0), "the padded width is unsupported");
  return padded_width;
}

// The operands from `first` on: the three results of a sort, and a gradient for each of its groups.
class Gradients {
 public:
  Gradients(ffi::RemainingArgs& args, size_t first, Ints counts) {
    std::vector<Group> groups(counts.size());
    for (size_t i = 0; i < counts.size(); ++i) groups[i].count = counts[i];
    const int64_t padded_width = ReadValues(groups, [&](size_t i) { return Argument(args, first + 3 + i); });
    const BagNumbers numbers(groups);
    const bool is_bfloat16 = !groups.empty() && groups[0].is_bfloat16;
    for (const Group& group : groups) Require(group.is_bfloat16 == is_bfloat16, "the gradients differ in type");
    blocks_ = numbers.Blocks(groups, padded_width * (is_bfloat16 ? 2 : 4));
    const ffi::AnyBuffer entries = Argument(args, first), weights = Argument(args, first + 1);
    room = entries.element_count() / 2;
    all = {Data<Entry>(entries, ffi::U32, 2 * room), weights.element_count() ? Data<float>(weights, ffi::F32, room) : nullptr,
           *Data<int32_t>(Argument(args, first + 2), ffi::S32, 1), blocks_.data(), numbers.shift, padded_width, is_bfloat16};
    Require(all.size >= 0 && all.size <= room, "the sort is malformed");
  }

  Sorted all;
  int64_t room;  // The number of entries, had there been no padding.

 private:
  std::vector<const char*> blocks_;
};

inline int64_t RowsOf(const ffi::AnyBuffer& table, int64_t stride) {
  Require(stride > 0, "the stride must be positive");
  return std::min<int64_t>(table.element_count() / stride, INT32_MAX);
}

inline GatherJob DescribeTable(const ffi::AnyBuffer& table, Format format, int64_t stride, int64_t padded_width) {
  Require(format >= Format::kFloat32 && format <= Format::kInt4, "the table has an unknown format");
  const bool is_float = format == Format::kFloat32, is_half = format == Format::kBfloat16;
  Require(table.element_type() == (is_float ? ffi::F32 : is_half ? ffi::BF16 : ffi::U32), "the table has the wrong type");
  const int64_t code_bytes = std::max<int64_t>(4, padded_width / (format == Format::kInt4 ? 2 : 1));
  Require((is_float || is_half ? padded_width : code_bytes / 4 + 2) <= stride, "rows are wider than the table's");
  return {static_cast<const char*>(table.untyped_data()), format, stride * (is_half ? 2 : 4), padded_width, code_bytes, nullptr};
}

inline void ReadProgram(Ints code, Ints outputs, UpdateJob& job) {
  constexpr size_t kWords = sizeof(Instruction) / sizeof(int32_t);
  const int64_t arrays = job.arrays.size(), scalars = job.scalars.size();
  Require(code.size() % kWords == 0 && outputs.size() == job.arrays.size() &&
              job.registers > arrays && job.registers <= INT16_MAX,
          "the rule is malformed");
  auto is_register = [&](int32_t r) { return r >= 0 && r < job.registers; };
  for (size_t i = 0; i < code.size(); i += kWords) {
    const Instruction in{Op{code[i]}, code[i + 1], code[i + 2], {code[i + 3], code[i + 4], code[i + 5]}};
    Require(in.op >= Op::copy && in.op < Op::kCount && is_register(in.result), "the rule is malformed");
    const bool reshapes = in.op >= Op::spread && in.op <= Op::sub_scaled;
    for (int32_t r : in.operands) {
      Require(is_register(r) || (!reshapes && r < 0 && r >= -scalars), "the rule is malformed");
    }
    job.code.push_back(in);
  }
  job.outputs.assign(outputs.begin(), outputs.end());
  Require(std::all_of(outputs.begin(), outputs.end(), is_register), "the rule is malformed");
}

}  // namespace sparse_nnx

#endif  // SPARSE_NNX_OPERANDS_H_
