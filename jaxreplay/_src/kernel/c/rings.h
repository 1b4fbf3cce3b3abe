// Where an env's steps are, and which of them start a drawable item. Ages count from 1, the newest.
#pragma once

#include "arguments.h"
#include "vectors.h"

// A step's marks, as in storage/storage.py.
enum { TERMINATED = 1, TRUNCATED = 2, DONE = 3, FIRST = 4, EPISODE_SHIFT = 3 };

// One env's cursors.
typedef struct {
  int64_t env, length;
  int32_t end, end_wraps, cursor, size, episode, episode_steps;
} Ring;

INLINE Ring ring_of(const Rings *all, int64_t env) {
  return (Ring){env,
                all->length,
                all->end[env],
                all->end_wraps[env],
                all->cursor[env],
                all->size[env],
                all->episode[env],
                all->episode_steps[env]};
}

// `position % length`, from `-length` to `length`. Any other position gives some valid slot.
INLINE int64_t wrapped(int64_t position, int64_t length) {
  uint64_t slot = position + (length & position >> 63);
  return slot < (uint64_t)length ? slot : 0;
}

INLINE int64_t slot_at(Ring ring, int64_t age) { return wrapped(ring.cursor - age, ring.length); }

// Numbers the slots of all envs, as the tree's leaves and the list of starts do.
INLINE int64_t place(Ring ring, int64_t slot) { return ring.env * ring.length + slot; }

INLINE uint32_t *marks_at(const Rings *rings, int64_t env, int64_t slot) {
  return rings->marks + (env * rings->length + slot) * rings->record_words;
}

// How many of the newest steps wait for more steps of their episode.
INLINE int64_t num_pending(Ring ring, const Starts *starts) {
  return clamp(ring.episode_steps, 0, starts->window - 1);
}

// The age of the newest start that is complete, whether it is stored or not.
INLINE int64_t youngest(Ring ring, const Starts *starts) {
  if (!starts->crosses_episodes) return num_pending(ring, starts) + 1;
  int64_t window = starts->window, stride = starts->stride;
  if (stride == 1) return window;
  uint64_t added = (uint64_t)ring.end_wraps << 32 | (uint32_t)ring.end;
  return window + (added % stride + stride - window % stride) % stride;
}

// The greatest age at which a start still has its history, if that may cross episodes.
INLINE int64_t oldest(Ring ring, const Starts *starts) {
  return min(ring.size, ring.length) - starts->before;
}

// Without `next_obs`, a truncated episode's last step is only there to bootstrap from.
INLINE bool only_bootstraps(const Starts *starts, uint32_t marks) {
  return starts->bootstraps && (marks & DONE) == TRUNCATED;
}

INLINE int64_t num_items(Ring ring, const Starts *starts) {
  if (starts->listed_t) return clamp(starts->listed_count[ring.env], 0, ring.length);
  int64_t span = max(oldest(ring, starts) - youngest(ring, starts) + starts->stride, 0);
  return starts->stride == 1 ? span : span / starts->stride;
}

// Where the list has an env's item number `rank`, counted from its oldest.
INLINE int64_t list_position(Ring ring, const Starts *starts, int64_t rank) {
  return wrapped(starts->listed_head[ring.env] + rank - ring.length, ring.length);
}

INLINE int32_t *listed(Ring ring, const Starts *starts, int64_t rank) {
  return starts->listed_t + place(ring, list_position(ring, starts, rank));
}

// Adds to a counter, which stops at the int32 maximum.
INLINE void count(int32_t *counter, int64_t more) { *counter = min(*counter + more, INT32_MAX); }
