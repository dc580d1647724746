// The least that any update must do: read and write each touched row of each array once.
#include <stdint.h>

void touch(float** arrays, const int64_t* widths, int count, const int64_t* rows, int64_t n) {
  int64_t floats = 0;
  for (int a = 0; a < count; ++a) floats += widths[a] < 16 ? 16 : widths[a];
  const int64_t ahead = 2 + 64 * 16 / floats;  // About 64 cache lines on their way.
#pragma omp parallel for schedule(static)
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
