// `reading.sample`: draws items, and reads them as `Steps`, `Transitions` or `Sequences` do.
#include "draws.h"
#include "rows.h"

enum { FIRST_STEP, LAST_STEP, NEXT_STEP };  // `Column.which`.
enum { ROWS_AHEAD = 16 };

INLINE bool same_episode(uint32_t marks, uint32_t other) { return (marks ^ other) >> EPISODE_SHIFT == 0; }

// Follows an n-step window to its end, as `NStepView` does.
INLINE void read_transition(const Sample *call, Draws *draws, int i) {
  const Rings *rings = &call->rings;
  int64_t row = draws->first_row + i, env = draws->env[i], slot = draws->slots[0][i], steps = 1;
  bool sums = call->rewards.rows;
  uint32_t marks = *marks_at(rings, env, slot);
  float reward = sums ? *(float *)stored_at(&call->rewards, env, slot) : 0;
  double gamma = *call->gamma, factor = gamma;
  for (int64_t most = min(call->n_step, draws->age[i]); steps < most; steps++, factor *= gamma) {
    int64_t next = next_slot(rings, slot);
    uint32_t next_marks = *marks_at(rings, env, next);
    if (!same_episode(marks, next_marks)) break;
    // A truncated episode's last step is only there to bootstrap from.
    if (call->starts.listed_t && (next_marks & (TERMINATED | TRUNCATED)) == TRUNCATED) break;
    slot = next, marks = next_marks;
    if (sums) reward += (float)factor * *(float *)stored_at(&call->rewards, env, slot);
  }
  bool has_next = !(marks & (TERMINATED | TRUNCATED));
  draws->slots[LAST_STEP][i] = slot;
  draws->slots[NEXT_STEP][i] = has_next ? next_slot(rings, slot) : -1;
  if (sums) ((float *)call->rewards.rows)[row] = reward;
  if (call->discount) call->discount[row] = marks & TERMINATED ? 0 : factor;
  if (call->has_next) call->has_next[row] = has_next;
  if (call->num_steps) call->num_steps[row] = steps;
}

INLINE void read_start(const Sample *call, Draws *draws, int i) {
  const Rings *rings = &call->rings;
  int64_t row = draws->first_row + i, env = call->env[row] = draws->env[i];
  call->t[row] = rings->end[env] - draws->age[i];
  if (call->episode) {  // The marks hold only its low bits.
    uint32_t latest = rings->episode[env], low = *marks_at(rings, env, draws->slots[0][i]) >> EPISODE_SHIFT;
    call->episode[row] = latest - ((latest - low) << EPISODE_SHIFT >> EPISODE_SHIFT);
  }
  if (call->n_step) read_transition(call, draws, i);
}

INLINE void read_step(const Column *column, char *to, const char *from) {
  if (column->mark) *to = (*(const uint32_t *)from & column->mark) != 0;
  else copy(to, from, column->size);
}

static void read_steps(Column column, const Draws *draws) {
  const int32_t *env = draws->env, *slot = draws->slots[column.which];
  int64_t size = draws->size, ahead = column.size == column.slot_stride || column.size > 4 ? size : 0;
  char *to = column.rows + draws->first_row * column.size;
  for (int i = 0; i < size; i++, to += column.size) {
    if (i + ROWS_AHEAD < ahead)
      prefetch(stored_at(&column, env[i + ROWS_AHEAD], max(slot[i + ROWS_AHEAD], 0)), column.size);
    if (slot[i] < 0) memset(to, 0, column.size);
    else read_step(&column, to, stored_at(&column, env[i], slot[i]));
  }
}

static void read_runs(const Rings *rings, Column column, const Draws *draws) {
  char *to = column.rows + draws->first_row * column.run * column.size;
  for (int i = 0; i < draws->size; i++) {
    if (i + 1 < draws->size) {
      int64_t next = wrapped(rings, draws->slots[0][i + 1] - column.before);
      prefetch(stored_at(&column, draws->env[i + 1], next), column.run * column.size);
    }
    int64_t slot = wrapped(rings, draws->slots[0][i] - column.before);
    for (int64_t left = column.run, steps; left; left -= steps, slot = 0) {
      const char *from = stored_at(&column, draws->env[i], slot);
      steps = min(left, rings->length - slot);  // Up to the end of the ring.
      if (column.slot_stride == column.size && !column.mark) copy(to, from, steps * column.size);
      else
        for (int64_t k = 0; k < steps; k++)
          read_step(&column, to + k * column.size, from + k * column.slot_stride);
      to += steps * column.size;
    }
  }
}

static void blank(const Sample *call, int64_t row) {
  call->env[row] = -1, call->t[row] = 0;
  if (call->episode) call->episode[row] = 0;
  if (call->discount) call->discount[row] = 0;
  if (call->has_next) call->has_next[row] = 0;
  if (call->rewards.rows) ((float *)call->rewards.rows)[row] = 0;
  for (const Column *column = call->columns; column < call->columns + call->num_columns; column++) {
    int64_t size = max(column->run, 1) * column->size;
    if (column->rows) memset(column->rows + row * size, 0, size);
  }
}

void sample(const Sample *arguments) {
  const Sample call = *arguments;  // The compiler knows that no write to an array changes a copy.
  const Column *columns = arguments->columns;
  uint32_t bits[4];
  key_to_bits(&call, bits);
  int64_t total = !call.tree.leaves || call.status ? count_items(&call) : 0;
  Draws draws;
  for (draws.first_row = 0; draws.first_row < call.size; draws.first_row += CHUNK) {
    draws.size = min(CHUNK, call.size - draws.first_row);
    seed(bits, &draws);
    if (call.tree.leaves) draw_by_priority(&call, &draws);
    else draw_uniformly(&call, total, &draws);
    for (int i = 0; i < draws.size; i++)
      prefetch(marks_at(&call.rings, draws.env[i], draws.slots[0][i]),
               4 * call.rings.record_words * call.starts.window);
    for (int i = 0; i < draws.size; i++) read_start(&call, &draws, i);
    for (const Column *column = columns; column < columns + call.num_columns; column++) {
      if (!column->rows) continue;
      if (column->run) read_runs(&arguments->rings, *column, &draws);
      else read_steps(*column, &draws);
    }
  }
  if (call.tree.leaves) weigh(&call);
  else
    for (int64_t row = 0; row < call.size; row++) call.weight[row] = total > 0;
  bool is_filled = true;
  for (int64_t row = 0; row < call.size; row++)
    if (!call.valid[row]) blank(arguments, row), is_filled = false;
  if (call.status) call.status[0] = total, call.status[1] = is_filled;
}
