// Chooses the starts of a batch's items, as `Uniform.draw` and `Prioritized.draw` do.
#pragma once

#include "rings.h"
#include "rows.h"
#include "threads.h"
#include "tree.h"

enum { FIRST_STEP, LAST_STEP, NEXT_STEP };  // Of an item, as in `Column.which`.

typedef struct {
  int64_t first_row, size;
  uint32_t high[CHUNK], low[CHUNK];  // Each row's seed.
  int32_t env[CHUNK], age[CHUNK], slots[NEXT_STEP + 1][CHUNK];
  uint32_t last_marks[CHUNK];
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
    Words zero = {0}, row = *(Words *)LANE_NUMBERS + (uint32_t)(draws->first_row + i);
    *(Words *)(draws->high + i) = random_word(zero + bits[0], zero + bits[2], row);
    *(Words *)(draws->low + i) = random_word(zero + bits[1], zero + bits[3], row);
  }
}

// Fills in `items_before`, and returns the number of all items.
INLINE int64_t count_items(const Sample call) {
  int64_t total = call.items_before[0] = 0;
  for (int64_t env = 0; env < call.rings.num_envs; env++)
    call.items_before[env + 1] = total += num_items(ring_of(&call.rings, env), &call.starts);
  return total;
}

// Finds the env of the item with this `rank`. The `guess` is right if the envs are about as full.
INLINE int64_t env_of(const Sample *call, int64_t rank, int64_t guess) {
  const int32_t *before = call->items_before;
  if (before[guess] <= rank && rank < before[guess + 1]) return guess;
  int64_t env = 0;
  for (int64_t left = call->rings.num_envs; left > 1; left -= left / 2)
    env += left / 2 & -(before[env + left / 2] <= rank);
  return env;
}

INLINE void start_at(const Sample *call, Draws *draws, int64_t i, Ring ring, int64_t age) {
  int64_t slot = draws->slots[FIRST_STEP][i] = slot_at(ring, draws->age[i] = age);
  call->t[draws->first_row + i] = ring.end - age;
  if (!call->n_step) return;
  __builtin_prefetch(marks_at(&call->rings, ring.env, slot));
  __builtin_prefetch(marks_at(&call->rings, ring.env, slot + call->n_step) - 1);
}

INLINE void draw_uniformly(const Sample *call, int64_t total, Draws *draws) {
  const Starts *starts = &call->starts;
  int64_t size = draws->size;
  int32_t *entries[CHUNK];
  for (int64_t i = 0; i < size; i++) {
    int64_t rank = below(draws->high[i], draws->low[i], total);
    int64_t env = draws->env[i] =
        env_of(call, rank, below(draws->high[i], 0, call->rings.num_envs));
    Ring ring = ring_of(&call->rings, env);
    if (starts->listed_t) {
      __builtin_prefetch(entries[i] = listed(ring, starts, rank - call->items_before[env]));
    } else {
      int64_t newer = call->items_before[env + 1] - 1 - rank;
      start_at(call, draws, i, ring, youngest(ring, starts) + newer * starts->stride);
    }
  }
  for (int64_t i = 0; starts->listed_t && i < size; i++) {
    Ring ring = ring_of(&call->rings, draws->env[i]);
    start_at(call, draws, i, ring, ring.end - *entries[i]);
  }
  float probability = total ? 1 / (float)total : 0;
  for (int64_t row = draws->first_row; row < draws->first_row + size; row++)
    call->probability[row] = probability, call->weight[row] = 1;
  memset(call->valid + draws->first_row, total > 0, size);
}

INLINE void draw_by_priority(const Sample *call, Draws *draws) {
  int32_t leaves[CHUNK];
  descend(call->tree, draws->high, draws->low, draws->size, leaves);
  float total = *call->tree.total > 0 ? *call->tree.total : 1;
  uint32_t length = call->rings.length, last = call->rings.num_envs * length - 1;
  for (int64_t i = 0; i < draws->size; i++) {
    uint32_t leaf = min(leaves[i], last);
    Ring ring = ring_of(&call->rings, draws->env[i] = leaf / length);
    start_at(call, draws, i, ring, wrapped(ring.cursor - (int64_t)(leaf % length) - 1, length) + 1);
    float mass = mass_of(call->tree.leaves[leaf]);
    call->probability[draws->first_row + i] = mass / total;
    call->valid[draws->first_row + i] = mass > 0;
  }
}
