// `writing.extend`: adds rows of steps, one after another.
#include "pages.h"
#include "rings.h"
#include "rows.h"
#include "tree.h"

enum { LONG_EPISODE = 1 << 30, MAX_LENGTH = 1 << 28, MOST_CHANGES = 2048, ENVS_AHEAD = 8 };

// The blocks of leaves whose ancestors are out of date.
typedef struct {
  int64_t size;
  int32_t blocks[MOST_CHANGES + LANES];
} Changes;

INLINE bool flag(const uint8_t *flags, int64_t i, bool otherwise) {
  return flags ? flags[i] != 0 : otherwise;
}

INLINE void set_leaf(const Tree *tree, Changes *changes, int64_t leaf, int32_t entry) {
  tree->leaves[leaf] = entry;
  // An env's changes are in two runs, at its cursor and at its youngest item.
  int64_t size = changes->size, block = leaf / BLOCK;
  if (size >= 2 && (changes->blocks[size - 1] == block || changes->blocks[size - 2] == block)) return;
  changes->blocks[changes->size++] = block;
  if (changes->size == MOST_CHANGES) refresh(tree, changes->blocks, MOST_CHANGES), changes->size = 0;
}

static bool is_neither(float own, float current, float first) {
  return first >= 0 && fabsf(own - current) > 1e-5f * current && fabsf(own - first) > 1e-5f * first;
}

// The part of `Prioritized.add` that all envs share: the rule, and each row's default priority.
static void prepare_priorities(const Extend *call) {
  const Tree *tree = &call->tree;
  if (*call->first_alpha < 0) {
    *tree->alpha = *call->first_alpha = *call->own_alpha;
    *tree->eps = *call->first_eps = *call->own_eps;
  }
  count(call->alpha_mismatches, is_neither(*call->own_alpha, *tree->alpha, *call->first_alpha) ||
                                    is_neither(*call->own_eps, *tree->eps, *call->first_eps));
  int64_t num_envs = call->rings.num_envs;
  for (int64_t row = 0; row < call->num_rows; row++) {
    float before = *tree->largest;
    for (int64_t i = row * num_envs; call->priority && i < (row + 1) * num_envs; i++) {
      if (!flag(call->mask, i, true)) continue;
      float size = fabsf(call->priority[i]);
      if (!isfinite(size)) count(call->rejected_priorities, 1);
      else if (size > *tree->largest) *tree->largest = size;
    }
    call->initial_entries[row] = row && *tree->largest == before
                                     ? call->initial_entries[row - 1]
                                     : entry_of(tree, *(call->initial ? call->initial : tree->largest));
  }
}

// Moves the cursor past a new step, and drops the item that has expired.
INLINE void advance(const Extend *call, Changes *changes, int64_t env, int64_t slot) {
  const Rings *rings = &call->rings;
  const Starts *starts = &call->starts;
  bool was_full = rings->size[env] >= rings->length;
  rings->end_wraps[env] += rings->end[env] == -1;
  rings->end[env]++;
  rings->cursor[env] = next_slot(rings, slot);
  rings->size[env] += !was_full;
  if (!was_full) return;
  if (starts->listed_t && starts->listed_count[env] > 0 &&
      rings->end[env] - *listed(rings, starts, env, 0) > rings->length) {
    starts->listed_head[env] = wrapped(rings, starts->listed_head[env] + 1);
    starts->listed_count[env]--;
  }
  if (call->tree.leaves && starts->before)
    set_leaf(&call->tree, changes, place(rings, env, wrapped(rings, slot + starts->before)), 0);
}

// Makes the item at this age drawable, with the priority that it was given, or else the row's.
INLINE void complete(const Extend *call, Changes *changes, int64_t row, int64_t env, int64_t age) {
  const Rings *rings = &call->rings;
  const Starts *starts = &call->starts;
  int64_t start = place(rings, env, slot_at(rings, env, age));
  if (starts->listed_t) {
    int32_t *entry = listed(rings, starts, env, starts->listed_count[env]++);
    *entry = rings->end[env] - age;
    starts->listed_position[start] = entry - starts->listed_t - place(rings, env, 0);
  }
  if (call->tree.leaves) {
    int32_t given = call->tree.leaves[start];
    set_leaf(&call->tree, changes, start, given < 0 ? given & ~PENDING : call->initial_entries[row]);
  }
}

