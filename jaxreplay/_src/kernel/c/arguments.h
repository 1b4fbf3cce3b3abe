// The arguments of each operation.
//
// Python reads this file, and fills in the members by name. So each is a pointer, an `int64_t` or
// one of these structs, and has a line of its own. One that Python leaves out is 0 or NULL.
//
// Python has checked the size of every array against these numbers. The values in the arrays are
// never trusted: whatever they are, no access may leave its array.
#pragma once

#include <stdint.h>

// The cursors of each env's ring, as in rings/ring.py. The arrays are [num_envs].
typedef struct {
  int64_t num_envs;
  int64_t length;
  int32_t *end;
  int32_t *end_wraps;
  int32_t *cursor;
  int32_t *size;
  int32_t *episode;
  int32_t *episode_steps;
  uint32_t *marks;  // [num_envs, length, record_words]. A record's first word has the step's marks.
  int64_t record_words;
} Rings;

// Which steps start an item, as in rings/starts.py.
typedef struct {
  int64_t window;  // The most steps that an item needs, from its start on.
  int64_t stride;
  int64_t before;
  int64_t crosses_episodes;
  int64_t bootstraps;  // Whether a window's last step is only there for its observation.
  // The `StartList` of windows that bootstrap, or have a history within their episode. Else NULL.
  int32_t *listed_t;         // [num_envs, length]
  int32_t *listed_position;  // [num_envs, length]
  int32_t *listed_head;      // [num_envs]
  int32_t *listed_count;     // [num_envs]
} Starts;

// The state of `Prioritized`, with its `HeapTree`. With `Uniform`, all is NULL.
typedef struct {
  int32_t *leaves;  // [num_blocks, 16]
  float *inner;     // [nodes above the last level, 8]
  float *total;
  int64_t num_blocks;
  int64_t depth;
  int64_t top;  // The level at which a draw starts.
  float *largest;
  float *alpha;
  float *eps;
} Tree;

// Copies `size` bytes a step between an array of the state and the rows of an argument or a result.
typedef struct {
  char *stored;
  int64_t env_stride;  // In bytes.
  int64_t slot_stride;
  int64_t size;
  char *rows;  // NULL for a result that nothing uses.
  // The rest is for reading. If `run` is 0, a row is the step `which`. Otherwise it is `run` steps,
  // the first of which is `before` steps before the item's start.
  int64_t which;
  int64_t run;
  int64_t before;
  // If not 0, the `run` steps are instead a stack of frames, which ends with the step `which`.
  int64_t padding;
  char *next_frame;  // If not NULL, an array like `stored` that gives the stack one last frame.
  int64_t mark;      // If not 0, a step gives one bool: whether its marks have this bit.
} Column;

// The arrays of the steps are [num_rows, num_envs], and any may be NULL.
typedef struct {
  Rings rings;
  Starts starts;
  Tree tree;
  int64_t num_rows;
  uint8_t *terminated;
  uint8_t *truncated;
  uint8_t *mask;
  uint8_t *truncate;
  uint8_t *is_step;
  int32_t *picks;  // If not NULL, each step's place among the `num_choices` rows of a column.
  int64_t num_choices;
  float *priority;
  float *initial;  // NULL for the largest priority so far.
  float *own_alpha;
  float *own_eps;
  float *first_alpha;
  float *first_eps;
  int32_t *rejected_priorities;
  int32_t *alpha_mismatches;
  int32_t *slots;            // Scratch, [num_rows, num_envs].
  int32_t *initial_entries;  // Scratch, [num_rows].
  int64_t num_columns;
  Column columns[];
} Extend;

// The results are [size].
typedef struct {
  Rings rings;
  Starts starts;
  Tree tree;
  int64_t size;
  uint32_t *key;       // A Threefry key, or else NULL and
  uint32_t *bits;      // the four words that the key's own generator gave.
  uint32_t *next_key;  // If not NULL, `key` is split first, and this gets the unused half.
  float *beta;
  int64_t n_step;  // 0 unless the items are transitions.
  Column rewards;  // Of float32 scalars, to sum into `rewards.rows` if that is not NULL.
  float *gamma;
  int32_t *env;
  int32_t *t;
  uint8_t *valid;
  float *probability;
  float *weight;
  // Any of these results may be NULL.
  int32_t *episode;  // Also the rows of a column that copies the marks.
  float *discount;
  uint8_t *has_next;
  int32_t *num_steps;     // In each n-step window.
  int32_t *status;        // [2], the number of items, and whether every row is valid.
  int32_t *items_before;  // Scratch, [num_envs + 1].
  int64_t num_columns;
  Column columns[];
} Sample;

// The arrays are [size], and `mask` may be NULL.
typedef struct {
  Rings rings;
  Starts starts;
  Tree tree;
  int64_t size;
  int32_t *env;
  int32_t *t;
  float *priority;
  uint8_t *mask;
  int32_t *stale_updates;
  int32_t *rejected_priorities;
  int32_t *leaves;   // Scratch.
  int32_t *entries;  // Scratch.
} Update;

typedef struct {
  char *array;
  int64_t size;
  int64_t number;  // Keeps XLA from merging the calls for two arrays of one shape.
} Zeros;

void extend(const Extend *call);
void sample(const Sample *call);
void update(const Update *call);
void zeros(const Zeros *call);
