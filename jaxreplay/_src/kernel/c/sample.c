// `reading.sample`: draws items, and reads them as `Steps`, `Transitions` or `Sequences` do.
#include "draws.h"
#include "weights.h"

enum { ROWS_AHEAD = 64, WORK_OF_A_DRAW = 256 };
enum { ZEROS = 1, EDGE = 2 };  // A column's `padding`.

// Follows an n-step window to its end, as `NStepView` does.
INLINE void read_window(const Sample *call, Draws *draws, int64_t i) {
  const Rings *rings = &call->rings;
  int64_t row = draws->first_row + i, env = draws->env[i], slot = draws->slots[FIRST_STEP][i];
  int64_t steps = 1, most = min(call->n_step, draws->age[i]);
  uint32_t marks = *marks_at(rings, env, slot);
  float *sums = (float *)call->rewards.rows;
  float sum = sums ? *(float *)stored_at(&call->rewards, env, slot) : 0;
  double factor = *call->gamma;
  for (; steps < most; steps++) {
    int64_t next = wrapped(slot + 1, rings->length);
    uint32_t next_marks = *marks_at(rings, env, next);
    if ((marks ^ next_marks) >> EPISODE_SHIFT || only_bootstraps(&call->starts, next_marks)) break;
    slot = next, marks = next_marks;
    if (sums) sum += (float)factor * *(float *)stored_at(&call->rewards, env, slot);
    factor *= *call->gamma;
  }
  draws->slots[LAST_STEP][i] = slot, draws->slots[NEXT_STEP][i] = wrapped(slot + 1, rings->length);
  draws->last_marks[i] = marks;
  if (sums) sums[row] = sum;
  if (call->discount) call->discount[row] = marks & TERMINATED ? 0 : factor;
  if (call->has_next) call->has_next[row] = !(marks & DONE);
  if (call->num_steps) call->num_steps[row] = steps;
}

// Turns the marks that a column has copied into episode numbers, of which they hold the low bits.
INLINE void number_episodes(const Sample *call, const Draws *draws) {
  int32_t *episode = call->episode + draws->first_row;
  for (int64_t i = 0; i < draws->size; i++) {
    uint32_t latest = call->rings.episode[draws->env[i]];
    uint32_t since = latest - (episode[i] >> EPISODE_SHIFT);
    episode[i] = latest - (since << EPISODE_SHIFT >> EPISODE_SHIFT);
  }
}

INLINE void read_step(Column column, char *to, const char *from, int most) {
  if (most == 1 && column.mark) *to = (*(const uint32_t *)from & column.mark) != 0;
  else copy(to, from, column.size, most);
}

INLINE void read_steps(Column column, const Draws *draws, int most) {
  const int32_t *env = draws->env, *slot = draws->slots[column.which];
  int64_t size = draws->size;
  char *rows = column.rows + draws->first_row * column.size;
  // Such short loops run far enough ahead by themselves.
  int64_t ahead = most == 1 || most == 4 ? 0 : min(ROWS_AHEAD, size), i = 0;
  for (; i < ahead; i++) prefetch(stored_at(&column, env[i], slot[i]), column.size, most);
  for (i = 0; i < size; i++) {
    if (ahead && i + ahead < size)
      prefetch(stored_at(&column, env[i + ahead], slot[i + ahead]), column.size, most);
    read_step(column, rows + i * column.size, stored_at(&column, env[i], slot[i]), most);
  }
  for (i = 0; column.which == NEXT_STEP && i < size; i++)
    if (draws->last_marks[i] & DONE) memset(rows + i * column.size, 0, column.size);
}

INLINE void read_runs(Column column, const Draws *draws, int64_t length, int most) {
  const int32_t *env = draws->env, *start = draws->slots[FIRST_STEP];
  char *to = column.rows + draws->first_row * column.run * column.size;
  for (int64_t i = 0; i < draws->size; i++) {
    if (i + 1 < draws->size)
      prefetch(stored_at(&column, env[i + 1], wrapped(start[i + 1] - column.before, length)),
               column.run * column.size, ANY_SIZE);
    int64_t slot = wrapped(start[i] - column.before, length);
    for (int64_t left = column.run, steps; left; left -= steps, slot = 0) {
      const char *from = stored_at(&column, env[i], slot);
      steps = min(left, length - slot);  // Up to the end of the ring.
      if (column.slot_stride == column.size) memcpy(to, from, steps * column.size);
      else
        for (int64_t k = 0; k < steps; k++)
          read_step(column, to + k * column.size, from + k * column.slot_stride, most);
      to += steps * column.size;
    }
  }
}

