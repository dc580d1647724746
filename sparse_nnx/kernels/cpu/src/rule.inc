// Runs a rule, one instruction at a time, over a block of rows that stays in the L1 cache.

SPARSE_NNX_INLINE F Splat(float x) { return x - F{}; }
SPARSE_NNX_INLINE F Max(F a, F b) { return ((a > b) | (a != a)) ? a : b; }  // NaN wins, as in XLA.
SPARSE_NNX_INLINE F Min(F a, F b) { return ((a < b) | (a != a)) ? a : b; }
SPARSE_NNX_INLINE F Abs(F a) { return (F)((I)a & 0x7fffffff); }

// With AVX-512, roots come from 14-bit estimates and one Newton step: within 2 ulp,
// at a fraction of the divider's time. The step gives NaN at 0 and infinity, which need none.
SPARSE_NNX_INLINE F Sqrt(F x) {
#if SPARSE_NNX_LANES == 16
  const F y = _mm512_maskz_rsqrt14_ps(0xffff, x), root = x * y;
  const F refined = root + (0.5f * y) * (x - root * root);
  return ((x == 0.0f) | (x == INFINITY)) ? x : refined;
#elif SPARSE_NNX_LANES == 8
  return _mm256_sqrt_ps(x);
#elif defined(__x86_64__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return (F)vsqrtq_f32((float32x4_t)x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
  return x;
#endif
}

SPARSE_NNX_INLINE F Rsqrt(F x) {
#if SPARSE_NNX_LANES == 16
  const F y = _mm512_maskz_rsqrt14_ps(0xffff, x);
  const F refined = y + (0.5f * y) * (1.0f - (x * y) * y);
  return refined == refined ? refined : y;
#else
  return 1.0f / Sqrt(x);
#endif
}

// An instruction works on this many floats in a turn of its loop.
constexpr int kStride = 4 * kLanes;

// An instruction with its operands resolved. A scalar fills one turn, and is read with a step of 0.
struct Step {
  Op op;
  bool per_row;
  float* result;
  const float* operands[3];
  int64_t steps[3];
};

// The registers: `rows` values each if per-row, else `rows` x `padded_width`.
class Machine {
 public:
  Machine(const UpdateJob& job, int64_t rows) : job_(job) {
    static thread_local std::vector<float> memory;
    static thread_local std::vector<Step> steps;
    size_ = (rows * job.padded_width + kStride - 1) / kStride * kStride + kCacheLine;  // Not a multiple of 4 KiB.
    memory.assign(job.registers * size_ + job.scalars.size() * kStride + kCacheLine, 0.0f);
    base_ = memory.data() + (-reinterpret_cast<uintptr_t>(memory.data()) % 64) / sizeof(float);
    float* scalars = Register(job.registers);
    for (size_t j = 0; j < job.scalars.size(); ++j) {
      for (int i = 0; i < kStride; i += kLanes) Store(scalars + j * kStride + i, (F)(job.scalars[j] - I{}));
    }
    steps.clear();
    for (const Instruction& in : job.code) {
      Step step{in.op, in.kind == kPerRow, Register(in.result), {}, {}};
      for (int i = 0; i < 3; ++i) {
        const int32_t r = in.operands[i];
        step.operands[i] = r >= 0 ? Register(r) : scalars + (-1 - r) * kStride;
        step.steps[i] = r >= 0 ? kStride : 0;
      }
      steps.push_back(step);
    }
    steps_ = steps.data();
  }

  SPARSE_NNX_INLINE float* Register(int64_t index) const { return base_ + index * size_; }

  Upcoming Run(int64_t rows, Upcoming upcoming) const {
    for (size_t i = 0; i < job_.code.size(); ++i) Execute(steps_[i], rows, upcoming);
    return upcoming;
  }

 private:
  template <Op kOp>
  static SPARSE_NNX_INLINE F Fold(F a, F b) {
    return kOp == Op::reduce_sum_f ? a + b : kOp == Op::reduce_max_f ? Max(a, b) : Min(a, b);
  }

