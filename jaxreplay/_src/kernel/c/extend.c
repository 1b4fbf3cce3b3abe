// `writing.extend`: adds rows of steps, one after another.
#include "pages.h"
#include "rings.h"
#include "rows.h"
#include "tree.h"

enum { LONG_EPISODE = 1 << 30, MAX_LENGTH = 1 << 28, MOST_CHANGES = 2048 };
enum { ENVS_AHEAD = 16, ENVS_AT_A_TIME = 256 };

// The blocks of leaves whose ancestors are out of date.
typedef struct {
  int64_t size;
  int32_t blocks[MOST_CHANGES + LANES];
} Changes;

INLINE bool flag(const uint8_t *flags, int64_t i, bool otherwise) {
  return flags ? flags[i] != 0 : otherwise;
}

INLINE void set_leaf(const Tree *tree, Changes *changes, uint64_t leaf, int32_t entry) {
  tree->leaves[leaf] = entry;
  // An env's changes are in two runs, at its cursor and at its youngest item.
  int32_t block = leaf / BLOCK, *next = changes->blocks + changes->size;
  if (changes->size >= 2 && (next[-1] == block || next[-2] == block)) return;
  *next = block;
  if (++changes->size < MOST_CHANGES) return;
  refresh(*tree, changes->blocks, MOST_CHANGES);
  changes->size = 0;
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
    for (int64_t i = row * num_envs; call->priority && i < (row + 1) * num_envs; i++) {
      if (!flag(call->mask, i, true)) continue;
      float size = fabsf(call->priority[i]);
      if (!isfinite(size)) count(call->rejected_priorities, 1);
      else if (size > *tree->largest) *tree->largest = size;
    }
    call->initial_entries[row] = entry_of(tree, call->initial ? *call->initial : *tree->largest);
  }
}

// As `Starts.oldest`. If histories stop at an episode's start, only the oldest episode may lack
// any.
INLINE int64_t oldest_with_history(const Extend *call, Ring ring) {
  const Starts *starts = &call->starts;
  if (starts->crosses_episodes) return oldest(ring, starts);
  int64_t age = clamp(ring.size, 0, ring.length), least = max(oldest(ring, starts), 0);
  while (age > least && !(*marks_at(&call->rings, ring.env, slot_at(ring, age)) & FIRST)) age--;
  return age;
}

// Takes the oldest item off the list, if there is one and it is past the age `limit`.
INLINE bool unlist_if_past(const Starts *starts, Ring ring, int64_t limit) {
  if (!starts->listed_t || starts->listed_count[ring.env] <= 0) return false;
  if (ring.end - *listed(ring, starts, 0) <= limit) return false;
  starts->listed_head[ring.env] = list_position(ring, starts, 1);
  starts->listed_count[ring.env]--;
  return true;
}

// Drops the items whose history has just been overwritten, which are those past the age `limit`.
INLINE void expire(const Extend *call, Changes *changes, Ring ring, int64_t limit) {
  const Starts *starts = &call->starts;
  for (int64_t i = 0; i <= starts->before && unlist_if_past(starts, ring, limit); i++) continue;
  int64_t last = starts->crosses_episodes ? min(limit + 1, ring.length) : ring.length;
  for (int64_t age = limit + 1; call->tree.leaves && age <= last; age++)
    set_leaf(&call->tree, changes, place(ring, slot_at(ring, age)), 0);
}

// Makes the item at this age drawable, with the priority that it was given, or else the row's.
INLINE void complete(const Extend *call, Changes *changes, int64_t row, Ring ring, int64_t age) {
  const Starts *starts = &call->starts;
  int64_t start = place(ring, slot_at(ring, age));
  if (starts->listed_t) {
    int64_t position = list_position(ring, starts, starts->listed_count[ring.env]++);
    starts->listed_t[place(ring, position)] = ring.end - age;
    starts->listed_position[start] = position;
  }
  if (call->tree.leaves) {
    int32_t given = call->tree.leaves[start];
    set_leaf(&call->tree, changes, start, given < 0 ? given - PENDING : call->initial_entries[row]);
  }
}

// Does all for one step but copy its fields. Returns its slot, or -1 if it is masked out.
INLINE int64_t add(const Extend *call, Changes *changes, int64_t row, Ring *ring,
                   bool has_history) {
  const Starts *starts = &call->starts;
  int64_t i = row * call->rings.num_envs + ring->env, slot = slot_at(*ring, 0);
  bool keep = flag(call->mask, i, true);
  uint32_t flags = flag(call->terminated, i, false) * TERMINATED;
  flags |= flag(call->truncated, i, false) * TRUNCATED;
  int64_t was_pending = num_pending(*ring, starts);
  ring->episode_steps += keep;
  uint32_t marks = (uint32_t)ring->episode << EPISODE_SHIFT | (ring->episode_steps == 1) * FIRST;

  // The next step can't follow on from a last step, whether that is stored or not.
  bool closes = flag(call->truncate, i, false) || (flags && (keep || flag(call->is_step, i, true)));
  bool ends = closes && ring->episode_steps > 0;
  if (ends) {
    marks |= keep && flags ? flags : TRUNCATED;
    ring->episode++, ring->episode_steps = 0;
  } else if (ring->episode_steps > LONG_EPISODE) {
    // An endless episode must not overflow. Beyond any ring's length, only its phase matters.
    ring->episode_steps -= MAX_LENGTH / starts->stride * starts->stride;
  }
  bool overwrites = keep && ring->size >= ring->length;
  if (keep) {
    ring->end_wraps += ++ring->end == 0;
    ring->cursor = wrapped(ring->cursor + 1, ring->length);
    ring->size += !overwrites;
  }
  if (keep || (ends && ring->size > 0))
    *marks_at(&call->rings, ring->env, keep ? slot : slot_at(*ring, 1)) = marks;
  int64_t limit = has_history ? oldest_with_history(call, *ring) : min(ring->size, ring->length);
  if (overwrites && has_history) expire(call, changes, *ring, limit);
  else if (overwrites) unlist_if_past(starts, *ring, limit);

  if (keep && call->tree.leaves) {
    bool is_given = call->priority && isfinite(call->priority[i]);
    int32_t given = is_given ? entry_of(&call->tree, call->priority[i]) + PENDING : 0;
    set_leaf(&call->tree, changes, place(*ring, slot), given);
  }
  if (call->tree.leaves || starts->listed_t) {
    int64_t first = starts->crosses_episodes ? keep * starts->window : was_pending + keep;
    int64_t last = youngest(*ring, starts) + only_bootstraps(starts, marks);
    for (int64_t age = min(first, limit); age >= last; age--)
      complete(call, changes, row, *ring, age);
  }
  return keep ? slot : -1;
}

