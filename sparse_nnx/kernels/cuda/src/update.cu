// The fused update, a team for each entry. The keys are the table's rows, sorted, and then -1s.
// The team at the start of a run sums it, and is the only one to write its row.
//
// After the partial sums come the rule's scalars, the table and slots, and those again as results.
// The generated text defines kArrays, and from the rule's program:
//   State                                      a row of the table and of each slot
//   ReadState(arrays, row)                     loads it
//   RunRule(words, gradient, old, arrays, row) stores the new one

// The end of the run that starts at `from`. It gallops, since most runs are short.
INLINE Index EndOfRun(const int* keys, Index from, Index size) {
  Index last = from, step = 1;
  for (; last + step < size && keys[last + step] == keys[from]; step *= 2) last += step;
  for (step /= 2; step > 0; step /= 2) {
    if (last + step < size && keys[last + step] == keys[from]) last += step;
  }
  return last + 1;
}

KERNEL sparse_nnx_update(const Launch launch) {
  const Index from = Team();
  if (from >= launch.teams) return;
  const int* keys = Integers(launch, kKeys);
  const int row = keys[from];
  if (row < 0 || (from > 0 && keys[from - 1] == row)) return;
  void* const* arrays = launch.at + kBuffers - kArrays;
  State old = ReadState(arrays, row);  // These loads are in flight while the run is summed.
  const Row gradient = SumRun(launch, from, EndOfRun(keys, from, launch.teams));
  RunRule(Integers(launch, kPartials + kLevels), gradient, old, arrays, row);
}
