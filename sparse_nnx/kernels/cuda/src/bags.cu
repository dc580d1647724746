// Two small passes over the bags of features. Padded bags that are summed need neither.

constexpr int kThreads = 256, kLanesABag = 8;  // As in features.py.

struct Job {
  void* result;
  Features features;
};

// For each feature and each of its kOffsetChecks blocks, how many of that block's offsets are bad.
KERNEL(check_offsets, kThreads, Job) {
  const Feature& f = job.features.at[blockIdx.x / kOffsetChecks];
  int bad = 0;
  Index bag = blockIdx.x % kOffsetChecks * kThreads + threadIdx.x;
  for (; f.offsets != nullptr && bag < f.count; bag += kOffsetChecks * kThreads) {
    const int from = f.offsets[bag], to = f.offsets[bag + 1];
    bad += from < 0 || to < from || to > f.size;
  }
  bad = SumOverBlock<kThreads>(bad);
  if (threadIdx.x == 0) static_cast<int*>(job.result)[blockIdx.x] = bad;
}

// What "mean" or "sqrtn" multiplies each bag by. The bags of other features are left unwritten.
KERNEL(bag_scales, kThreads, Job) {
  const int index = job.features.OfBlock();
  const Feature& f = job.features.at[index];
  const Index bag = (static_cast<Index>(blockIdx.x - f.first_block) * kThreads + threadIdx.x) / kLanesABag;
  if (bag >= f.count || f.combiner == kSum || job.features.HasBadOffsets(index)) return;
  LongSum divisor;
  const int to = f.StartOf(bag + 1);
  for (Index e = Index{f.StartOf(bag)} + threadIdx.x % kLanesABag; e < to; e += kLanesABag) {
    if (f.IsRow(f.ids[e])) divisor.recent += f.DivisorTerm(f.WeightAt(e));
    divisor.Carry();
  }
  const float scale = f.Scale(SumOverLanes<kLanesABag>(divisor.Value()));
  if (threadIdx.x % kLanesABag == 0) static_cast<float*>(job.result)[f.first_bag + bag] = scale;
}
