/* Weights that belong to no checkpoint that ckptfs knows pass through a view unchanged. If the view would
 * have changed them, that is a doubt: a job would take them for converted.
 */
#pragma once

#include "reshard/plan/plan.h"
#include "reshard/store/folder.h"

/* Looks at one folder's files. `plan` is the one shown in it, or NULL. */
void unread_doubt(Arena *arena, const Folder *folder, const View *view, const Plan *plan, Doubts *doubts);

/* Looks at the root and at the first few subfolders around the newest tag, but for tracked tags, so that
 * these doubts come before a mount and not only when a job opens the folder. */
void unread_doubt_around(Arena *arena, const Folder *tag, const Plan *newest, Doubts *doubts);