  // Folds each lane with the one `Half` away, and so on down to 1.
  template <Op kOp, int Half = kLanes / 2>
  static SPARSE_NNX_INLINE float FoldLanes(F x) {
    F other;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) other[i] = x[i ^ Half];
    if constexpr (Half > 1) {
      return FoldLanes<kOp, Half / 2>(Fold<kOp>(x, other));
    } else {
      return Fold<kOp>(x, other)[0];
    }
  }

  // Folds each row of `from` or, with `kProducts`, of its product with `other`.
  template <Op kOp, bool kProducts = false>
  SPARSE_NNX_INLINE void Reduce(const float* from, const float* other, float* to, int64_t rows, float identity,
                                Upcoming& upcoming) const {
    const int64_t width = job_.width, padded_width = job_.padded_width, whole = width / kLanes * kLanes;
    I tail;
    for (int i = 0; i < kLanes; ++i) tail[i] = whole + i < width ? -1 : 0;
    auto load = [&](int64_t i) SPARSE_NNX_ALWAYS { return kProducts ? Load(from + i) * Load(other + i) : Load(from + i); };
    for (int64_t r = 0; r < rows; ++r, from += padded_width, other += padded_width) {
      upcoming.Fetch(padded_width / 64);
      // The last vector may reach past the row, but never past the scalars after the registers.
      F x = whole < width ? (tail != 0 ? load(whole) : Splat(identity)) : Splat(identity);
      for (int64_t i = 0; i < whole; i += kLanes) x = Fold<kOp>(x, load(i));
      to[r] = FoldLanes<kOp>(x);
    }
  }

  // a - b * c, where c has one value a row.
  SPARSE_NNX_INLINE void SubtractScaled(const float* a, const float* b, const float* c, float* to, int64_t rows,
                                        Upcoming& upcoming) const {
    const int64_t padded_width = job_.padded_width;
    for (int64_t r = 0; r < rows; ++r) {
      upcoming.Fetch(padded_width / 64);
      // For a narrow row this reaches into the next ones, which are written after it.
      for (int64_t i = r * padded_width; i < (r + 1) * padded_width; i += kLanes) Store(to + i, Load(a + i) - Load(b + i) * c[r]);
    }
  }

  void Spread(const float* from, float* to, int64_t rows) const {
    const int64_t padded_width = job_.padded_width;
    for (int64_t r = 0; r < rows; ++r, to += padded_width) {
      int32_t bits;
      std::memcpy(&bits, from + r, 4);
      if (padded_width < kLanes) {
        for (int64_t i = 0; i < padded_width; ++i) std::memcpy(to + i, &bits, 4);
      } else {
        for (int64_t i = 0; i < padded_width; i += kLanes) Store(to + i, (F)(bits - I{}));
      }
    }
  }

  SPARSE_NNX_INLINE void Execute(const Step& step, int64_t rows, Upcoming& upcoming) const {
    const float *pa = step.operands[0], *pb = step.operands[1], *pc = step.operands[2];
    const int64_t sa = step.steps[0], sb = step.steps[1], sc = step.steps[2];
    float* out = step.result;
    float* const end = out + (step.per_row ? rows : rows * job_.padded_width);
#define SPARSE_NNX_VECTOR(name, expression)                                          \
  case Op::name:                                                                     \
    for (; out < end; out += kStride, pa += sa, pb += sb, pc += sc) {                \
      upcoming.Fetch();                                                              \
      _Pragma("GCC unroll 4") for (int i = 0; i < kStride; i += kLanes) {            \
        [[maybe_unused]] const F a = Load(pa + i), b = Load(pb + i), c = Load(pc + i); \
        Store(out + i, (F)(expression));                                             \
        if (i == 0 && end - out <= kLanes) return;                                   \
      }                                                                              \
    }                                                                                \
    return;
#define SPARSE_NNX_SCALAR(name, expression)                           \
  case Op::name:                                                      \
    for (int64_t i = 0; out + i < end; ++i) {                         \
      [[maybe_unused]] const float a = pa[sa ? i : 0], b = pb[sb ? i : 0]; \
      out[i] = (expression);                                          \
    }                                                                 \
    return;
    switch (step.op) {
      case Op::spread: return Spread(pa, out, rows);
      case Op::sub_scaled: return SubtractScaled(pa, pb, pc, out, rows, upcoming);
      case Op::sum_products: return Reduce<Op::reduce_sum_f, true>(pa, pb, out, rows, 0.0f, upcoming);
      case Op::reduce_sum_f: return Reduce<Op::reduce_sum_f>(pa, pa, out, rows, 0.0f, upcoming);
      case Op::reduce_max_f: return Reduce<Op::reduce_max_f>(pa, pa, out, rows, -INFINITY, upcoming);
      case Op::reduce_min_f: return Reduce<Op::reduce_min_f>(pa, pa, out, rows, INFINITY, upcoming);
      SPARSE_NNX_VECTOR(copy, a)
      SPARSE_NNX_VECTOR(add_f, a + b)
      SPARSE_NNX_VECTOR(sub_f, a - b)
      SPARSE_NNX_VECTOR(mul_f, a * b)
      SPARSE_NNX_VECTOR(div_f, a / b)
      SPARSE_NNX_VECTOR(add_product, a + b * c)
      SPARSE_NNX_VECTOR(sub_product, a - b * c)
      SPARSE_NNX_VECTOR(zero_if_equal, b == c ? F{} : a)
      SPARSE_NNX_VECTOR(max_f, Max(a, b))
      SPARSE_NNX_VECTOR(min_f, Min(a, b))
      SPARSE_NNX_VECTOR(neg_f, -a)
      SPARSE_NNX_VECTOR(abs_f, Abs(a))
      SPARSE_NNX_VECTOR(sign_f, a > 0.0f ? Splat(1.0f) : a < 0.0f ? Splat(-1.0f) : a)
      SPARSE_NNX_VECTOR(sqrt_f, Sqrt(a))
      SPARSE_NNX_VECTOR(rsqrt_f, Rsqrt(a))
      SPARSE_NNX_VECTOR(is_finite_f, Abs(a) < INFINITY)
      SPARSE_NNX_VECTOR(lt_f, a < b)
      SPARSE_NNX_VECTOR(le_f, a <= b)
      SPARSE_NNX_VECTOR(gt_f, a > b)
      SPARSE_NNX_VECTOR(ge_f, a >= b)
      SPARSE_NNX_VECTOR(eq_f, a == b)
      SPARSE_NNX_VECTOR(ne_f, a != b)
      SPARSE_NNX_VECTOR(add_i, (U)a + (U)b)
      SPARSE_NNX_VECTOR(sub_i, (U)a - (U)b)
      SPARSE_NNX_VECTOR(mul_i, (U)a * (U)b)
      SPARSE_NNX_VECTOR(max_i, (I)a > (I)b ? a : b)
      SPARSE_NNX_VECTOR(min_i, (I)a < (I)b ? a : b)
      SPARSE_NNX_VECTOR(lt_i, (I)a < (I)b)
      SPARSE_NNX_VECTOR(le_i, (I)a <= (I)b)
      SPARSE_NNX_VECTOR(gt_i, (I)a > (I)b)
      SPARSE_NNX_VECTOR(ge_i, (I)a >= (I)b)
      SPARSE_NNX_VECTOR(eq_i, (I)a == (I)b)
      SPARSE_NNX_VECTOR(ne_i, (I)a != (I)b)
      SPARSE_NNX_VECTOR(and_bits, (I)a & (I)b)
      SPARSE_NNX_VECTOR(or_bits, (I)a | (I)b)
      SPARSE_NNX_VECTOR(xor_bits, (I)a ^ (I)b)
      SPARSE_NNX_VECTOR(not_bits, ~(I)a)
      SPARSE_NNX_VECTOR(select_n_bits, (I)a != 0 ? c : b)
      SPARSE_NNX_VECTOR(convert_if, __builtin_convertvector((I)a, F))
      SPARSE_NNX_VECTOR(convert_bf, (I)a & (I)Splat(1.0f))
      SPARSE_NNX_VECTOR(convert_bi, (I)a & 1)
      SPARSE_NNX_SCALAR(exp_f, std::exp(a))
      SPARSE_NNX_SCALAR(log_f, std::log(a))
      SPARSE_NNX_SCALAR(log1p_f, std::log1p(a))
      SPARSE_NNX_SCALAR(expm1_f, std::expm1(a))
      SPARSE_NNX_SCALAR(tanh_f, std::tanh(a))
      SPARSE_NNX_SCALAR(logistic_f, 1.0f / (1.0f + std::exp(-a)))
      SPARSE_NNX_SCALAR(pow_f, std::pow(a, b))
      SPARSE_NNX_SCALAR(floor_f, std::floor(a))
      SPARSE_NNX_SCALAR(ceil_f, std::ceil(a))
      case Op::kCount: return;
    }
#undef SPARSE_NNX_VECTOR
#undef SPARSE_NNX_SCALAR
  }

  const UpdateJob& job_;
  float* base_;
  int64_t size_;
  const Step* steps_;
};