// Copies a frame, or zeros for NULL. Returns the place after it.
INLINE char *append(char *to, const char *frame, int64_t size, int most) {
  if (frame) copy(to, frame, size, most);
  else memset(to, 0, size);
  return to + size;
}

// As `StackReader`. A processor reads ahead best when the frames are copied oldest first.
INLINE void read_stacks(Column column, const Draws *draws, const Rings *rings, int most) {
  Column next = column;
  next.stored = column.next_frame;
  char *to = column.rows + draws->first_row * column.run * column.size;
  for (int64_t i = 0; i < draws->size; i++) {
    bool exists = column.which != NEXT_STEP || !(draws->last_marks[i] & DONE);
    int64_t env = draws->env[i], newest = draws->slots[exists ? column.which : LAST_STEP][i];
    int64_t own = column.run - (next.stored != NULL), wanted = max(own - !exists, 0);
    int64_t slot = newest, real = min(wanted, 1);
    for (; real < wanted && !(*marks_at(rings, env, slot) & FIRST); real++)
      slot = wrapped(slot - 1, rings->length);
    const char *padding = column.padding == EDGE ? stored_at(&column, env, slot) : NULL;
    for (int64_t k = real; k < wanted; k++) to = append(to, padding, column.size, most);
    if (most == ANY_SIZE && column.slot_stride == column.size && slot + real <= rings->length) {
      copy_halves(to, stored_at(&column, env, slot), real * column.size);
      to += real * column.size, real = 0;
    }
    for (; real; real--, slot = wrapped(slot + 1, rings->length))
      to = append(to, stored_at(&column, env, slot), column.size, most);
    if (wanted < own) to = append(to, NULL, column.size, most);
    if (next.stored)
      to = append(to, exists ? stored_at(&next, env, newest) : NULL, next.size, most);
  }
}

static void read_column(const Column *column, const Draws *draws, const Rings *rings) {
  if (column->padding) BY_SIZE(column->size, read_stacks, *column, draws, rings);
  else if (column->run) BY_SIZE(column->size, read_runs, *column, draws, rings->length);
  else BY_SIZE(column->size, read_steps, *column, draws);
}

INLINE int64_t row_size(const Column *column) { return max(column->run, 1) * column->size; }

static void blank(const Sample *call, int64_t row) {
  call->env[row] = -1, call->t[row] = 0, call->weight[row] = 0;
  if (call->discount) call->discount[row] = 0;
  if (call->has_next) call->has_next[row] = 0;
  if (call->rewards.rows) ((float *)call->rewards.rows)[row] = 0;
  for (const Column *column = call->columns; column < call->columns + call->num_columns; column++) {
    int64_t size = row_size(column);
    if (column->rows && size) memset(column->rows + row * size, 0, size);
  }
}

// What the threads that read one batch share.
typedef struct {
  const Sample *call;
  uint32_t bits[4];
  int64_t num_items;
} Batch;

static void read_chunk(const void *shared, int64_t first_row, int64_t size) {
  const Batch *batch = shared;
  const Sample call = *batch->call;  // The compiler knows that no write to an array changes a copy.
  const Column *columns = batch->call->columns;
  Draws draws;
  draws.first_row = first_row, draws.size = size;
  seed(batch->bits, &draws);
  if (call.tree.leaves) draw_by_priority(&call, &draws);
  else draw_uniformly(&call, batch->num_items, &draws);
  memcpy(call.env + first_row, draws.env, size * sizeof *draws.env);
  for (int64_t i = 0; call.n_step && i < size; i++) read_window(&call, &draws, i);
  for (int64_t c = 0; c < call.num_columns; c++)
    if (columns[c].rows && columns[c].size) read_column(columns + c, &draws, &call.rings);
  if (call.episode) number_episodes(&call, &draws);
}

void sample(const Sample *call) {
  Batch batch = {call, .num_items = !call->tree.leaves || call->status ? count_items(*call) : 0};
  key_to_bits(call, batch.bits);
  int64_t row_work = WORK_OF_A_DRAW;
  for (const Column *column = call->columns; column < call->columns + call->num_columns; column++)
    row_work += column->rows ? row_size(column) : 0;
  in_chunks(read_chunk, &batch, call->size, row_work);

  if (call->tree.leaves) weigh((int32_t *)call->probability, call->size, *call->beta, call->weight);
  bool is_filled = true;
  for (int64_t row = 0; row < call->size; row++)
    if (!call->valid[row]) blank(call, row), is_filled = false;
  if (call->status) call->status[0] = batch.num_items, call->status[1] = is_filled;
}
