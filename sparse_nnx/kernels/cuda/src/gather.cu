// The pooled gather. A team takes enough whole bags to keep its loads in flight, and walks through
// their ids in order, so a bag's sum does not depend on what is around it.
//
// The generated text defines `Source`, the table's format, `Read(x)`, what becomes of each value
// that is loaded from it, and `Element`, the type of the results.

struct Job {
  const void* table;
  Features features;
};

KERNEL(gather, kBlock, Job) {
  const int index = job.features.OfBlock();
  const Feature& f = job.features.at[index];
  const Index first = (static_cast<Index>(blockIdx.x - f.first_block) * kBlock + threadIdx.x) / kTeam * f.bags_a_team;
  if (first >= f.count) return;
  const int last = Min(first + f.bags_a_team, f.count);
  const float of_invalid = f.reads_nan ? __int_as_float(0x7fc00000) : 0.0f;
  Element* const results = static_cast<Element*>(f.pooled);
  int bag = first;
  if (job.features.HasBadOffsets(index)) {
    Row filled;
    FOR_EACH_COLUMN(i) filled[i] = of_invalid;
    for (; bag < last; ++bag) StoreExact(results, bag, f.width, filled);
    return;
  }

  const unsigned stop = f.StartOf(last);
  unsigned begin = f.StartOf(bag), end = f.StartOf(bag + 1);
  Share<LongSum> sum;
  LongSum divisor;
  auto write_bags_that_end_at = [&](unsigned position) {
    NOT_UNROLLED while (bag < last && end == position) {
      const float scale = f.Scale(divisor.Value());
      Row pooled;
      FOR_EACH_COLUMN(i) pooled[i] = sum[i].Value() * scale, sum[i] = {};
      StoreExact(results, bag++, f.width, pooled);
      divisor = {}, begin = end, end = f.StartOf(Min(bag + 1, last));
    }
  };
  unsigned at = begin;
  write_bags_that_end_at(at);
  int ahead[kInFlight];
  UNROLLED for (int u = 0; u < kInFlight; ++u) ahead[u] = at + u < stop ? f.ids[at + u] : -1;
  NOT_UNROLLED for (; at < stop; at += kInFlight) {
    Row rows[kInFlight];
    float weights[kInFlight];
    UNROLLED for (int u = 0; u < kInFlight; ++u) {
      rows[u] = {}, weights[u] = ahead[u] == -1 ? 0.0f : of_invalid;
      if (f.IsRow(ahead[u])) rows[u] = Source::Load(job.table, f.first_row + ahead[u]), weights[u] = f.WeightAt(at + u);
    }
    UNROLLED for (int u = 0; u < kInFlight; ++u) {
      const bool is_row = f.IsRow(ahead[u]);
      ahead[u] = at + kInFlight + u < stop ? f.ids[at + kInFlight + u] : -1;
      FOR_EACH_COLUMN(i) sum[i].recent += weights[u] * (is_row ? Read(rows[u][i]) : 0.0f);
      divisor.recent += f.DivisorTerm(weights[u]);
      if ((at + u + 1 - begin) % kTermsBetweenCarries == 0) {
        FOR_EACH_COLUMN(i) sum[i].Carry();
        divisor.Carry();
      }
      write_bags_that_end_at(at + u + 1);
    }
  }
}
