// Moves the bytes of steps.
#pragma once

#include "arguments.h"
#include "vectors.h"

enum { CACHE_LINE = 64, LONGEST_PREFETCH = 8 * CACHE_LINE, LONGEST_SHORT_ROW = 8 * CACHE_LINE };

INLINE char *stored_at(const Column *column, int64_t env, int64_t slot) {
  return column->stored + env * column->env_stride + slot * column->slot_stride;
}

// Starts loading a row. The processor goes on with the rest of a long one by itself.
INLINE void prefetch(const void *row, int64_t size) {
  size = min(size, LONGEST_PREFETCH);
  for (int64_t i = 0; i < size - 1; i += CACHE_LINE) __builtin_prefetch((const char *)row + i);
  __builtin_prefetch((const char *)row + size - 1);
}

// Copies `piece` bytes at a time. The last piece may overlap the one before it.
INLINE void copy_in_pieces(char *to, const char *from, int64_t size, int piece) {
  for (int64_t i = 0; i < size - piece; i += piece) memcpy(to + i, from + i, piece);
  memcpy(to + size - piece, from + size - piece, piece);
}

// Like `memcpy`, whose call takes longer than copying a short row does.
INLINE void copy(char *to, const char *from, int64_t size) {
  if (size == 4) memcpy(to, from, 4);
  else if (size == 1) *to = *from;
  else if (size > LONGEST_SHORT_ROW || size < 4) memcpy(to, from, size);
  else if (size >= 32) copy_in_pieces(to, from, size, 32);
  else if (size >= 8) copy_in_pieces(to, from, size, 8);
  else copy_in_pieces(to, from, size, 4);
}
