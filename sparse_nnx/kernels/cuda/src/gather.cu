// The pooled gather, a team for each bag. The last buffers are where each bag starts, and the result.
KERNEL sparse_nnx_gather(const Launch launch) {
  const Index bag = Team();
  if (bag >= launch.teams) return;
  const int* starts = Integers(launch, kBuffers - 2);
  Dense::Store(launch.at[kBuffers - 1], bag, SumRun(launch, starts[bag], starts[bag + 1]));
}
