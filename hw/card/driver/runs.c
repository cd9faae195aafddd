// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
// Finding room in an address space or a window.
#include "core.h"

int mfcard_insert_run(struct mfcard_run** list, struct mfcard_run* run, u64 limit) {
  u64 first = 0;

  for (; *list && (*list)->first - first < run->count; list = &(*list)->next)
    first = (*list)->first + (*list)->count;
  if (run->count > limit - first) return -ENOSPC;
  run->first = first;
  run->next = *list;
  *list = run;
  return 0;
}

struct mfcard_run** mfcard_find_run(struct mfcard_run** list, u64 first) {
  while (*list && (*list)->first != first) list = &(*list)->next;
  return *list ? list : NULL;
}
