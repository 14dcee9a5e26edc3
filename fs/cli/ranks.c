#include "fs/cli/ranks.h"

#include <errno.h>
#include <stdlib.h>

enum { MAX_PROCESSES = 1 << 20 };

/* Innermost first, since torchrun and mpirun are themselves started by srun. A batch script has SLURM_PROCID
 * and SLURM_NTASKS too, though it is one process; only the tasks of a step have the step's count. */
static const struct {
    const char *rank;
    const char *size;
} launchers[] = {
    {"RANK", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
};

/* -1 for anything but a count of processes. */
static int count_in(const char *text)
{
    char *end;
    long count = strtol(text, &end, 10);
    return *end || count < 0 || count > MAX_PROCESSES ? -1 : (int)count;
}

bool ranks_from_environment(Ranks *ranks, Error *error)
{
    *ranks = (Ranks){0, 1};
    for (size_t i = 0; i < COUNT_OF(launchers); i++) {
        const char *rank = getenv(launchers[i].rank);
        const char *size = getenv(launchers[i].size);
        if (!rank || !size || !*rank || !*size)
            continue;
        *ranks = (Ranks){count_in(rank), count_in(size)};
        return (ranks->rank >= 0 && ranks->rank < ranks->size) ||
               error_set(error, EINVAL, "%s=%s is not a rank of %s=%s; unset them, or pass --alone",
                         launchers[i].rank, rank, launchers[i].size, size);
    }
    return true;
}

static int compare_largest_first(const void *left, const void *right)
{
    const Item *a = *(Item *const *)left;
    const Item *b = *(Item *const *)right;
    if (a->stat.st_size != b->stat.st_size)
        return a->stat.st_size > b->stat.st_size ? -1 : 1;
    return a < b ? -1 : 1;
}

bool ranks_divide(Walk *walk, int size, Error *error)
{
    Item **files = calloc(walk->items.count, sizeof *files);
    if (!files)
        return error_set(error, ENOMEM, "out of memory");
    size_t count = 0;
    FOR_EACH(item, walk->items)
        if (!S_ISDIR(item->stat.st_mode) && !item->original)
            files[count++] = item;
    qsort(files, count, sizeof *files, compare_largest_first);
    /* Ranks take turns forwards, then backwards, so no two totals differ by more than the largest file. */
    for (size_t i = 0; i < count; i++) {
        int place = (int)(i % (2 * (size_t)size));
        files[i]->rank = place < size ? place : 2 * size - 1 - place;
    }
    FOR_EACH(item, walk->items)
        if (item->original)
            item->rank = item->original->rank;
    free(files);
    return true;
}
