/* The tables of readers and writers. A layout is a subfolder with its reader, its writer or both.
 * Code outside layout/ knows a layout only by the fields of those.
 */
#pragma once

#include "reshard/model/checkpoint.h"
#include "reshard/plan/plan.h"

/* NULL if there is none, or if `name` is NULL. */
const Writer *writer_named(const char *name);

/* The writer of this layout, or the one that format= chooses in its place. Refuses if there is none. */
const Writer *writer_for(Plan *plan, const char *name);

/* Doubts a user's rules file that names an unknown layout. */
void layouts_doubt_rules(Arena *arena, const Site *site, Doubts *doubts);

/* What a scan must do for this view. */
Needs layouts_needs(const Site *site, const View *view);

/* Lets the first reader that recognises anything add its checkpoints to the folder. Opens no shard. */
void layouts_find(Folder *folder);

/* Whether the folder lists files of a layout that is a fallback; see Reader. */
bool layouts_has_fallback(const Folder *folder);

/* For a folder in which no checkpoint was found: refuses if a reader can say why. */
void layouts_refuse_passed_over(const Folder *folder);

/* Reads a folder's checkpoints, and refuses a shard or a descriptor of shards that none of them accounts for.
 */
void layouts_read(Folder *folder);