INLINE void add_rows(const Extend *call, Changes *changes, Ring *ring, bool has_history) {
  for (int64_t row = 0; row < call->num_rows; row++)
    call->slots[row * call->rings.num_envs + ring->env] =
        add(call, changes, row, ring, has_history);
}

INLINE void prefetch_env(const Extend *call, Ring ring) {
  int64_t slot = slot_at(ring, 0);
  __builtin_prefetch(marks_at(&call->rings, ring.env, slot + 1) - 1);
  if (call->tree.leaves) __builtin_prefetch(call->tree.leaves + place(ring, slot));
  if (call->starts.listed_t) {
    __builtin_prefetch(listed(ring, &call->starts, 0));
    __builtin_prefetch(call->starts.listed_position + place(ring, slot));
  }
}

// Writes one field of some envs' steps.
INLINE void write_column(const Extend *call, Column column, int64_t from, int64_t to, int most) {
  for (int64_t row = 0; row < call->num_rows; row++) {
    const int32_t *slots = call->slots + row * call->rings.num_envs;
    const char *steps = column.rows + row * call->rings.num_envs * column.size;
    for (int64_t env = from; env < to; env++)
      if (slots[env] >= 0)
        copy(stored_at(&column, env, slots[env]), steps + env * column.size, column.size, most);
  }
}

static void write_picked(const Extend *call, Column column, int64_t from, int64_t to) {
  for (int64_t row = 0; row < call->num_rows; row++)
    for (int64_t env = from, i = row * call->rings.num_envs + from; env < to; env++, i++)
      if (call->slots[i] >= 0)
        memcpy(stored_at(&column, env, call->slots[i]),
               column.rows + clamp(call->picks[i], 0, call->num_choices - 1) * column.size,
               column.size);
}

// For a state that `init` made inside `jit` or `vmap`, where it asks for none.
static void move_to_huge_pages(const Extend *call) {
  int64_t capacity = call->rings.num_envs * call->rings.length;
  use_huge_pages(call->rings.marks, 4 * capacity * call->rings.record_words);
  use_huge_pages(call->tree.leaves, 4 * call->tree.num_blocks * BLOCK);
  for (int64_t c = 0; c < call->num_columns; c++)
    use_huge_pages(call->columns[c].stored, capacity * call->columns[c].size);
}

void extend(const Extend *arguments) {
  const Extend call = *arguments;  // The compiler knows that no write to an array changes a copy.
  const Rings *rings = &call.rings;
  bool is_first = !rings->end[0] && !rings->end_wraps[0] && flag(call.mask, 0, true);
  if (is_first) move_to_huge_pages(arguments);
  if (call.tree.leaves) prepare_priorities(arguments);

  Changes changes;
  changes.size = 0;
  // A few envs at a time, whose records are still in the cache when their fields are written.
  for (int64_t from = 0, to; from < rings->num_envs; from = to) {
    to = min(from + ENVS_AT_A_TIME, rings->num_envs);
    for (int64_t env = from; env < to; env++) {
      if (env + ENVS_AHEAD < rings->num_envs) prefetch_env(&call, ring_of(rings, env + ENVS_AHEAD));
      Ring ring = ring_of(rings, env);
      // Compiled twice, so that the usual case skips all that a history needs.
      if (call.starts.before) add_rows(&call, &changes, &ring, true);
      else add_rows(&call, &changes, &ring, false);
      rings->end[env] = ring.end, rings->end_wraps[env] = ring.end_wraps;
      rings->cursor[env] = ring.cursor, rings->size[env] = ring.size;
      rings->episode[env] = ring.episode, rings->episode_steps[env] = ring.episode_steps;
    }
    for (int64_t c = 0; c < call.num_columns; c++)
      if (call.picks) write_picked(arguments, arguments->columns[c], from, to);
      else
        BY_SIZE(arguments->columns[c].size, write_column, &call, arguments->columns[c], from, to);
  }
  refresh(call.tree, changes.blocks, changes.size);
}

void zeros(const Zeros *call) {
  use_huge_pages(call->array, call->size);
  memset(call->array, 0, call->size);
}
