/* Checking the CRCs of the source records behind a recipe, while the recipe is being read.
 *
 * A record is summed in blocks, each by the first thread that is about to use it, so that it comes from
 * storage once. Audits that have one Sums share that work: a record that is cut among many files is summed
 * once for all of them. The cache plays no part. Everything here is thread-safe, except closing.
 */
#pragma once

#include "reshard/recipe/read.h"

/* What has been summed of each record, by its place in its file. Holds no source open. */
typedef struct Sums Sums;

Sums *sums_new(void);       /* NULL when memory is short */
void sums_free(Sums *sums); /* after its audits; accepts NULL */

/* Whether `record`, a recipe_record(), has been summed whole. */
bool sums_have(Sums *sums, const Recipe *record);

typedef struct Audit Audit;

/* Of every record that `recipe` draws on, however little of it. Reads no data. */
Audit *audit_open(Sums *sums, const Recipe *recipe, Error *error);
void audit_close(Audit *audit); /* accepts NULL */

/* Sums the blocks behind a range of the recipe. Call it just before reading that range. */
bool audit_range(Audit *audit, uint64_t offset, uint64_t size, Error *error);

/* Sums the rest of every record on all cores. Fails with EIO, naming the file, on the first wrong CRC. */
bool audit_finish(Audit *audit, Error *error);

/* A whole audit, of a recipe that is not being read. */
bool audit_recipe(Sums *sums, const Recipe *recipe, Error *error);

/* Damage can fail a read in other ways: replicas differ, or a weight has become a NaN. After a range has
 * failed, this replaces the error if a record behind the range is damaged. */
void audit_explain(Audit *audit, uint64_t offset, uint64_t size, Error *error);
