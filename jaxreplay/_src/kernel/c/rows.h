// Moves the bytes of steps.
#pragma once

#include "arguments.h"
#include "vectors.h"

enum { CACHE_LINE = 64, LONGEST_PREFETCH = 8 * CACHE_LINE, ANY_SIZE = 0 };

// Calls `function(..., most)` with a constant that bounds `size`, so that it is compiled for each.
// Most rows are so short that a call of `memcpy`, or a loop, would take longer than the copy does.
// clang-format off
#define BY_SIZE(size, function, ...) \
  ((size) == 1 ? function(__VA_ARGS__, 1) \
   : (size) == 4 ? function(__VA_ARGS__, 4) \
   : (size) < 8 || (size) > 128 ? function(__VA_ARGS__, ANY_SIZE) \
   : (size) <= 16 ? function(__VA_ARGS__, 16) \
   : (size) <= 32 ? function(__VA_ARGS__, 32) \
   : (size) <= 64 ? function(__VA_ARGS__, 64) \
   : (size) <= 96 ? function(__VA_ARGS__, 96) \
                  : function(__VA_ARGS__, 128))
// clang-format on

INLINE char *stored_at(const Column *column, int64_t env, int64_t slot) {
  return column->stored + env * column->env_stride + slot * column->slot_stride;
}

INLINE void copy(char *to, const char *from, int64_t size, int most) {
  if (most <= 4) return (void)memcpy(to, from, most == ANY_SIZE ? size : most);
  int piece = min(most / 2, 32);
  UNROLLED for (int i = 0; i < most - piece; i += piece) memcpy(to + i, from + i, piece);
  memcpy(to + size - piece, from + size - piece, piece);  // It may overlap the one before.
}

// GCC would expand a `memcpy` of this size into narrower vectors.
INLINE void copy_line(char *to, const char *from) {
  typedef char Bytes __attribute__((vector_size(sizeof(Ints)), aligned(1), may_alias));
  UNROLLED for (size_t i = 0; i < CACHE_LINE / sizeof(Bytes); i++) {
    ((Bytes *)to)[i] = ((const Bytes *)from)[i];
  }
}

// For kilobytes that aren't in the cache. A processor reads ahead in both halves at once.
INLINE void copy_halves(char *to, const char *from, int64_t size) {
  int64_t half = size / (2 * CACHE_LINE) * CACHE_LINE;
  for (int64_t i = 0; i < half; i += CACHE_LINE) {
    copy_line(to + i, from + i);
    copy_line(to + half + i, from + half + i);
  }
  memcpy(to + 2 * half, from + 2 * half, size - 2 * half);
}

// Starts loading a row. The processor goes on with the rest of a long one by itself.
INLINE void prefetch(const void *row, int64_t size, int most) {
  size = most == ANY_SIZE ? min(size, LONGEST_PREFETCH) : size;
  for (int i = 0; i < (most == ANY_SIZE ? size : most); i += CACHE_LINE)
    __builtin_prefetch((const char *)row + i);
  if (most == ANY_SIZE || most > 4) __builtin_prefetch((const char *)row + size - 1);
}
