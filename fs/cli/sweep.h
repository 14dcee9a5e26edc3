/* Going through the bytes of many files on all cores, a range at a time, in bounded memory. */
#pragma once

#include "fs/cli/walk.h"

/* A file that is being gone through. */
typedef struct {
    const Item *item;
    const Entry *entry;
    int fd; /* for the visitor to set; closed afterwards */
} Visit;

/* `range` runs on many threads at once, for one file too, with ranges of at most FILE_RANGE_BYTES. */
typedef struct {
    const char *verb;                                         /* for the progress line */
    bool (*begin)(void *context, Visit *visit, Error *error); /* may be NULL */
    bool (*range)(void *context, const Visit *visit, uint64_t offset, size_t size, Error *error);
    bool (*finish)(void *context, const Visit *visit, Error *error); /* after every range; may be NULL */
    void (*abandon)(void *context, const Visit *visit); /* if begun and not finished; may be NULL */
} Visitor;

/* Visits these files of the walk, roughly in order, and stops at the first failure. A file is finished only
 * once every source record that it draws on has been read whole and has the right CRC. */
bool sweep_files(const Walk *walk, const Item *const *files, size_t count, const Visitor *visitor,
                 void *context, Error *error);

/* The same without checking records, for files that have just been swept. */
bool sweep_files_again(const Walk *walk, const Item *const *files, size_t count, const Visitor *visitor,
                       void *context, Error *error);
