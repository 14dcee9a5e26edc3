/* Makes one call of the engine's to the C library fail. The linker sends those calls here. */
#pragma once

#include <stdbool.h>

typedef enum { FAULT_ALLOCATION, FAULT_SYSTEM_CALL } FaultKind;

/* The call of this kind with this number, counted from 1 over all threads, will fail. */
void fault_arm(FaultKind kind, long nth);

/* Returns how many such calls were made since. */
long fault_disarm(void);
