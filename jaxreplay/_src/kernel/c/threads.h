// Shares the rows of a large batch among threads. One core can wait for only so many cache misses.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "vectors.h"

// A batch is handled in chunks of up to `CHUNK` rows, in short loops whose cache misses overlap.
enum { CHUNK = 256, MOST_THREADS = 8 };
// Work is counted in bytes copied. With less, starting a thread takes longer than it saves.
enum { WORK_FOR_A_THREAD = 512 << 10 };

typedef void (*Handler)(const void *shared, int64_t first_row, int64_t size);

typedef struct {
  Handler handle;
  const void *shared;
  int64_t size, chunk_size;
  int64_t next_row, rows_done, users;
} Chunks;

static inline int64_t atomic_add(int64_t *number, int64_t more) {
  return __atomic_fetch_add(number, more, __ATOMIC_ACQ_REL);
}

static inline void take_chunks(Chunks *chunks) {
  for (int64_t first; (first = atomic_add(&chunks->next_row, chunks->chunk_size)) < chunks->size;) {
    int64_t size = min(chunks->chunk_size, chunks->size - first);
    chunks->handle(chunks->shared, first, size);
    atomic_add(&chunks->rows_done, size);
  }
}

static inline void *help(void *chunks) {
  take_chunks(chunks);
  if (atomic_add(&((Chunks *)chunks)->users, -1) == 1) free(chunks);
  return NULL;
}

// Counts the other cores, and binds new threads to them. Linux would often queue one behind its
// creator, for longer than a whole batch takes.
static inline int64_t use_other_cores(pthread_attr_t *attributes) {
#ifdef __GLIBC__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores)) return 0;
  CPU_CLR(sched_getcpu(), &cores);
  return pthread_attr_setaffinity_np(attributes, sizeof cores, &cores) ? 0 : CPU_COUNT(&cores);
#else
  return (void)attributes, max(sysconf(_SC_NPROCESSORS_ONLN) - 1, 0);
#endif
}

// It waits for the rows, and not for the threads: on a busy machine, one may start only long after
// all is done. That one reads nothing but the counters, which the last to leave frees.
static inline void in_chunks(Handler handle, const void *shared, int64_t size, int64_t row_work) {
  Chunks alone = {handle, shared, size, .chunk_size = CHUNK};
  int64_t num_threads = min(size * row_work / WORK_FOR_A_THREAD, min(size, MOST_THREADS));
  Chunks *chunks = num_threads > 1 ? malloc(sizeof alone) : NULL;
  if (!chunks) return take_chunks(&alone);
  pthread_t thread;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  *chunks = alone;
  chunks->users = num_threads = min(num_threads, 1 + use_other_cores(&attributes));
  chunks->chunk_size = clamp(size / (8 * num_threads), 1, CHUNK);
  for (int i = 1; i < num_threads; i++)
    if (pthread_create(&thread, &attributes, help, chunks)) atomic_add(&chunks->users, -1);
  pthread_attr_destroy(&attributes);
  take_chunks(chunks);
  // At most one chunk is left for each. Yielding the core would cost a whole time slice.
  while (__atomic_load_n(&chunks->rows_done, __ATOMIC_ACQUIRE) < size) continue;
  help(chunks);
}
