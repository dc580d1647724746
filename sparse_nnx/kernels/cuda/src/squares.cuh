// In place of a rule, for update.cu: writes each row's squared norm at one of its entries.
constexpr int kArrays = 1;
struct State {};
INLINE State ReadState(void* const*, Index) { return {}; }
INLINE void RunRule(const int*, const Row& gradient, State&, void* const* arrays, Index, Index position) {
  Row squares;
  FOR_EACH_COLUMN(i) squares[i] = gradient[i] * gradient[i];
  const float total = Fold(squares, 0.0f, [](float a, float b) { return a + b; });
  if (Lane() == 0) static_cast<float*>(arrays[0])[position] = total;
}
