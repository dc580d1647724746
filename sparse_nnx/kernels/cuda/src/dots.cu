// The dot product of each id's row with its bag's query. A team takes a few ids of one bag.
//
// The generated text defines `Source`, the table's format.

struct Job {
  const void* table;
  const int* ids;        // `[bags, length]`, as is `dots`.
  const float* queries;  // `[bags, kWidth]`.
  float* dots;
  int bags, length, first_row, rows, reads_nan;
};

KERNEL(dots, kBlock, Job) {
  const Index team = (static_cast<Index>(blockIdx.x) * kBlock + threadIdx.x) / kTeam;
  const int teams_a_bag = (job.length + kInFlight - 1) / kInFlight;
  const Index bag = team / teams_a_bag;
  if (bag >= job.bags) return;
  const Index first = bag * job.length + team % teams_a_bag * kInFlight, stop = (bag + 1) * job.length;
  const Row query = LoadExact(job.queries, bag, kWidth);
  int ids[kInFlight];
  Row rows[kInFlight] = {};
  auto is_row = [&](int id) { return id >= 0 && id < job.rows; };
  UNROLLED for (int u = 0; u < kInFlight; ++u) ids[u] = first + u < stop ? job.ids[first + u] : -1;
  UNROLLED for (int u = 0; u < kInFlight; ++u) {
    if (is_row(ids[u])) rows[u] = Source::Load(job.table, job.first_row + ids[u]);
  }
  UNROLLED for (int u = 0; u < kInFlight; ++u) {
    FOR_EACH_COLUMN(i) rows[u][i] *= query[i];
    const float dot = Fold(rows[u], 0.0f, [](float a, float b) { return a + b; });
    const float of_no_row = job.reads_nan && ids[u] != -1 ? __int_as_float(0x7fc00000) : 0.0f;
    if (Lane() == 0 && first + u < stop) job.dots[first + u] = is_row(ids[u]) ? dot : of_no_row;
  }
}
