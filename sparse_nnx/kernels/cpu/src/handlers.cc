// The XLA FFI entry points. They check every operand, then split the work over threads.
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

#include "cells.h"
#include "huge_pages.h"
#include "indices.h"
#include "kernels.h"
#include "operands.h"
#include "probe.h"
#include "sort.h"
#include "team.h"
#include "top_k.h"

#pragma GCC visibility push(default)
extern "C" {
XLA_FFI_Handler SparseNnxGather, SparseNnxCount, SparseNnxSort, SparseNnxUpdate, SparseNnxMerge, SparseNnxNorms,
    SparseNnxCopy, SparseNnxProbe, SparseNnxPlace, SparseNnxHash, SparseNnxDots, SparseNnxTopK, SparseNnxSortKeys,
    SparseNnxPositions, SparseNnxRunningSums, SparseNnxCountUpTo, SparseNnxReserve, SparseNnxSumByRow;
int SparseNnxInterface();
int SparseNnxFfiVersion();
const char* SparseNnxOpcodes();
}
#pragma GCC visibility pop

namespace sparse_nnx {
namespace {

constexpr int kInterface = 11;               // Raise it, here and in library.py, with any change.
constexpr int64_t kWorkPerThread = 1 << 16;  // Floats moved that make one more thread worthwhile.

int64_t UsefulThreads(int64_t entries, int64_t padded_width) {
  return entries * std::max<int64_t>(padded_width, 16) / kWorkPerThread;
}

// Results: each group's pooled rows.
ffi::Error Gather(ffi::ThreadPool pool, ffi::AnyBuffer table, ffi::RemainingArgs args,
                  ffi::RemainingRets results, Ints numbers, int64_t stride, int32_t format,
                  ffi::Span<const float> levels) {
  return Guarded([&] {
    auto groups = ReadGroups(args, numbers);
    const int64_t padded_width = ReadValues(groups, [&](size_t i) { return Result(results, i); });
    Team team(pool, UsefulThreads(TotalSize(groups), padded_width));
    Require(levels.size() == 0 || levels.size() == 4, "a quantizer has four numbers");
    for (const Group& group : groups) {
      Require(group.first_row + group.limit <= RowsOf(table, stride), "a row is outside the table");
    }
    GatherJob job = DescribeTable(table, Format{format}, stride, padded_width);
    if (levels.size() > 0) job.levels = levels.begin();
    UseHugePages(job.table, table.size_bytes());
    const auto slices = Slices(groups, std::clamp<int64_t>(TotalSize(groups) / 16, 256, 4096));
    team.Run(slices.size(), [&](int64_t i) { BestKernels().gather(job, *slices[i].group, slices[i].first, slices[i].last); });
  });
}

// Operands: one group of padded bags, and a query for each bag. Result: a dot product for each id.
ffi::Error Dots(ffi::ThreadPool pool, ffi::AnyBuffer table, ffi::RemainingArgs args, ffi::RemainingRets results,
                Ints numbers, int64_t stride, int32_t format) {
  return Guarded([&] {
    auto groups = ReadGroups(args, numbers);
    const int64_t padded_width = ReadValues(groups, [&](size_t) { return Argument(args, 1); });
    const Group& group = groups[0];
    Require(groups.size() == 1 && args.size() == 2 && !group.is_bfloat16, "a group is malformed");
    Require(group.first_row + group.limit <= RowsOf(table, stride), "a row is outside the table");
    const GatherJob job = DescribeTable(table, Format{format}, stride, padded_width);
    float* const out = Data<float>(Result(results, 0), ffi::F32, group.size);
    UseHugePages(job.table, table.size_bytes());
    Team team(pool, UsefulThreads(group.size, padded_width));
    const auto slices = Slices(groups, 2048);
    team.Run(slices.size(), [&](int64_t i) { BestKernels().dots(job, group, slices[i].first, slices[i].last, out); });
  });
}

// Finds each query's best among the `span[1]` rows from `span[0]` on. `excluded` has pairs of a query
// and a row, and `allowed` a flag for each of those rows, or none. Results: scores and rows, best
// first, and then -inf and -1. A row that scores -inf gets the lowest finite score.
ffi::Error TopK(ffi::ThreadPool pool, ffi::AnyBuffer table, ffi::BufferR2<ffi::F32> queries, ffi::Buffer<ffi::S32> span,
                ffi::Buffer<ffi::S32> excluded, ffi::Buffer<ffi::PRED> allowed, ffi::ResultBufferR2<ffi::F32> scores,
                ffi::ResultBufferR2<ffi::S32> rows, int64_t stride, int32_t format, int64_t width) {
  return Guarded([&] {
    const int64_t count = queries.dimensions()[0], padded_width = queries.dimensions()[1], k = scores->dimensions()[1];
    Require(span.element_count() == 2 && k > 0 && width <= padded_width, "the search is malformed");
    Require(rows->element_count() == scores->element_count() && scores->dimensions()[0] == count, "the search is malformed");
    const int64_t first = span.typed_data()[0], size = span.typed_data()[1], flags = allowed.element_count();
    Require(first >= 0 && size >= 0 && first + size <= RowsOf(table, stride), "a row is outside the table");
    Require(flags == 0 || flags >= size, "a row has no flag");
    Eligibility eligibility{flags > 0 ? allowed.typed_data() : nullptr, first, {}};
    for (size_t i = 0; i + 1 < excluded.element_count(); i += 2) {
      const int32_t query = excluded.typed_data()[i], row = excluded.typed_data()[i + 1];
      if (query >= 0 && row >= 0) eligibility.excluded.push_back(Eligibility::Pair(query, row));
    }
    std::sort(eligibility.excluded.begin(), eligibility.excluded.end());
    std::vector<float> transposed((count + kQueryTile - 1) / kQueryTile * kQueryTile * padded_width);
    for (int64_t i = 0; i < count * padded_width; ++i) {
      const int64_t q = i / padded_width, column = i % padded_width;
      transposed[(q / kQueryTile * padded_width + column) * kQueryTile + q % kQueryTile] = queries.typed_data()[i];
    }
    const ScanJob job{DescribeTable(table, Format{format}, stride, padded_width), queries.typed_data(), transposed.data(), count, width};
    UseHugePages(job.table.table, table.size_bytes());

    const int64_t parts = std::clamp<int64_t>(UsefulThreads(size * count, padded_width), 1, std::max<int64_t>(pool.num_threads(), 1));
    Team team(pool, parts);
    std::vector<BestRows> best(parts, BestRows(count, k, eligibility));
    team.Run(parts, [&](int64_t i) { BestKernels().scan(job, first + size * i / parts, first + size * (i + 1) / parts, best[i]); });
    team.Run(count, [&](int64_t q) {
      std::vector<Candidate> all;
      for (const BestRows& part : best) all.insert(all.end(), part.candidates(q).begin(), part.candidates(q).end());
      const int64_t found = std::min<int64_t>(k, all.size());
      std::partial_sort(all.begin(), all.begin() + found, all.end());
      for (int64_t i = 0; i < k; ++i) {
        scores->typed_data()[q * k + i] = i < found ? std::max(all[i].score, std::numeric_limits<float>::lowest()) : -INFINITY;
        rows->typed_data()[q * k + i] = i < found ? all[i].row : -1;
      }
    });
  });
}

// Result: how many of the groups' ids are rows, and how many are neither that nor padding.
ffi::Error Count(ffi::RemainingArgs args, ffi::RemainingRets results, Ints numbers) {
  return Guarded([&] {
    int32_t valid = 0, padding = 0, all = 0;
    for (const Group& group : ReadGroups(args, numbers)) {
      const int64_t from = group.StartOf(0), to = group.StartOf(group.count);
      for (int64_t e = from; e < to; ++e) {
        valid += static_cast<uint32_t>(group.ids[e]) < group.limit;
        padding += group.ids[e] == -1;
      }
      all += static_cast<int32_t>(group.bad_offsets ? group.size : to - from);
    }
    int32_t* counts = Data<int32_t>(Result(results, 0), ffi::S32, 2);
    counts[0] = valid;
    counts[1] = all - valid - padding;
  });
}

// Results: the entries in order of row, their weights unless that array is empty, and their number.
// It is a call of its own so that XLA can share it between a norm and an update.
ffi::Error Sort(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results, Ints numbers) {
  return Guarded([&] {
    const auto groups = ReadGroups(args, numbers);
    const int64_t size = TotalSize(groups);
    const ffi::AnyBuffer weights = Result(results, 1);
    Team team(pool, size / 8192);
    Sorter sorter(groups, Data<Entry>(Result(results, 0), ffi::U32, 2 * size),
                  weights.element_count() ? Data<float>(weights, ffi::F32, size) : nullptr);
    *Data<int32_t>(Result(results, 2), ffi::S32, 1) = static_cast<int32_t>(sorter.Sort(team));
  });
}

// Operands: a switch, the rule's scalars, the table and slots (aliased to the results), `Gradients`.
ffi::Error Update(ffi::ThreadPool pool, ffi::BufferR0<ffi::PRED> enabled,
                  ffi::Buffer<ffi::S32> scalars, ffi::RemainingArgs args,
                  ffi::RemainingRets results, Ints counts, int64_t stride, int64_t width,
                  Ints per_row_flags, Ints code, Ints outputs, int64_t registers) {
  return Guarded([&] {
    const Gradients gradients(args, results.size(), counts);
    const Sorted& all = gradients.all;
    UpdateJob job{{}, {}, {}, {}, registers, stride, width, all.padded_width};
    job.scalars.assign(scalars.typed_data(), scalars.typed_data() + scalars.element_count());
    auto is_bfloat16 = [&](size_t i) { return Result(results, i).element_type() == ffi::BF16; };
    size_t next_seed = job.scalars.size();  // The last scalars are a seed for each bfloat16 array.
    for (size_t i = 0; i < results.size(); ++i) next_seed -= is_bfloat16(i);
    Require(next_seed <= job.scalars.size(), "a seed is missing");
    DescribeTable(Result(results, 0), is_bfloat16(0) ? Format::kBfloat16 : Format::kFloat32, stride, job.padded_width);
    const int64_t rows = RowsOf(Result(results, 0), stride);
    Require(all.size == 0 || all.entries[all.size - 1].row < rows, "a row is outside the table");
    Require(!job.scalars.empty(), "the rule has no scalars");
    Require(width > 0 && width <= job.padded_width, "the rule is wider than its gradients");
    Require(per_row_flags.size() == results.size(), "an array is not described");
    for (size_t i = 0; i < results.size(); ++i) {
      const ffi::AnyBuffer array = Result(results, i);
      const bool per_row = per_row_flags[i] != 0;
      Require(array.untyped_data() == Argument(args, i).untyped_data(), "an array is not aliased");
      Require(i == 0 ? !per_row : static_cast<int64_t>(array.size_bytes()) >= rows * (per_row ? 4 : (is_bfloat16(i) ? 2 : 4) * stride),
              "a slot is smaller than its table");
      const uint32_t seed = is_bfloat16(i) ? job.scalars[next_seed++] : 0;
      job.arrays.push_back({static_cast<float*>(array.untyped_data()), per_row, is_bfloat16(i), seed});
      UseHugePages(array.untyped_data(), array.size_bytes());
    }
    ReadProgram(code, outputs, job);
    if (!*enabled.typed_data()) return;
    Team team(pool, UsefulThreads(all.size, 2 * job.padded_width));
    const auto shares = Shares(all);
    team.Run(shares.size(), [&](int64_t i) { BestKernels().update(job, shares[i]); });
  });
}

// Results: the distinct rows followed by -1s, and their sums followed by zeros.
ffi::Error Merge(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results, Ints counts) {
  return Guarded([&] {
    const Gradients gradients(args, 0, counts);
    const int64_t size = gradients.room, padded_width = gradients.all.padded_width;
    int32_t* unique = Data<int32_t>(Result(results, 0), ffi::S32, size);
    float* sums = Data<float>(Result(results, 1), ffi::F32, size * padded_width);
    Team team(pool, UsefulThreads(gradients.all.size, padded_width));
    const auto shares = Shares(gradients.all);
    std::vector<int64_t> starts(shares.size() + 1);
    team.Run(shares.size(), [&](int64_t i) {
      int64_t distinct = 1;
      for (int64_t e = 1; e < shares[i].size; ++e) distinct += shares[i].entries[e].row != shares[i].entries[e - 1].row;
      starts[i + 1] = distinct;
    });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    team.Run(shares.size(), [&](int64_t i) { BestKernels().merge(shares[i], unique + starts[i], sums + starts[i] * padded_width); });
    std::fill(unique + starts.back(), unique + size, -1);
    std::fill(sums + starts.back() * padded_width, sums + size * padded_width, 0.0f);
  });
}

// Result: the sum of every row of an array, which is zero for a row without entries.
ffi::Error SumByRow(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results, Ints counts) {
  return Guarded([&] {
    const Gradients gradients(args, 0, counts);
    const Sorted& all = gradients.all;
    const ffi::AnyBuffer result = Result(results, 0);
    const int64_t rows = RowsOf(result, all.padded_width);
    float* const sums = Data<float>(result, ffi::F32, rows * all.padded_width);
    Require(all.size == 0 || all.entries[all.size - 1].row < rows, "a row is outside the table");
    Team team(pool, UsefulThreads(rows + all.size, all.padded_width));
    const auto shares = Shares(all);
    auto start = [&](size_t i) { return sums + (i == shares.size() ? rows : shares[i].entries[0].row) * all.padded_width; };
    std::fill(sums, start(0), 0.0f);
    team.Run(shares.size(), [&](int64_t i) {
      std::fill(start(i), start(i + 1), 0.0f);
      BestKernels().merge(shares[i], nullptr, sums);
    });
  });
}

// Results: for each range of rows that begins at one of `starts`, its squared norm and its distinct rows.
ffi::Error Norms(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results, Ints counts, Ints starts) {
  return Guarded([&] {
    const Gradients gradients(args, 0, counts);
    Team team(pool, UsefulThreads(gradients.all.size, gradients.all.padded_width));
    struct Task {
      size_t range;
      Sorted share;
      double squares;
      int32_t rows;
    };
    std::vector<Task> tasks;
    Sorted rest = gradients.all;
    for (size_t range = starts.size(); range-- > 0;) {
      auto is_before = [&](const Entry& e) { return int64_t{e.row} < starts[range]; };
      const int64_t first = std::partition_point(rest.entries, rest.entries + rest.size, is_before) - rest.entries;
      for (const Sorted& share : Shares(rest.Part(first, rest.size))) tasks.push_back({range, share, 0, 0});
      rest.size = first;
    }
    team.Run(tasks.size(), [&](int64_t i) { tasks[i].squares = BestKernels().squares(tasks[i].share, &tasks[i].rows); });
    std::vector<double> squares(starts.size());
    int32_t* rows = Data<int32_t>(Result(results, 1), ffi::S32, starts.size());
    std::fill_n(rows, starts.size(), 0);
    for (const Task& task : tasks) squares[task.range] += task.squares, rows[task.range] += task.rows;
    std::copy(squares.begin(), squares.end(), Data<float>(Result(results, 0), ffi::F32, starts.size()));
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
      const char* coming = stored + std::max(row[std::min(i + 48, count - 1)], 0) * bytes;
      for (int64_t byte = 0; byte < std::min<int64_t>(bytes, 512); byte += 64) __builtin_prefetch(coming + byte, 0, 2);
      if (!writes) {
        row[i] < 0 ? std::memset(moved + i * bytes, 0, bytes) : std::memcpy(moved + i * bytes, stored + row[i] * bytes, bytes);
      } else if (row[i] >= 0) {
        std::memcpy(stored + row[i] * bytes, moved + i * bytes, bytes);
      }
    }
  });
}

// Result: a hash of the first `width` columns of each of some float rows. -1 gives any value.
ffi::Error Hash(ffi::ThreadPool pool, ffi::AnyBuffer table, ffi::Buffer<ffi::S32> rows, ffi::BufferR0<ffi::S32> width,
                ffi::Result<ffi::AnyBuffer> hashes, int64_t stride, int32_t format) {
  return Guarded([&] {
    constexpr int64_t kGrain = 2048;
    const int64_t count = rows.element_count(), limit = RowsOf(table, stride), columns = *width.typed_data();
    Require(Format{format} <= Format::kBfloat16 && columns >= 0, "only float rows are hashed here");
    const GatherJob job = DescribeTable(table, Format{format}, stride, columns);
    const int32_t* row = rows.typed_data();
    uint32_t* out = Data<uint32_t>(*hashes, ffi::U32, count);
    Require(std::all_of(row, row + count, [&](int32_t r) { return r < limit; }), "a row is outside the table");
    Team team(pool, UsefulThreads(count, columns));
    team.Run((count + kGrain - 1) / kGrain, [&](int64_t i) {
      BestKernels().hash(job, row + i * kGrain, std::min(kGrain, count - i * kGrain), out + i * kGrain);
    });
  });
}

// Results: each key's state and cell. With one more operand, a time for each key, also the buckets, which are aliased.
ffi::Error Find(ffi::ThreadPool pool, ffi::Buffer<ffi::S32> buckets, ffi::AnyBuffer rows, ffi::AnyBuffer low,
                ffi::AnyBuffer high, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    constexpr int64_t kGrain = 2048;
    const int64_t count = low.element_count(), limit = buckets.size_bytes() / sizeof(Bucket);
    const ProbeJob job{reinterpret_cast<Bucket*>(buckets.typed_data()), Data<int32_t>(rows, ffi::S32, 2 * count),
                       Data<int32_t>(low, ffi::S32, count), Data<int32_t>(high, ffi::S32, count),
                       args.size() > 0 ? Data<int32_t>(Argument(args, 0), ffi::S32, count) : nullptr,
                       Data<int32_t>(Result(results, 0), ffi::S32, count), Data<int32_t>(Result(results, 1), ffi::S32, count)};
    Require(limit > 0, "there are no buckets");
    Require(job.now == nullptr || Result(results, 2).untyped_data() == job.buckets, "an array is not aliased");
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

// Operands: the pairs, the keys' halves and a `CellRequest`. Results: a `Placed`, and the buckets, which are aliased.
ffi::Error Place(ffi::Buffer<ffi::S32> buckets, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    const int64_t count = Argument(args, 1).element_count(), limit = buckets.size_bytes() / sizeof(Bucket);
    auto in = [&](size_t i) { return Data<int32_t>(Argument(args, i), ffi::S32, i == 0 ? 2 * count : count); };
    auto out = [&](size_t i) { return Data<int32_t>(Result(results, i), ffi::S32, count); };
    const PlaceJob job{reinterpret_cast<Bucket*>(buckets.typed_data()), in(0), in(1), in(2), in(3), in(4), in(5), out(0), out(1), out(2)};
    Require(Result(results, 3).untyped_data() == job.buckets, "an array is not aliased");
    Require(limit > 0 && std::all_of(job.pairs, job.pairs + 2 * count, [&](int32_t r) { return r < limit; }), "a row is outside the table");
    PlaceKeys(job, count);
  });
}

