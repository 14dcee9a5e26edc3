/* Cache keys for ranges. Private to this folder. */
#pragma once

#include "reshard/recipe/node.h"

/* Names the bytes by how they are made from which versions of which files. It reads no data, and `purpose`
 * keeps apart the different facts that are noted about them. */
bool key_by_identity(Range range, const char *purpose, Key *key);

/* Names them by how they are computed from what content, wherever that lies. The digest of each plain input
 * is looked up by its identity. If one is missing this fails, or with `may_hash` works it out and notes it.
 */
bool key_by_content(Reading *reading, Range range, bool may_hash, Key *key);
