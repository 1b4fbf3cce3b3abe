// The random numbers of compute/draws.py, bit for bit.
#pragma once

#include "vectors.h"

typedef struct {
  uint32_t words[2];
} Key;

// Threefry-2x32 with 20 rounds (Salmon et al., 2011). This is key `i` of `jax.random.split`.
INLINE Key split(Key key, uint32_t i) {
  static const int rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  uint32_t schedule[3] = {key.words[0], key.words[1], key.words[0] ^ key.words[1] ^ 0x1BD11BDA};
  uint32_t x = schedule[0], y = i + schedule[1];
  UNROLLED for (int group = 1; group <= 5; group++) {
    UNROLLED for (int round = 0; round < 4; round++) {
      int bits = rotations[(group - 1) % 2][round];
      x += y;
      y = (y << bits | y >> (32 - bits)) ^ x;
    }
    x += schedule[group % 3];
    y += schedule[(group + 1) % 3] + group;
  }
  return (Key){{x, y}};
}

// Word `i` of `jax.random.bits`.
INLINE uint32_t random_bits(Key key, uint32_t i) {
  Key block = split(key, i);
  return block.words[0] ^ block.words[1];
}

INLINE Words scramble(Words word) {
  word = (word ^ word >> 16) * 0x85EBCA6Bu;
  word = (word ^ word >> 13) * 0xC2B2AE35u;
  return word ^ word >> 16;
}

// Element `counter` of the stream that each lane's seed starts.
INLINE Words random_word(Words high, Words low, Words counter) {
  return scramble(scramble(high + counter * 0x9E3779B9u) ^ low);
}

INLINE Floats unit(Words words) {
  return __builtin_convertvector((Ints)(words >> 8), Floats) * 0x1p-24f;
}

// Uniform in [0, bound), or 0: the top word of the 64-bit seed times `bound`.
INLINE int64_t below(uint32_t high, uint32_t low, uint64_t bound) {
  return (high * bound + (low * bound >> 32)) >> 32;
}
