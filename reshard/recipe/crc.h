/* CRC-32s: those that source records carry, and those worked out for a view. Private to this folder. */
#pragma once

#include "reshard/recipe/node.h"

/* ---- record.c ---- */

/* What bytes with this CRC add, by exclusive or, to the CRC of a whole in which `after` more bytes follow. */
uint32_t crc_shift(uint32_t crc, uint64_t after);

bool range_known_crc(Range range, uint32_t *crc);

typedef struct {
    Recipe node;
    const Recipe *bytes;
    const char *label;
    uint32_t crc;
    atomic_bool verified;
} Record;

Record *node_record(const Recipe *node); /* NULL for other kinds */

/* Compares the CRC that was found for its bytes with the one it carries, and remembers a match. */
bool record_verify(Record *record, uint32_t found, Error *error);

/* ---- pass.c ---- */

/* Works out the CRCs of `count` recipes on all cores, and verifies the records that they cover. */
bool pass_compute_crcs(const Reading *parent, const Recipe *const *recipes, size_t count, uint32_t *crcs);
