// The XLA FFI entry points. They check every operand, then split the work over threads.
//
// Each takes groups of bags: per group its rows, then its weights if bit 0 of its entry in
// `optionals` is set, then its bags if bit 1 is. Updates and merges take one gradient per group
// after them all.
#include <atomic>
#include <cstdint>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "buffers.h"
#include "probe.h"
#include "sort.h"
#include "team.h"
#include "xla/ffi/api/ffi.h"

#pragma GCC visibility push(default)
extern "C" {
XLA_FFI_Error* SparseNnxGather(XLA_FFI_CallFrame*);
XLA_FFI_Error* SparseNnxUpdate(XLA_FFI_CallFrame*);
XLA_FFI_Error* SparseNnxMerge(XLA_FFI_CallFrame*);
XLA_FFI_Error* SparseNnxCopy(XLA_FFI_CallFrame*);
XLA_FFI_Error* SparseNnxProbe(XLA_FFI_CallFrame*);
int SparseNnxInterface();
const char* SparseNnxOpcodes();
}
#pragma GCC visibility pop

namespace sparse_nnx {
namespace {

namespace ffi = xla::ffi;
using Ints = ffi::Span<const int32_t>;

constexpr int kInterface = 4;               // Raise it, here and in library.py, with any change.
constexpr int64_t kWorkPerThread = 1 << 16;  // Floats moved that make one more thread worthwhile.

void Require(bool holds, const char* problem) {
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

ffi::AnyBuffer Argument(ffi::RemainingArgs& args, size_t index) {
  auto buffer = args.get<ffi::AnyBuffer>(index);
  Require(buffer.has_value(), "an operand is missing");
  return *buffer;
}

ffi::AnyBuffer Result(ffi::RemainingRets& results, size_t index) {
  auto buffer = results.get<ffi::AnyBuffer>(index);
  Require(buffer.has_value(), "a result is missing");
  return **buffer;
}

template <typename T>
T* Data(const ffi::AnyBuffer& buffer, ffi::DataType type, int64_t size) {
  Require(buffer.element_type() == type, "an operand has the wrong type");
  Require(static_cast<int64_t>(buffer.element_count()) == size, "an operand has the wrong size");
  return static_cast<T*>(buffer.untyped_data());
}

// Reads the groups from args[next...]; `values(i)` is group i's [count, padded_width] array.
template <typename Values>
std::vector<Group> ReadGroups(ffi::RemainingArgs& args, size_t next, Ints optionals, Values values,
                              int64_t* padded_width) {
  Require(optionals.size() > 0, "there are no ids");
  std::vector<Group> groups(optionals.size());
  for (size_t i = 0; i < optionals.size(); ++i) {
    Group& group = groups[i];
    const ffi::AnyBuffer rows = Argument(args, next++), dense = values(i);
    Require(dense.dimensions().size() == 2, "values must have two axes");
    if (i == 0) *padded_width = dense.dimensions()[1];
    group.count = dense.dimensions()[0];
    group.size = rows.element_count();
    group.rows = Data<int32_t>(rows, ffi::S32, group.size);
    group.values = Data<float>(dense, ffi::F32, group.count * *padded_width);
    if (optionals[i] & 1) group.weights = Data<float>(Argument(args, next++), ffi::F32, group.size);
    if (optionals[i] & 2) {
      group.bags = Data<int32_t>(Argument(args, next++), ffi::S32, group.size);
      const int32_t* end = group.bags + group.size;
      Require(std::is_sorted(group.bags, end), "bags must not decrease");
      Require(group.size == 0 || (*group.bags >= 0 && end[-1] < group.count), "a bag is out of range");
    } else {
      group.length = group.count > 0 ? group.size / group.count : 0;
      Require(group.length * group.count == group.size, "ids and values differ in batch size");
    }
  }
  Require(*padded_width > 0 && (*padded_width % 16 == 0 || 16 % *padded_width == 0), "the padded width is unsupported");
  Require(TotalSize(groups) <= INT32_MAX, "a step has more ids than int32 can count");
  return groups;
}

std::vector<Group> ReadGradients(ffi::RemainingArgs& args, size_t next, Ints optionals, int64_t* padded_width) {
  auto values = [&](size_t i) { return Argument(args, args.size() - optionals.size() + i); };
  return ReadGroups(args, next, optionals, values, padded_width);
}

int64_t UsefulThreads(const std::vector<Group>& groups, int64_t padded_width) {
  return TotalSize(groups) * std::max<int64_t>(padded_width, 16) / kWorkPerThread;
}

int64_t RowsOf(const ffi::AnyBuffer& table, int64_t stride) {
  Require(stride > 0, "the stride must be positive");
  return std::min<int64_t>(table.element_count() / stride, INT32_MAX);
}

GatherJob DescribeTable(const ffi::AnyBuffer& table, Format format, int64_t stride, int64_t padded_width) {
  const bool is_float = format == Format::kFloat32, is_half = format == Format::kBfloat16;
  Require(table.element_type() == (is_float ? ffi::F32 : is_half ? ffi::BF16 : ffi::U32), "the table has the wrong type");
  const int64_t code_bytes = std::max<int64_t>(4, padded_width / (format == Format::kInt4 ? 2 : 1));
  Require((is_float || is_half ? padded_width : code_bytes / 4 + 2) <= stride, "rows are wider than the table's");
  return {static_cast<const char*>(table.untyped_data()), format, RowsOf(table, stride),
          stride * (is_half ? 2 : 4), padded_width, code_bytes, nullptr};
}

ffi::Error Gather(ffi::ThreadPool pool, ffi::AnyBuffer table, ffi::RemainingArgs args,
                  ffi::RemainingRets results, Ints optionals, int64_t stride, int32_t format,
                  ffi::Span<const float> levels) {
  return Guarded([&] {
    int64_t padded_width = 0;
    const auto groups = ReadGroups(args, 0, optionals, [&](size_t i) { return Result(results, i); }, &padded_width);
    Require(levels.size() == 0 || levels.size() == 4, "a quantizer has four numbers");
    Require(format >= 0 && Format{format} <= Format::kInt4, "the table has an unknown format");
    GatherJob job = DescribeTable(table, Format{format}, stride, padded_width);
    if (levels.size() > 0) job.levels = levels.begin();
    Team team(pool, UsefulThreads(groups, padded_width));
    UseHugePages(job.table, table.size_bytes());
    const auto slices = Slices(groups, std::clamp<int64_t>(TotalSize(groups) / 16, 256, 4096));
    std::atomic<bool> valid{true};
    team.Run(slices.size(), [&](int64_t i) {
      if (!BestKernels().gather(job, *slices[i].group, slices[i].first, slices[i].last)) valid = false;
    });
    Require(valid, "a row is outside the table");
  });
}

void ReadProgram(Ints code, Ints outputs, UpdateJob& job) {
  constexpr size_t kWords = sizeof(Instruction) / sizeof(int32_t);
  const int64_t arrays = job.arrays.size(), scalars = job.scalars.size();
  Require(code.size() % kWords == 0 && outputs.size() == job.arrays.size() &&
              job.registers > arrays && job.registers <= INT16_MAX,
          "the rule is malformed");
  auto is_register = [&](int32_t r) { return r >= 0 && r < job.registers; };
  for (size_t i = 0; i < code.size(); i += kWords) {
    const Instruction in{Op{code[i]}, code[i + 1], code[i + 2], {code[i + 3], code[i + 4], code[i + 5]}};
    Require(in.op >= Op::copy && in.op < Op::kCount && is_register(in.result), "the rule is malformed");
    const bool reshapes = in.op >= Op::spread && in.op <= Op::reduce_min_f;
    for (int32_t r : in.operands) {
      Require(is_register(r) || (!reshapes && r < 0 && r >= -scalars), "the rule is malformed");
    }
    job.code.push_back(in);
  }
  job.outputs.assign(outputs.begin(), outputs.end());
  Require(std::all_of(outputs.begin(), outputs.end(), is_register), "the rule is malformed");
}

// Operands: a switch, the rule's scalars, the table and slots (aliased to the results), the groups.
ffi::Error Update(ffi::ThreadPool pool, ffi::BufferR0<ffi::PRED> enabled,
                  ffi::Buffer<ffi::S32> scalars, ffi::RemainingArgs args,
                  ffi::RemainingRets results, Ints optionals, int64_t stride, int64_t width,
                  Ints per_row_flags, Ints code, Ints outputs, int64_t registers) {
  return Guarded([&] {
    UpdateJob job{{}, {}, {}, {}, registers, stride, width, 0};
    job.scalars.assign(scalars.typed_data(), scalars.typed_data() + scalars.element_count());
    const auto groups = ReadGradients(args, results.size(), optionals, &job.padded_width);
    job.is_bfloat16 = Result(results, 0).element_type() == ffi::BF16;
    const Format format = job.is_bfloat16 ? Format::kBfloat16 : Format::kFloat32;
    const int64_t rows = DescribeTable(Result(results, 0), format, stride, job.padded_width).rows;
    Require(!job.scalars.empty(), "the rule has no scalars");
    Require(width > 0 && width <= job.padded_width, "the rule is wider than its gradients");
    Require(per_row_flags.size() == results.size(), "an array is not described");
    for (size_t i = 0; i < results.size(); ++i) {
      const ffi::AnyBuffer array = Result(results, i);
      const bool per_row = per_row_flags[i] != 0;
      Require(array.untyped_data() == Argument(args, i).untyped_data(), "an array is not aliased");
      Require(i == 0 ? !per_row : static_cast<int64_t>(array.size_bytes()) >= 4 * rows * (per_row ? 1 : stride),
              "a slot is smaller than its table");
      job.arrays.push_back({static_cast<float*>(array.untyped_data()), per_row});
      UseHugePages(array.untyped_data(), array.size_bytes());
    }
    ReadProgram(code, outputs, job);
    if (!*enabled.typed_data()) return;
    Team team(pool, UsefulThreads(groups, 2 * job.padded_width));
    Sorter sorter(groups);
    Require(sorter.Partition(team, rows, job.padded_width), "a row is outside the table");
    team.Run(sorter.ranges(), [&](int64_t range) {
      BestKernels().update(job, sorter.Sort(range), sorter.size(range));
    });
  });
}

// Results: the distinct rows followed by -1s, and their sums followed by zeros.
ffi::Error Merge(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results, Ints optionals) {
  return Guarded([&] {
    int64_t padded_width = 0, rows = 1;
    const auto groups = ReadGradients(args, 0, optionals, &padded_width);
    const int64_t size = TotalSize(groups);
    int32_t* unique = Data<int32_t>(Result(results, 0), ffi::S32, size);
    float* sums = Data<float>(Result(results, 1), ffi::F32, size * padded_width);
    for (const Group& group : groups) {
      for (int64_t e = 0; e < group.size; ++e) rows = std::max(rows, group.rows[e] + int64_t{1});
    }
    Team team(pool, UsefulThreads(groups, padded_width));
    Sorter sorter(groups);
    Require(sorter.Partition(team, rows, padded_width), "a row is negative");
    std::vector<const Entry*> sorted(sorter.ranges());
    std::vector<int64_t> starts(sorter.ranges() + 1);
    team.Run(sorter.ranges(), [&](int64_t range) {
      const Entry* entries = sorted[range] = sorter.Sort(range);
      int64_t distinct = 0;
      for (int64_t i = 0; i < sorter.size(range); ++i) {
        distinct += i == 0 || entries[i].row != entries[i - 1].row;
      }
      starts[range + 1] = distinct;
    });
    for (int64_t range = 0; range < sorter.ranges(); ++range) starts[range + 1] += starts[range];
    team.Run(sorter.ranges(), [&](int64_t range) {
      BestKernels().merge(sorted[range], sorter.size(range), padded_width, unique + starts[range],
                          sums + starts[range] * padded_width);
    });
    std::fill(unique + starts.back(), unique + size, -1);
    std::fill(sums + starts.back() * padded_width, sums + size * padded_width, 0.0f);
  });
}

// Moves rows of `stride` elements as they are, and skips -1. With a third operand, that is written
// to the array, which is aliased to the result. Otherwise the rows are read into the result.
ffi::Error Copy(ffi::AnyBuffer array, ffi::Buffer<ffi::S32> rows, ffi::RemainingArgs args,
                ffi::RemainingRets results, int64_t stride) {
  return Guarded([&] {
    const bool writes = args.size() > 0;
    const ffi::AnyBuffer packed = writes ? Argument(args, 0) : Result(results, 0);
    const int64_t count = rows.element_count(), limit = RowsOf(array, stride);
    const int64_t bytes = stride * ffi::ByteWidth(array.element_type());
    char* const stored = static_cast<char*>(array.untyped_data());
    char* const moved = Data<char>(packed, array.element_type(), count * stride);
    Require(!writes || Result(results, 0).untyped_data() == stored, "an array is not aliased");
    const int32_t* row = rows.typed_data();
    Require(std::all_of(row, row + count, [&](int32_t r) { return r >= -1 && r < limit; }), "a row is outside the table");
    UseHugePages(stored, array.size_bytes());
    for (int64_t i = 0; i < count; ++i) {
      const char* coming = stored + std::max(row[std::min(i + 16, count - 1)], 0) * bytes;
      for (int64_t byte = 0; byte < std::min<int64_t>(bytes, 512); byte += 64) __builtin_prefetch(coming + byte);
      if (!writes) {
        row[i] < 0 ? std::memset(moved + i * bytes, 0, bytes) : std::memcpy(moved + i * bytes, stored + row[i] * bytes, bytes);
      } else if (row[i] >= 0) {
        std::memcpy(stored + row[i] * bytes, moved + i * bytes, bytes);
      }
    }
  });
}

// Results: each key's state. With one more operand, the time, also the buckets, which are aliased.
ffi::Error Find(ffi::ThreadPool pool, ffi::Buffer<ffi::S32> buckets, ffi::AnyBuffer rows, ffi::AnyBuffer low,
                ffi::AnyBuffer high, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    constexpr int64_t kGrain = 2048;
    const int64_t count = low.element_count(), limit = buckets.size_bytes() / sizeof(Bucket);
    const ProbeJob job{reinterpret_cast<Bucket*>(buckets.typed_data()), Data<int32_t>(rows, ffi::S32, 2 * count),
                       Data<int32_t>(low, ffi::S32, count), Data<int32_t>(high, ffi::S32, count),
                       args.size() > 0 ? Data<int32_t>(Argument(args, 0), ffi::S32, 1) : nullptr,
                       Data<int32_t>(Result(results, 0), ffi::S32, count)};
    Require(limit > 0, "there are no buckets");
    Require(job.now == nullptr || Result(results, 1).untyped_data() == job.buckets, "an array is not aliased");
    Team team(pool, count / kGrain);
    UseHugePages(job.buckets, buckets.size_bytes());
    team.Run((count + kGrain - 1) / kGrain, [&](int64_t i) {
      const int64_t first = i * kGrain, last = std::min(first + kGrain, count);
      int32_t most = 0;
      for (int64_t e = 2 * first; e < 2 * last; ++e) most = std::max(most, job.rows[e]);
      Require(most < limit, "a row is outside the table");
      Probe(job, first, last);
    });
  });
}

}  // namespace
}  // namespace sparse_nnx

namespace ffi = xla::ffi;
using sparse_nnx::Ints;

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxGather, sparse_nnx::Gather,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<Ints>("optionals")
                                  .Attr<int64_t>("stride")
                                  .Attr<int32_t>("format")
                                  .Attr<ffi::Span<const float>>("levels"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxUpdate, sparse_nnx::Update,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR0<ffi::PRED>>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<Ints>("optionals")
                                  .Attr<int64_t>("stride")
                                  .Attr<int64_t>("width")
                                  .Attr<Ints>("per_row")
                                  .Attr<Ints>("code")
                                  .Attr<Ints>("outputs")
                                  .Attr<int64_t>("registers"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SparseNnxMerge, sparse_nnx::Merge,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attr<Ints>("optionals"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxCopy, sparse_nnx::Copy,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<int64_t>("stride"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxProbe, sparse_nnx::Find,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .RemainingRets());

int SparseNnxInterface() { return sparse_nnx::kInterface; }

const char* SparseNnxOpcodes() {
#define SPARSE_NNX_NAME(name) #name " "
  return SPARSE_NNX_OPCODES(SPARSE_NNX_NAME);
}
