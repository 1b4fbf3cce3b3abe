// Vectors with one lane for each of several draws or tree nodes. The kernel is built once for each
// instruction set, and only this file knows which.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

// A comparison of vectors gives `Ints`: -1 where it holds, and 0 elsewhere.
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t clamp(int64_t x, int64_t low, int64_t high) { return min(max(x, low), high); }
INLINE Ints where(Ints mask, Ints a, Ints b) { return (mask & a) | (~mask & b); }

static const uint32_t LANE_NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7};

// Transposes: `columns[c]` gets entry `c` of the rows `row[0]` to `row[LANES - 1]` of `table`.
INLINE void load_columns(const void *table, int width, const int32_t *row, Ints *columns) {
  const float *rows[LANES];
  UNROLLED for (int i = 0; i < LANES; i++) rows[i] = (const float *)table + (int64_t)row[i] * width;
  UNROLLED for (int c = 0; c < width; c += 4) {
#ifdef __AVX2__
    __m256 four[4];
    UNROLLED for (int i = 0; i < 4; i++) {
      __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(rows[i] + c));
      four[i] = _mm256_insertf128_ps(low, _mm_loadu_ps(rows[i + 4] + c), 1);
    }
    __m256 a = _mm256_unpacklo_ps(four[0], four[1]), b = _mm256_unpacklo_ps(four[2], four[3]);
    __m256 y = _mm256_unpackhi_ps(four[0], four[1]), z = _mm256_unpackhi_ps(four[2], four[3]);
    columns[c] = (Ints)_mm256_shuffle_ps(a, b, 0x44);
    columns[c + 1] = (Ints)_mm256_shuffle_ps(a, b, 0xEE);
    columns[c + 2] = (Ints)_mm256_shuffle_ps(y, z, 0x44);
    columns[c + 3] = (Ints)_mm256_shuffle_ps(y, z, 0xEE);
#else
    UNROLLED for (int i = c; i < c + 4; i++) columns[i] =
        (Ints)(Floats){rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
#endif
  }
}
