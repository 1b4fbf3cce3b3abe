// `writing.update_priorities`.
#include "rings.h"
#include "tree.h"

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

void update(const Update *arguments) {
  const Update call = *arguments;  // The compiler knows that no write to an array changes a copy.
  const Tree *tree = &call.tree;
  int64_t accepted = 0, stale = 0, rejected = 0;
  float largest = *tree->largest;
  for (int64_t i = 0; i < call.size; i++) {
    if (call.env[i] == -1 || (call.mask && !call.mask[i])) continue;
    Ring ring = ring_of(&call.rings, clamp(call.env[i], 0, call.rings.num_envs - 1));
    int64_t age = ring.end - call.t[i], slot = slot_at(ring, age);
    float size = fabsf(call.priority[i]);
    if (ring.env != call.env[i] || age < 1 || age > ring.size) stale++;
    else if (!isfinite(size)) rejected++;
    else {
      largest = size > largest ? size : largest;
      call.leaves[accepted] = place(ring, slot);
      __builtin_prefetch(tree->leaves + place(ring, slot));
      int32_t pending = is_item(&call, ring, age, slot) ? 0 : PENDING;
      call.entries[accepted++] = entry_of(tree, size) + pending;
    }
  }
  // If an item appears twice, the larger priority wins.
  for (int64_t i = 0; i < accepted; i++) tree->leaves[call.leaves[i]] = PENDING;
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
