// `writing.update_priorities`.
#include "rings.h"
#include "tree.h"

void update(const Update *arguments) {
  const Update call = *arguments;  // The compiler knows that no write to an array changes a copy.
  const Rings *rings = &call.rings;
  const Tree *tree = &call.tree;
  int64_t accepted = 0, stale = 0, rejected = 0;
  float largest = *tree->largest;
  for (int64_t i = 0; i < call.size; i++) {
    int64_t env = call.env[i];
    if (env == -1 || (call.mask && !call.mask[i])) continue;
    int64_t age = env >= 0 && env < rings->num_envs ? rings->end[env] - call.t[i] : 0;
    float size = fabsf(call.priority[i]);
    if (age < 1 || age > rings->size[env]) stale++;
    else if (!isfinite(size)) rejected++;
    else {
      int64_t leaf = place(rings, env, slot_at(rings, env, age));
      __builtin_prefetch(tree->leaves + leaf);
      call.leaves[accepted] = leaf;
      call.entries[accepted++] = entry_of(tree, size) | !is_item(rings, &call.starts, env, age) * PENDING;
      largest = size > largest ? size : largest;
    }
  }
  // If an item appears twice, the larger priority wins.
  for (int64_t i = 0; i < accepted; i++) tree->leaves[call.leaves[i]] = PENDING;
  for (int64_t i = 0; i < accepted; i++) {
    int32_t *leaf = tree->leaves + call.leaves[i];
    *leaf = max(*leaf, call.entries[i]);
    call.leaves[i] /= BLOCK;
  }
  refresh(&arguments->tree, call.leaves, accepted);
  *tree->largest = largest;
  count(call.stale_updates, stale);
  count(call.rejected_priorities, rejected);
}
