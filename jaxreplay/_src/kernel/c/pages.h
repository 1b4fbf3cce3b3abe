// Asks for huge pages. On small ones, most reads of a large array also miss the cache of addresses.
#pragma once

#include <stdint.h>
#include <sys/mman.h>

// Memory that has been touched already moves to them only from Linux 6.1 on. Whether the system
// grants them changes no result.
static inline void use_huge_pages(void *array, int64_t size) {
#ifdef MADV_HUGEPAGE
  enum { HUGE_PAGE = 2 << 20, COLLAPSE = 25 };  // Older headers lack `MADV_COLLAPSE`.
  int64_t skipped = -(uintptr_t)array % HUGE_PAGE, whole = (size - skipped) / HUGE_PAGE * HUGE_PAGE;
  if (whole <= 0) return;
  madvise((char *)array + skipped, whole, MADV_HUGEPAGE);
  madvise((char *)array + skipped, whole, COLLAPSE);
#else
  (void)array, (void)size;
#endif
}