// Operands: some uint32 keys. Results: each of them sorted by all, and then the order.
ffi::Error SortKeys(ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    const int64_t count = Argument(args, 0).element_count();
    std::vector<const uint32_t*> keys;
    for (size_t i = 0; i < args.size(); ++i) keys.push_back(Data<uint32_t>(Argument(args, i), ffi::U32, count));
    int32_t* const order = Data<int32_t>(Result(results, keys.size()), ffi::S32, count);
    SortByKeys(keys, order, count);
    for (size_t i = 0; i < keys.size(); ++i) {
      std::transform(order, order + count, Data<uint32_t>(Result(results, i), ffi::U32, count), [&](int32_t from) { return keys[i][from]; });
    }
  });
}

// Results: how many flags are set, and their positions.
ffi::Error Positions(ffi::Buffer<ffi::PRED> flags, ffi::RemainingRets results) {
  return Guarded([&] {
    const int64_t count = flags.element_count();
    int32_t* const positions = Data<int32_t>(Result(results, 1), ffi::S32, count);
    *Data<int32_t>(Result(results, 0), ffi::S32, 1) = PositionsOf(flags.typed_data(), positions, count);
  });
}

// Result: the cumulative sums, which wrap.
ffi::Error RunningSums(ffi::AnyBuffer values, ffi::RemainingRets results) {
  return Guarded([&] {
    const int64_t count = values.element_count();
    const uint32_t* const from = Data<uint32_t>(values, ffi::S32, count);
    std::partial_sum(from, from + count, Data<uint32_t>(Result(results, 0), ffi::S32, count));
  });
}

