/* A result that one thread works out while the others who need it wait. A failure is not remembered. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

/* Any value from ONCE_DONE up means done, so a small result can be kept in the state itself. */
typedef atomic_uint Once;
enum { ONCE_OPEN, ONCE_BUSY, ONCE_DONE };

/* Both return true if the work is now the caller's, who must then store ONCE_OPEN or a done value and call
 * once_wake(). The first waits for another thread's attempt, so its false means done. */
bool once_claim(Once *once);
bool once_try_claim(Once *once);

void once_wake(void);

static inline void once_finish(Once *once, bool done)
{
    *once = done ? ONCE_DONE : ONCE_OPEN;
    once_wake();
}
