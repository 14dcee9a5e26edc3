/* Cache keys for ranges. Private to this folder. */
#pragma once

#include "reshard/recipe/nodes/node.h"

/* Names the bytes by how they are made from which versions of which files. It reads no data, and `purpose`
 * keeps apart the different facts that are noted about them. CRCs go by this key, since hashing costs more
 * than a CRC. */
bool key_by_identity(Range range, const char *purpose, Key *key);

/* Names them by how they are computed from what content, wherever that lies. The digest of each plain input
 * is looked up by its identity, and this fails if one is missing. With `afresh` all are worked out and noted.
 * A new entry needs that, or a source damaged since it was hashed would spoil the entries of intact copies.
 */
bool key_by_content(Reading *reading, Range range, bool afresh, Key *key);

/* The key that ckptfs 0.1.0 gave them, if it noted the digests of these very files. It could take one image's
 * file for another's and store a result under the wrong content, so its entries are reached in no other way.
 */
bool key_by_former_notes(Reading *reading, Range range, Key *key);