// All but copying one step. Returns its slot, or -1 if it is masked out.
INLINE int64_t add(const Extend *call, Changes *changes, int64_t row, int64_t env) {
  const Rings *rings = &call->rings;
  const Starts *starts = &call->starts;
  int64_t i = row * rings->num_envs + env, slot = slot_at(rings, env, 0);
  bool keep = flag(call->mask, i, true);
  uint32_t flags = flag(call->terminated, i, false) * TERMINATED;
  flags |= flag(call->truncated, i, false) * TRUNCATED;
  // The next step can't follow on from a last step, whether that is stored or not.
  bool closes = flag(call->truncate, i, false) || (flags && (keep || flag(call->is_step, i, true)));
  int64_t steps_before = rings->episode_steps[env], steps = steps_before + keep;
  bool ends = closes && steps > 0;
  if (!keep || !flags) flags = ends * TRUNCATED;

  uint32_t marks = (uint32_t)rings->episode[env] << EPISODE_SHIFT | (steps == 1) * FIRST | flags;
  if (keep) {
    *marks_at(rings, env, slot) = marks;
    advance(call, changes, env, slot);
  } else if (ends && rings->size[env] > 0) {
    *marks_at(rings, env, slot_at(rings, env, 1)) = marks;
  }
  rings->episode[env] += ends;
  // An endless episode must not overflow. Beyond any ring's length, only its phase matters.
  if (steps > LONG_EPISODE) steps -= MAX_LENGTH / starts->stride * starts->stride;
  rings->episode_steps[env] = steps = closes ? 0 : steps;

  if (keep && call->tree.leaves) {
    bool is_given = call->priority && isfinite(call->priority[i]);
    int32_t given = is_given ? entry_of(&call->tree, call->priority[i]) | PENDING : 0;
    set_leaf(&call->tree, changes, place(rings, env, slot), given);
  }
  if (call->tree.leaves || starts->listed_t) {
    int64_t first = num_pending(starts, steps_before) + keep, last = num_pending(starts, steps) + 1;
    if (starts->crosses_episodes) first = keep * starts->window, last = youngest(rings, starts, env);
    // A truncated episode's last step has none after it to bootstrap from.
    if (starts->listed_t && ends && !(flags & TERMINATED)) last = 2;
    for (int64_t age = min(first, oldest(rings, starts, env)); age >= last; age--)
      complete(call, changes, row, env, age);
  }
  return keep ? slot : -1;
}

INLINE void prefetch_env(const Extend *call, int64_t env) {
  const Rings *rings = &call->rings;
  int64_t slot = slot_at(rings, env, 0);
  __builtin_prefetch(marks_at(rings, env, slot) + rings->record_words - 1);
  if (call->tree.leaves) __builtin_prefetch(call->tree.leaves + place(rings, env, slot));
  if (call->starts.listed_t) {
    __builtin_prefetch(listed(rings, &call->starts, env, 0));
    __builtin_prefetch(call->starts.listed_position + place(rings, env, slot));
  }
}

static void write_column(const Extend *call, Column column) {
  const int32_t *slot = call->slots;
  int64_t num_envs = call->rings.num_envs;
  for (int64_t row = 0; row < call->num_rows; row++)
    for (int64_t env = 0; env < num_envs; env++, slot++, column.rows += column.size)
      if (*slot >= 0) copy(stored_at(&column, env, *slot), column.rows, column.size);
}

// `init` asks for huge pages, but `vmap` stacks its results in memory of XLA's own.
static void move_to_huge_pages(const Extend *call) {
  const Rings *rings = &call->rings;
  int64_t capacity = rings->num_envs * rings->length;
  use_huge_pages(rings->marks, 4 * capacity * rings->record_words);
  use_huge_pages(call->tree.leaves, 4 * call->tree.num_blocks * BLOCK);
  for (int64_t c = 0; c < call->num_columns; c++)
    use_huge_pages(call->columns[c].stored, capacity * call->columns[c].size);
}

void extend(const Extend *arguments, bool is_stacked) {
  const Extend call = *arguments;  // The compiler knows that no write to an array changes a copy.
  const Rings *rings = &call.rings;
  bool is_new = !rings->end[0] && !rings->end_wraps[0] && flag(call.mask, 0, true);
  if (is_stacked && is_new) move_to_huge_pages(arguments);
  if (call.tree.leaves) prepare_priorities(arguments);

  Changes changes;
  changes.size = 0;
  for (int64_t env = 0; env < rings->num_envs; env++) {
    if (env + ENVS_AHEAD < rings->num_envs) prefetch_env(&call, env + ENVS_AHEAD);
    for (int64_t row = 0; row < call.num_rows; row++)
      call.slots[row * rings->num_envs + env] = add(&call, &changes, row, env);
  }
  refresh(&arguments->tree, changes.blocks, changes.size);
  for (int64_t c = 0; c < call.num_columns; c++) write_column(arguments, arguments->columns[c]);
}

void zeros(const Zeros *call) {
  use_huge_pages(call->array, call->size);
  memset(call->array, 0, call->size);
}
