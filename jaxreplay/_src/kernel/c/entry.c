// The functions that the library exports, one of which XLA calls.
#include <stddef.h>

#include "arguments.h"

#define EXPORTED __attribute__((visibility("default")))

_Static_assert(sizeof(void *) == sizeof(int64_t), "Every member of the arguments is one word.");

enum { EXTEND, SAMPLE, UPDATE, ZEROS, NUM_OPERATIONS };

// How often each operation has run, so that tests can tell that they reached the kernel.
EXPORTED int64_t jaxreplay_calls[NUM_OPERATIONS];

EXPORTED int jaxreplay_has_avx2(void) {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2");
#else
  return 0;
#endif
}

// What kernel/plans.py works out while tracing. Each `vmap` around the call is an axis.
typedef struct {
  int64_t operation, num_words, num_axes;
  // The size of each axis. Then for each word of the arguments: a buffer's number and an offset in
  // it, or -1 and a plain value, and how many bytes it moves along each axis.
  int64_t table[];
} Plan;

EXPORTED void jaxreplay_run(const Plan *plan, char *const *buffers) {
  const int64_t *sizes = plan->table;
  int64_t words[plan->num_words], index[plan->num_axes + 1], num_states = 1;
  for (int axis = 0; axis < plan->num_axes; axis++) num_states *= sizes[axis];
  for (int64_t state = 0; state < num_states; state++) {
    for (int64_t axis = plan->num_axes, rest = state; axis--; rest /= sizes[axis])
      index[axis] = rest % sizes[axis];
    const int64_t *entry = sizes + plan->num_axes;
    for (int i = 0; i < plan->num_words; i++, entry += 2 + plan->num_axes) {
      words[i] = (entry[0] < 0 ? 0 : (int64_t)buffers[entry[0]]) + entry[1];
      for (int axis = 0; axis < plan->num_axes; axis++) words[i] += index[axis] * entry[2 + axis];
    }
    switch (plan->operation) {
      case EXTEND: extend((Extend *)words); break;
      case SAMPLE: sample((Sample *)words); break;
      case UPDATE: update((Update *)words); break;
      case ZEROS: zeros((Zeros *)words); break;
    }
  }
  __atomic_fetch_add(jaxreplay_calls + plan->operation, 1, __ATOMIC_RELAXED);
}

// The layout of version 0.1 of XLA's foreign function interface, as far as it is used. Later
// versions only add members at the end, so one build serves every jaxlib, and needs none of them.
// XLA asks for this version when the handler is registered, and refuses one that it can't serve.
typedef struct {
  size_t size;
  void *extension;
} Header;

typedef struct {
  size_t size;
  Header version_header;
  int major_version, minor_version;
  uint32_t traits;
} Metadata;

typedef struct {
  size_t size;
  enum { ASKS_FOR_METADATA = 1 } type;
  void *next;
  Metadata *metadata;
} Extension;

typedef struct {
  Header header;
  int dtype;
  char *data;
} Buffer;

typedef struct {
  Header header;
  int64_t size;
  void *types;
  Buffer **buffers;
} Buffers;

typedef struct {
  int dtype;
  size_t size;
  const Plan *data;
} ArrayAttribute;

typedef struct {
  Header header;
  void *api, *context;
  int stage;
  Buffers operands, results;
  Header attributes_header;
  int64_t num_attributes;
  void *attribute_types, *attribute_names;
  ArrayAttribute **attributes;
} CallFrame;

// The plan is the only attribute. It numbers the operands first, and then the results.
EXPORTED void *jaxreplay_handler(const CallFrame *frame) {
  const Extension *extension = frame->header.extension;
  if (extension && extension->type == ASKS_FOR_METADATA) {
    Metadata *metadata = extension->metadata;
    metadata->version_header = (Header){sizeof(Header) + 2 * sizeof(int), NULL};
    metadata->major_version = 0, metadata->minor_version = 1, metadata->traits = 0;
    return NULL;
  }
  char *buffers[frame->operands.size + frame->results.size], **next = buffers;
  for (int i = 0; i < frame->operands.size; i++) *next++ = frame->operands.buffers[i]->data;
  for (int i = 0; i < frame->results.size; i++) *next++ = frame->results.buffers[i]->data;
  jaxreplay_run(frame->attributes[0]->data, buffers);
  return NULL;
}
