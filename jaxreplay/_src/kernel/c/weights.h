// `importance_weights`.
#pragma once

#include "arguments.h"
#include "vectors.h"

// `base ** exponent` for a normal `base`, from the series for `log` and `exp`. `powf` takes one
// number at a time, and would be a tenth of a cycle.
INLINE Floats power(Floats base, float exponent) {
  const float ln2 = 0.69314718f, whole = 0x1.8p23f;  // Adding `whole` rounds to an integer.
  Ints twos = ((Ints)base - 0x3F3504F3) >> 23;       // So that the rest is within sqrt(2) of 1.
  Floats rest = (Floats)((Ints)base - twos * (1 << 23)), s = (rest - 1) / (rest + 1), sum = {0};
  UNROLLED for (int k = 9; k > 0; k -= 2) sum = sum * s * s + 2.f / k;
  Floats log2 = (__builtin_convertvector(twos, Floats) + sum * s / ln2) * exponent;
  Floats rounded = log2 + whole, remainder = (log2 - (rounded - whole)) * ln2, exp = {0};
  UNROLLED for (int k = 7; k > 0; k--) exp = exp * remainder * (1.f / k) + 1;
  return (Floats)((Ints)(exp * (Floats)(((Words)rounded + 127) << 23)) & ~(log2 < -126));
}

// The bits of positive floats sort as the floats do.
INLINE void weigh(const int32_t *probability, int64_t size, float beta, float *weight) {
  const int32_t tiny = 1 << 23, one = 127 << 23;
  int32_t rarest = one;
  for (int64_t i = 0; i < size; i++) rarest = probability[i] < rarest ? probability[i] : rarest;
  Floats smallest = (Floats)((Ints){0} + (int32_t)max(rarest, tiny));
  for (int64_t i = 0; i < size; i += LANES) {
    Ints bits = {0};
    bool is_whole = i + LANES <= size;
    if (is_whole) bits = *(Ints *)(probability + i);
    else memcpy(&bits, probability + i, 4 * (size - i));
    bits = where(bits < tiny, (Ints){0} + tiny, where(bits > one, (Ints){0} + one, bits));
    Floats weights = power(smallest / (Floats)bits, beta);
    if (is_whole) *(Floats *)(weight + i) = weights;
    else memcpy(weight + i, &weights, 4 * (size - i));
  }
}
