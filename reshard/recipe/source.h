/* One version of one source file, open and mapped for as long as its arena lives. Never written. */
#pragma once

#include <stdint.h>
#include <sys/stat.h>

#include "reshard/base/arena.h"
#include "reshard/cache/identity.h"
#include "reshard/recipe/mapping.h"

typedef struct Source Source;

/* Opens a regular file, following links. `name` is what messages call it. Reads none of its data. */
Source *source_open(Arena *arena, const char *path, const char *name);

const char *source_name(const Source *source);
const char *source_path(const Source *source);
const struct stat *source_stat(const Source *source); /* as it was when opened */
const Identity *source_identity(const Source *source);

/* Differs for each version of each file. Where stat data identifies a file it is the same on every host, and
 * elsewhere for as long as the file system stays mounted. */
uint64_t source_fingerprint(const Source *source);

/* The same with its device, for this process alone. */
uint64_t source_generation(const Source *source);

/* Whether its path still leads to this very version. Thread-safe. */
bool source_is_current(const Source *source);

/* What it takes to ask that once the file is closed. */
typedef struct {
    const char *path;
    uint64_t generation;
    bool has_place; /* see Identity */
} SourceMark;

SourceMark source_mark(Arena *arena, const Source *source);
bool mark_is_current(const SourceMark *mark);

/* ---- For recipes; all are thread-safe ---- */

Mapping *source_mapping(const Source *source); /* NULL for an empty file */

/* Copies a range without touching the mapping, whose faults read far more than a parser wants. */
bool source_read(Source *source, uint64_t offset, size_t size, void *out, Error *error);

/* Whether this byte is in the page cache. False also where the file system cannot say, as on FUSE. */
bool source_is_cached(const Source *source, uint64_t offset);

/* The first asks storage for a range; the second also waits for it and maps its pages. */
void source_prefetch(const Source *source, uint64_t offset, uint64_t size);
void source_populate(const Source *source, uint64_t offset, uint64_t size);

/* Whether all that was read until now was this version: fails with ESTALE if the file has changed, and with
 * EIO if a page could not be had. Deleting or replacing a file does not change it. */
bool source_check(Source *source, Error *error);

/* File times are coarse, so a write soon after the last one may not show in them. Opening waits that out
 * where it takes milliseconds. False if it would have taken longer: then the times do not identify the
 * content. */
bool source_is_settled(const Source *source);
