// Makes the next level of partial sums, a team for each chunk. The result is the last buffer.
KERNEL sparse_nnx_partials(const Launch launch) {
  const Index chunk = Team(), span = Index{kChunk} << (kChunkBits * kLevels);
  if (chunk >= launch.teams) return;
  const int* keys = Integers(launch, kKeys) + chunk * span;
  if (keys[0] < 0 || keys[0] != keys[span - 1]) return;  // Nobody will read this one.
  Row sum = {};
  AddLevel(launch, kLevels, chunk * kChunk, (chunk + 1) * kChunk, sum);
  Dense::Store(launch.at[kBuffers - 1], chunk, sum);
}
