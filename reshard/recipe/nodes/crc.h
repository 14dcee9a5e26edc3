/* CRC-32s: those that source records carry, and those worked out for a view. Private to this folder. */
#pragma once

#include "reshard/recipe/audit.h"
#include "reshard/recipe/nodes/node.h"

/* ---- record.c ---- */

/* What bytes with this CRC add, by exclusive or, to the CRC of a whole in which `after` more bytes follow. */
uint32_t crc_shift(uint32_t crc, uint64_t after);

bool range_known_crc(Range range, uint32_t *crc);

/* Reads the range, and continues the CRC over it. */
bool range_add_to_crc(Reading *reading, Range range, uint32_t *crc);

typedef struct {
    Recipe node;
    const Recipe *bytes;
    const char *archive;
    uint32_t crc;
    atomic_bool verified;
    char name[];
} Record;

Record *node_record(const Recipe *node); /* NULL for other kinds */

/* Where its bytes, or their deflate stream, lie in their file. */
Range record_stored(const Record *record);

/* Visits the parts of records that the range is made from. */
bool range_records(Range range, Visit *visit, void *context);

/* Compares the CRC that was found for its bytes with the one it carries, and remembers a match. */
bool record_verify(Record *record, uint32_t found, Error *error);

/* Fails with the message for a wrong CRC. */
bool crc_report_damage(Error *error, const char *label, uint32_t found, uint32_t saved);

/* ---- crc.c ---- */

/* Looks in the cache for the CRC of `data`. */
bool crc_recall(const Reading *reading, const Recipe *data, uint32_t *crc);

/* Has the cache note the CRC of a record that was verified, as crc_recall() will find it. */
void crc_note_record(const Reading *reading, const Record *record);

/* ---- audit.c: an audit of chosen records, within a reading ---- */

Audit *audit_new(Arena *arena, Sums *sums); /* ends with the arena */
void audit_include(Audit *audit, Record *record);

/* As audit_range() and audit_finish(). */
bool audit_before_read(const Audit *audit, Reading *reading, Range range);
bool audit_conclude(const Audit *audit, const Reading *parent);

/* ---- pass.c ---- */

/* Works out the CRCs of the first `wanted` of `count` recipes on all cores; an earlier pass has found those
 * of the others. Verifies the records that all of them together cover. */
bool pass_compute_crcs(Reading *parent, const Recipe *const *recipes, size_t wanted, size_t count,
                       uint32_t *crcs);
