// The least that any step must do. See floor.py.
#include <stdint.h>

int32_t step(float** arrays, const int64_t* widths, int64_t count, const int64_t* rows, int64_t n,
             const int32_t* ids, int64_t id_count, const float* grads, int64_t size, float* output) {
  int64_t floats = 0;
  for (int a = 0; a < count; ++a) floats += widths[a] < 16 ? 16 : widths[a];
  const int64_t ahead = 2 + 64 * 16 / floats;  // About 64 cache lines on their way.
  int32_t seen = 0;
#pragma omp parallel reduction(| : seen)
  {
#pragma omp for schedule(static) nowait
    for (int64_t i = 0; i < id_count; ++i) seen |= ids[i];
#pragma omp for schedule(static) nowait
    for (int64_t i = 0; i < size; ++i) output[i] = grads[i] + 1.0f;
#pragma omp for schedule(static)
    for (int64_t i = 0; i < n; ++i) {
      for (int a = 0; a < count; ++a) {
        const int64_t width = widths[a];
        const float* coming = arrays[a] + rows[i + ahead < n ? i + ahead : i] * width;
        for (int64_t j = 0; j < width; j += 16) __builtin_prefetch(coming + j, 0, 2);
        float* row = arrays[a] + rows[i] * width;
        for (int64_t j = 0; j < width; ++j) row[j] += 1.0f;
      }
    }
  }
  return seen;
}
