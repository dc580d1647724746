// The features of one launch. Kernels read each one's arrays where the user put them.
//
// The generated text defines kFeatures, the most that the kernel's parameter has room for.

enum Combiner { kSum, kMean, kSqrtn };
constexpr int kOffsetChecks = 8;  // The blocks that check one feature's offsets. As in features.py.

struct Feature {
  const int* ids;
  const float* weights;  // Null for ones.
  const int* offsets;    // Null if every bag has `length` ids.
  void* pooled;          // A gather's result.
  int size, count, length;  // The number of ids, of bags, and of ids in a padded bag.
  int first_row, rows, width, combiner, reads_nan;
  int first_entry, first_bag, first_block;  // Counted through the features of this launch.
  int span;  // The threads of a gather that share a bag, or 0 if each bag is one id.

  INLINE int StartOf(int bag) const { return offsets != nullptr ? offsets[bag] : bag * length; }
  INLINE bool IsRow(int id) const { return static_cast<unsigned>(id) < static_cast<unsigned>(rows); }
  INLINE float WeightAt(int position) const { return weights != nullptr ? weights[position] : 1.0f; }

  // What an id adds to its bag's divisor, and what the sum of those makes of the bag's sum.
  INLINE float DivisorTerm(float weight) const { return combiner == kSqrtn ? weight * weight : weight; }
  INLINE float Scale(float divisor) const {
    if (combiner == kSum) return 1.0f;
    return divisor == 0 ? 0.0f : 1 / (combiner == kSqrtn ? sqrtf(divisor) : divisor);
  }
};

struct Features {
  const int* bad_offsets;  // `[count, kOffsetChecks]`, from check_offsets. Null if none is ragged.
  int count;
  Feature at[kFeatures];

  INLINE int OfBlock() const {
    return LastAtMost(count, blockIdx.x, [&](int i) { return at[i].first_block; });
  }
  // No kernel follows offsets that are bad, so none reads outside a buffer.
  INLINE bool HasBadOffsets(int i) const {
    if (at[i].offsets == nullptr) return false;
    int any = 0;
    UNROLLED for (int part = 0; part < kOffsetChecks; ++part) any |= bad_offsets[i * kOffsetChecks + part];
    return any != 0;
  }
};
