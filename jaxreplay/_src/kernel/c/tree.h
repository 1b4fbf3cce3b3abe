// The sum tree of samplers/sum_tree/heap.py, with a draw or a node in each lane. Every sum is taken
// from left to right, as there, so that both round alike and draw the same leaves.
#pragma once

#include <math.h>

#include "arguments.h"
#include "random.h"

enum { FAN_OUT_BITS = 3, FAN_OUT = 1 << FAN_OUT_BITS, BLOCK = 16, WIDEST_ROOT = 32 };
// The entries of the leaves, as in samplers/sum_tree/rows.py.
enum { PENDING = INT32_MIN, UNIT_MASS = 0x6F800001, BITS_OF_ONE = 0x3F800000 };

typedef union {
  float mass;
  int32_t entry;
} Leaf;

// `MassRule.entry`.
INLINE int32_t entry_of(const Tree *tree, float priority) {
  Leaf size = {.mass = fabsf(priority)};
  if (*tree->alpha < 1e-5f) return UNIT_MASS + (size.entry >> 3);
  float mass = powf(size.mass + *tree->eps, *tree->alpha);
  return (Leaf){.mass = mass > 0x1p96f ? 0x1p96f : mass}.entry;
}

INLINE float mass_of(int32_t entry) {
  return (Leaf){.entry = entry >= UNIT_MASS ? BITS_OF_ONE : max(entry, 0)}.mass;
}

// Nodes are numbered from the root, 0, level by level. Row `n` of `inner` has node `n`'s children.
INLINE int64_t first_node(int64_t level) {
  return (((int64_t)1 << FAN_OUT_BITS * level) - 1) / (FAN_OUT - 1);
}

INLINE int64_t num_nodes(Tree tree, int64_t level) {
  return ((tree.num_blocks - 1) >> FAN_OUT_BITS * (tree.depth - level)) + 1;
}

INLINE float *sums_of_level(Tree tree, int64_t level) {
  return level ? tree.inner + first_node(level) - 1 : tree.total;
}

// `sums[c]` gets the mass of children 0 to `c` of `LANES` nodes, counted within their level.
INLINE void sum_children(Tree tree, int64_t level, const int32_t *node, Floats *sums) {
  Ints masses[FAN_OUT];
  load_columns(sums_of_level(tree, level + 1), FAN_OUT, node, masses);
  sums[0] = (Floats)masses[0];
  UNROLLED for (int c = 1; c < FAN_OUT; c++) sums[c] = sums[c - 1] + (Floats)masses[c];
}

INLINE void sum_leaves(Tree tree, const int32_t *block, Floats *sums) {
  Ints entries[BLOCK];
  load_columns(tree.leaves, BLOCK, block, entries);
  UNROLLED for (int c = 0; c < BLOCK; c++) {
    Ints counted = entries[c] & (entries[c] > 0);
    Floats mass = (Floats)where(counted >= UNIT_MASS, (Ints){0} + BITS_OF_ONE, counted);
    sums[c] = c ? sums[c - 1] + mass : mass;
  }
}

// Samples a child. The target is below the last sum, so the first sum above it has some mass.
INLINE Ints choose(const Floats *sums, int64_t width, Words random) {
  Floats target = unit(random) * sums[width - 1];
  Ints child = {0};
  UNROLLED for (int c = 0; c < width - 1; c++) child -= sums[c] <= target;
  return child;
}

// Each of the tree's levels takes another word from a draw's seed.
INLINE Words word_for(const uint32_t *high, const uint32_t *low, uint32_t counter) {
  return random_word(*(Words *)high, *(Words *)low, (Words){0} + counter);
}

// Samples a leaf for each of `size` seeds, a level at a time so that their cache misses overlap.
// The arrays have room for whole vectors.
INLINE void descend(Tree tree, const uint32_t *high, const uint32_t *low, int size, int32_t *node) {
  Floats root[WIDEST_ROOT], sums[BLOCK], total = {0};
  int64_t width = num_nodes(tree, tree.top);
  for (int c = 0; c < width; c++) root[c] = total += sums_of_level(tree, tree.top)[c];
  for (int i = 0; i < size; i += LANES)
    *(Ints *)(node + i) = choose(root, width, word_for(high + i, low + i, tree.depth + 1));

  for (int64_t level = tree.top; level < tree.depth; level++) {
    bool is_last = level + 1 == tree.depth;
    const float *below = is_last ? (float *)tree.leaves : sums_of_level(tree, level + 2);
    Ints last = (Ints){0} + (int32_t)(num_nodes(tree, level + 1) - 1);
    for (int i = 0; i < size; i += LANES) {
      sum_children(tree, level, node + i, sums);
      Ints child = choose(sums, FAN_OUT, word_for(high + i, low + i, level - tree.top));
      child += *(Ints *)(node + i) * FAN_OUT;
      *(Ints *)(node + i) = where(child > last, last, child);
      UNROLLED for (int j = i; j < i + LANES; j++)
          __builtin_prefetch(below + (int64_t)node[j] * (is_last ? BLOCK : FAN_OUT));
    }
  }
  for (int i = 0; i < size; i += LANES) {
    sum_leaves(tree, node + i, sums);
    Ints column = choose(sums, BLOCK, word_for(high + i, low + i, tree.depth));
    *(Ints *)(node + i) = *(Ints *)(node + i) * BLOCK + column;
  }
}

// Recomputes the ancestors of `size` blocks of leaves. It overwrites `node`, which must have room
// for `LANES` more.
static inline void refresh(Tree tree, int32_t *node, int64_t size) {
  for (int64_t level = tree.depth; level >= 0 && size; level--) {
    if (size >= num_nodes(tree, level)) {  // Then it is less work to recompute them all.
      size = num_nodes(tree, level);
      for (int64_t i = 0; i < size; i++) node[i] = i;
    }
    for (int j = 0; j < LANES; j++) node[size + j] = node[size - 1];
    float *stored = sums_of_level(tree, level);
    for (int64_t i = 0; i < size; i += LANES) {
      Floats sums[BLOCK], total;
      if (level == tree.depth) sum_leaves(tree, node + i, sums), total = sums[BLOCK - 1];
      else sum_children(tree, level, node + i, sums), total = sums[FAN_OUT - 1];
      UNROLLED for (int j = 0; j < LANES; j++) stored[node[i + j]] = total[j];
      *(Ints *)(node + i) >>= FAN_OUT_BITS;
    }
  }
}
