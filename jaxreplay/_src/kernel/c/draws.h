// Chooses the starts of a batch's items, as `Uniform.draw` and `Prioritized.draw` do.
#pragma once

#include "rings.h"
#include "tree.h"

// A batch is handled in chunks whose rows stay in the cache between one pass and the next.
enum { CHUNK = 256 };

typedef struct {
  int64_t first_row, size;
  uint32_t high[CHUNK], low[CHUNK];  // Each row's seed.
  int32_t env[CHUNK], age[CHUNK];
  // The slots of an item's first step, its last, and the one after that or else -1.
  int32_t slots[3][CHUNK];
} Draws;

// The 128 bits from which all of a batch's seeds are hashed.
INLINE void key_to_bits(const Sample *call, uint32_t bits[4]) {
  if (!call->key) return (void)memcpy(bits, call->bits, 4 * sizeof *bits);
  Key key = *(Key *)call->key;
  if (call->next_key) *(Key *)call->next_key = split(key, 0), key = split(key, 1);
  for (int i = 0; i < 4; i++) bits[i] = random_bits(key, i);
}

INLINE void seed(const uint32_t bits[4], Draws *draws) {
  for (int i = 0; i < draws->size; i += LANES) {
    Words zero = {0}, row = (Words)lane_numbers() + (uint32_t)(draws->first_row + i);
    *(Words *)(draws->high + i) = random_word(zero + bits[0], zero + bits[2], row);
    *(Words *)(draws->low + i) = random_word(zero + bits[1], zero + bits[3], row);
  }
}

// Fills in `items_before`, and returns the number of all items.
INLINE int64_t count_items(const Sample *call) {
  int64_t total = call->items_before[0] = 0;
  for (int64_t env = 0; env < call->rings.num_envs; env++)
    call->items_before[env + 1] = total += num_items(&call->rings, &call->starts, env);
  return total;
}

// Finds the env of the item with this `rank`. A `guess` is right if the envs are about equally full.
INLINE int64_t env_of(const Sample *call, int64_t rank, int64_t guess) {
  const int32_t *before = call->items_before;
  if (before[guess] <= rank && rank < before[guess + 1]) return guess;
  int64_t env = 0;
  for (int64_t left = call->rings.num_envs; left > 1; left -= left / 2)
    env += left / 2 & -(before[env + left / 2] <= rank);
  return env;
}

INLINE void draw_uniformly(const Sample *call, int64_t total, Draws *draws) {
  const Rings *rings = &call->rings;
  const Starts *starts = &call->starts;
  for (int i = 0; i < draws->size; i++) {
    int64_t rank = below(draws->high[i], draws->low[i], total);
    int64_t env = draws->env[i] = env_of(call, rank, below(draws->high[i], 0, rings->num_envs));
    if (starts->listed_t) {
      draws->age[i] = rank - call->items_before[env];  // Until the list's entry has been loaded.
      __builtin_prefetch(listed(rings, starts, env, draws->age[i]));
    } else {
      int64_t newer = call->items_before[env + 1] - 1 - rank;
      draws->age[i] = youngest(rings, starts, env) + newer * starts->stride;
    }
  }
  float probability = total ? 1 / (float)total : 0;
  for (int i = 0; i < draws->size; i++) {
    int64_t env = draws->env[i];
    if (starts->listed_t) draws->age[i] = rings->end[env] - *listed(rings, starts, env, draws->age[i]);
    draws->slots[0][i] = slot_at(rings, env, draws->age[i]);
    call->probability[draws->first_row + i] = probability;
    call->valid[draws->first_row + i] = total > 0;
  }
}

INLINE void draw_by_priority(const Sample *call, Draws *draws) {
  const Rings *rings = &call->rings;
  int32_t leaves[CHUNK];
  descend(&call->tree, draws->high, draws->low, draws->size, leaves);
  float total = *call->tree.total > 0 ? *call->tree.total : 1;
  for (int i = 0; i < draws->size; i++) {
    uint32_t leaf = min(leaves[i], rings->num_envs * rings->length - 1), length = rings->length;
    int64_t env = draws->env[i] = leaf / length, slot = draws->slots[0][i] = leaf % length;
    draws->age[i] = wrapped(rings, rings->cursor[env] - slot - 1) + 1;
    float mass = mass_of(call->tree.leaves[leaf]);
    call->probability[draws->first_row + i] = mass / total;
    call->valid[draws->first_row + i] = mass > 0;
  }
}

// `importance_weights`.
INLINE void weigh(const Sample *call) {
  float rarest = 1, tiny = 0x1p-126f;
  for (int64_t i = 0; i < call->size; i++) {
    float probability = call->weight[i] = call->probability[i] > tiny ? call->probability[i] : tiny;
    rarest = call->valid[i] && probability < rarest ? probability : rarest;
  }
  for (int64_t i = 0; i < call->size; i++) {
    float probability = call->weight[i] < 1 ? call->weight[i] : 1;
    call->weight[i] = call->valid[i] ? powf(rarest / probability, *call->beta) : 0;
  }
}
