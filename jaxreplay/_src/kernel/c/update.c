// `writing.update_priorities`.
#include "rings.h"
#include "threads.h"
#include "tree.h"

enum { WORK_OF_AN_UPDATE = 64 };
enum { SKIPPED = -1, STALE = -2, REJECTED = -3 };  // In place of a row's leaf.

// Whether a drawable item starts at this stored step.
INLINE bool is_item(const Update *call, Ring ring, int64_t age, int64_t slot) {
  const Starts *starts = &call->starts;
  if (starts->listed_t) {
    // A leaf shows it too, unless that is 0. A position counts only if the list points back.
    int32_t entry = call->tree.leaves[place(ring, slot)];
    if (entry) return entry > 0;
    int64_t position = starts->listed_position[place(ring, slot)];
    int64_t rank = wrapped(position - starts->listed_head[ring.env], ring.length);
    return rank < starts->listed_count[ring.env] && ring.end - *listed(ring, starts, rank) == age;
  }
  int64_t distance = age - youngest(ring, starts);
  return distance >= 0 && age <= oldest(ring, starts) &&
         (starts->stride == 1 || distance % starts->stride == 0);
}

// Finds each row's leaf and its new entry, and changes nothing in the state.
static void locate(const void *shared, int64_t first_row, int64_t size) {
  const Update call = *(const Update *)shared;  // No write to an array can change a copy.
  for (int64_t i = first_row; i < first_row + size; i++) {
    Ring ring = ring_of(&call.rings, clamp(call.env[i], 0, call.rings.num_envs - 1));
    int64_t age = ring.end - call.t[i], slot = slot_at(ring, age);
    if (call.env[i] == -1 || (call.mask && !call.mask[i])) call.leaves[i] = SKIPPED;
    else if (ring.env != call.env[i] || age < 1 || age > ring.size) call.leaves[i] = STALE;
    else if (!isfinite(call.priority[i])) call.leaves[i] = REJECTED;
    else {
      __builtin_prefetch(call.tree.leaves + (call.leaves[i] = place(ring, slot)));
      int32_t pending = is_item(&call, ring, age, slot) ? 0 : PENDING;
      call.entries[i] = entry_of(&call.tree, call.priority[i]) + pending;
    }
  }
}

void update(const Update *arguments) {
  in_chunks(locate, arguments, arguments->size, WORK_OF_AN_UPDATE);
  const Update call = *arguments;
  const Tree *tree = &call.tree;
  int64_t accepted = 0, stale = 0, rejected = 0;
  float largest = *tree->largest;
  for (int64_t i = 0; i < call.size; i++) {
    int32_t leaf = call.leaves[i];
    if (leaf < 0) {
      stale += leaf == STALE, rejected += leaf == REJECTED;
      continue;
    }
    largest = fabsf(call.priority[i]) > largest ? fabsf(call.priority[i]) : largest;
    call.leaves[accepted] = leaf, call.entries[accepted++] = call.entries[i];
    tree->leaves[leaf] = PENDING;  // Below any entry. If an item appears twice, the larger wins.
  }
  for (int64_t i = 0; i < accepted; i++) {
    int32_t *leaf = tree->leaves + call.leaves[i];
    *leaf = max(*leaf, call.entries[i]);
    call.leaves[i] /= BLOCK;
  }
  refresh(*tree, call.leaves, accepted);
  *tree->largest = largest;
  count(call.stale_updates, stale);
  count(call.rejected_priorities, rejected);
}
