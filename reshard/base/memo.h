/* Remembers scans, plans and laid-out files. Each is made once, however many threads ask, and with no lock
 * held. Items that nobody holds are kept within a budget of memory, least recently used going first.
 */
#pragma once

#include "reshard/base/arena.h"

typedef struct Memo Memo;
typedef struct Item Item;

/* Goes with the arena; no item may be held by then. Items that `hold_files` open are also limited in number,
 * and go after an idle minute. */
Memo *memo_new(Arena *arena, bool hold_files);

/* Finds the item, or makes its value in a new arena. A refusal is passed on and not remembered. The item is
 * held until `holder` is freed, and itself holds `parent` until its own arena is freed; that may be NULL and
 * is part of its key. With a NULL `key` the item is private. */
Item *memo_get(Memo *memo, Arena *holder, Item *parent, const char *key,
               void *(*make)(Arena *arena, void *context), void *context);

/* The same for an item with no parent, but returns NULL if it has not been made. */
Item *memo_find(Memo *memo, Arena *holder, const char *key);

/* Drops what has been idle for long. Releasing an item does so too. */
void memo_tidy(Memo *memo);

void *item_value(const Item *item);
Memo *item_memo(const Item *item);
Item *item_parent(const Item *item);
void item_retain(Item *item);
void item_release(Item *item);

/* The item, which the caller holds, and all below it are not found again. They last as long as they are held.
 */
void item_forget(Item *item);
bool item_is_forgotten(const Item *item);
