// Where an env's steps are, and which of them start a drawable item. Ages count from 1, the newest.
#pragma once

#include "arguments.h"
#include "vectors.h"

// A step's marks, as in storage/storage.py.
enum { TERMINATED = 1, TRUNCATED = 2, FIRST = 4, EPISODE_SHIFT = 3 };

// `position % length` for one that is less than a turn away. Any other gives some valid slot.
INLINE int64_t wrapped(const Rings *rings, int64_t position) {
  position += rings->length & position >> 63;
  position -= rings->length & (rings->length - 1 - position) >> 63;
  return (uint64_t)position < (uint64_t)rings->length ? position : 0;
}

INLINE int64_t slot_at(const Rings *rings, int64_t env, int64_t age) {
  return wrapped(rings, rings->cursor[env] - age);
}

INLINE int64_t next_slot(const Rings *rings, int64_t slot) {
  return slot + 1 == rings->length ? 0 : slot + 1;
}

// Numbers the slots of all envs, as the tree's leaves and the list of starts do.
INLINE int64_t place(const Rings *rings, int64_t env, int64_t slot) {
  return env * rings->length + slot;
}

INLINE uint32_t *marks_at(const Rings *rings, int64_t env, int64_t slot) {
  return rings->marks + place(rings, env, slot) * rings->record_words;
}

// How many of an env's newest steps wait for more steps of their episode.
INLINE int64_t num_pending(const Starts *starts, int64_t episode_steps) {
  return clamp(episode_steps, 0, starts->window - 1);
}

// The age of the newest complete start, stored or not, if the starts are evenly spaced.
INLINE int64_t youngest(const Rings *rings, const Starts *starts, int64_t env) {
  if (!starts->crosses_episodes) return num_pending(starts, rings->episode_steps[env]) + 1;
  if (starts->stride == 1) return starts->window;
  uint64_t added = (uint64_t)(uint32_t)rings->end_wraps[env] << 32 | (uint32_t)rings->end[env];
  int64_t phase = added % starts->stride;
  return starts->window + (phase + starts->stride - starts->window % starts->stride) % starts->stride;
}

// The greatest age at which a start still has its history.
INLINE int64_t oldest(const Rings *rings, const Starts *starts, int64_t env) {
  return min(rings->size[env], rings->length) - starts->before;
}

INLINE int64_t num_items(const Rings *rings, const Starts *starts, int64_t env) {
  if (starts->listed_t) return clamp(starts->listed_count[env], 0, rings->length);
  int64_t span = max(oldest(rings, starts, env) - youngest(rings, starts, env) + starts->stride, 0);
  return starts->stride == 1 ? span : span / starts->stride;
}

// The list's entry for item number `rank` of an env, counted from its oldest.
INLINE int32_t *listed(const Rings *rings, const Starts *starts, int64_t env, int64_t rank) {
  return starts->listed_t + place(rings, env, wrapped(rings, starts->listed_head[env] + rank));
}

// Whether a drawable item starts at this stored step.
INLINE bool is_item(const Rings *rings, const Starts *starts, int64_t env, int64_t age) {
  if (starts->listed_t) {
    // A position is never cleared, so it is trusted only if the list points back at this step.
    int64_t position = starts->listed_position[place(rings, env, slot_at(rings, env, age))];
    int64_t rank = wrapped(rings, position - starts->listed_head[env]);
    return rank < starts->listed_count[env] &&
           rings->end[env] - *listed(rings, starts, env, rank) == age;
  }
  int64_t distance = age - youngest(rings, starts, env);
  return distance >= 0 && age <= oldest(rings, starts, env) &&
         (starts->stride == 1 || distance % starts->stride == 0);
}

// Adds to a counter, which stops at the int32 maximum.
INLINE void count(int32_t *counter, int64_t more) { *counter = min(*counter + more, INT32_MAX); }