// Result: for each value, how many of the rising numbers are at most that.
ffi::Error CountEachUpTo(ffi::Buffer<ffi::S32> rising, ffi::Buffer<ffi::S32> values, ffi::RemainingRets results) {
  return Guarded([&] {
    const int64_t count = values.element_count(), size = rising.element_count();
    std::transform(values.typed_data(), values.typed_data() + count, Data<int32_t>(Result(results, 0), ffi::S32, count),
                   [&](int32_t x) { return CountUpTo(rising.typed_data(), size, x); });
  });
}

// Asks for huge pages for the last result, as `Result` does for any large one, and does not write it.
// The other results are its operands.
ffi::Error Reserve(ffi::RemainingArgs, ffi::RemainingRets results) {
  return Guarded([&] { Result(results, results.size() - 1); });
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
                                  .Attr<Ints>("groups")
                                  .Attr<int64_t>("stride")
                                  .Attr<int32_t>("format")
                                  .Attr<ffi::Span<const float>>("levels"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxCount, sparse_nnx::Count,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<Ints>("groups"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SparseNnxSort, sparse_nnx::Sort,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attr<Ints>("groups"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SparseNnxNorms, sparse_nnx::Norms,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attr<Ints>("counts").Attr<Ints>("starts"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxUpdate, sparse_nnx::Update,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR0<ffi::PRED>>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<Ints>("counts")
                                  .Attr<int64_t>("stride")
                                  .Attr<int64_t>("width")
                                  .Attr<Ints>("per_row")
                                  .Attr<Ints>("code")
                                  .Attr<Ints>("outputs")
                                  .Attr<int64_t>("registers"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SparseNnxMerge, sparse_nnx::Merge,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attr<Ints>("counts"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SparseNnxSumByRow, sparse_nnx::SumByRow,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attr<Ints>("counts"));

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

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SparseNnxPlace, sparse_nnx::Place,
    ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::S32>>().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxHash, sparse_nnx::Hash,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<int64_t>("stride")
                                  .Attr<int32_t>("format"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxDots, sparse_nnx::Dots,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<Ints>("groups")
                                  .Attr<int64_t>("stride")
                                  .Attr<int32_t>("format"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxTopK, sparse_nnx::TopK,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .Arg<ffi::Buffer<ffi::PRED>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Attr<int64_t>("stride")
                                  .Attr<int32_t>("format")
                                  .Attr<int64_t>("width"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxSortKeys, sparse_nnx::SortKeys, ffi::Ffi::Bind().RemainingArgs().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxPositions, sparse_nnx::Positions,
                              ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::PRED>>().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxRunningSums, sparse_nnx::RunningSums, ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxCountUpTo, sparse_nnx::CountEachUpTo,
                              ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::S32>>().Arg<ffi::Buffer<ffi::S32>>().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(SparseNnxReserve, sparse_nnx::Reserve, ffi::Ffi::Bind().RemainingArgs().RemainingRets());

int SparseNnxFfiVersion() { return 1000 * XLA_FFI_API_MAJOR + XLA_FFI_API_MINOR; }

int SparseNnxInterface() { return sparse_nnx::kInterface; }

const char* SparseNnxOpcodes() {
#define SPARSE_NNX_NAME(name) #name " "
  return SPARSE_NNX_OPCODES(SPARSE_NNX_NAME);
}
