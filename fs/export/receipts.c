#include "fs/export/receipts.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>

#include "fs/base/file.h"
#include "fs/base/scope.h"
#include "reshard/base/log.h"
#include "reshard/base/map.h"
#include "reshard/base/pattern.h"

static const char CLAIM[] = ".busy";
static const char RECEIPT[] = ".done";

enum { CONTENT_END = sizeof ".ckptfs-0123456789abcdef." - 1 };

typedef struct {
    char name[80];
} Mark;

/* What the name of a claim or a receipt says. */
typedef struct {
    int rank;
    bool is_claim, is_unnamed;
    bool is_peer;  /* of another rank of as many */
    bool is_alike; /* with the same CONTENT */
    bool is_ours;  /* with the same COPY too */
} Meaning;

static Mark mark_of(const Receipts *receipts, int rank, const char *kind)
{
    Mark mark;
    snprintf(mark.name, sizeof mark.name, ".ckptfs-%016" PRIx64 ".%016" PRIx64 "-%d-of-%d%s",
             receipts->fingerprint.content, receipts->fingerprint.copy, rank, receipts->ranks.size, kind);
    return mark;
}

static bool parse_mark(const Receipts *receipts, const char *name, Meaning *meaning)
{
    Match match;
    if (!pattern_match(".ckptfs-*-{rank}-of-{size}(|.busy|.done)", name, &match))
        return false;
    const char *kind = strrchr(name, '.');
    int64_t rank = match_number(&match, "rank");
    *meaning = (Meaning){.is_claim = !strcmp(kind, CLAIM), .is_unnamed = kind == name};
    if (match_number(&match, "size") != receipts->ranks.size || rank < 0 || rank >= receipts->ranks.size)
        return true;
    meaning->rank = (int)rank;
    meaning->is_peer = rank != receipts->ranks.rank;
    Mark ours = mark_of(receipts, meaning->rank, kind);
    meaning->is_ours = !meaning->is_unnamed && !strcmp(name, ours.name);
    meaning->is_alike = !meaning->is_unnamed && !strncmp(name, ours.name, CONTENT_END);
    return true;
}

static bool take_fingerprint(Receipts *receipts, Error *error)
{
    const Walk *walk = receipts->walk;
    Fingerprint *fingerprint = &receipts->fingerprint;
    const char *tag = NULL;
    if (!engine_fingerprint(walk->engine, walk->view, "", fingerprint, error))
        return false;
    FOR_EACH(item, walk->items) {
        if (S_ISDIR(item->stat.st_mode))
            continue;
        uint64_t facts[] = {fingerprint->content, hash_bytes(item->path, strlen(item->path)),
                            (uint64_t)item->stat.st_size,
                            item->tag ? hash_bytes(item->tag, strlen(item->tag)) : 0};
        fingerprint->content = hash_bytes(facts, sizeof facts);
        bool is_covered = tag && item->tag && !strcmp(tag, item->tag);
        tag = item->tag ? item->tag : tag;
        if (!is_covered && !engine_fingerprint(walk->engine, walk->view, item->path, fingerprint, error))
            return false;
    }
    return true;
}

static bool cannot_write(const Receipts *receipts, Error *error)
{
    return error_from_errno(error, "cannot write in %s", receipts->target->path);
}

static bool refuse_other_export(const Receipts *receipts, Error *error)
{
    return error_set(
        error, EBUSY,
        "another export is writing to %s, or a rank of this one has another source, step or options; "
        "give all ranks the same, or use --alone",
        receipts->target->path);
}

static bool make_claim(Receipts *receipts, Error *error)
{
    int folder = receipts->target->folder;
    int rank = receipts->ranks.rank;
    unlinkat(folder, mark_of(receipts, rank, RECEIPT).name, 0);
    SCOPED(fd)
    int fd = openat(folder, mark_of(receipts, rank, CLAIM).name, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC,
                    0644);
    if (fd < 0)
        return cannot_write(receipts, error);
    if (flock(fd, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK)
        return refuse_other_export(receipts, error);
    receipts->claim = take_fd(&fd);
    return !file_sync_folder(folder) || cannot_write(receipts, error);
}

static bool is_locked(int folder, const char *name)
{
    SCOPED(fd) int fd = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    return fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) && errno == EWOULDBLOCK;
}

/* Each rank claims before it looks, so of two that disagree at least one sees the other. */
bool receipts_begin(Receipts *receipts, const ExportFolder *target, const Walk *walk, Ranks ranks,
                    Error *error)
{
    *receipts = (Receipts){.target = target, .walk = walk, .ranks = ranks, .claim = -1};
    receipts->vouched = calloc((size_t)ranks.size, sizeof *receipts->vouched);
    if (!receipts->vouched)
        return error_set(error, ENOMEM, "out of memory");
    if ((ranks.size > 1 && (!take_fingerprint(receipts, error) || !make_claim(receipts, error))) ||
        !listing_add_folder(&receipts->found, target->folder, error))
        return false;
    FOR_EACH(listed, receipts->found) {
        Meaning mark;
        if (!parse_mark(receipts, listed->name, &mark))
            continue;
        if (mark.is_ours)
            receipts->vouched[mark.rank] = true;
        else if (mark.is_claim && !(mark.is_peer && mark.is_alike) && is_locked(target->folder, listed->name))
            return refuse_other_export(receipts, error);
        receipts->has_unnamed |= mark.is_unnamed;
    }
    return true;
}

bool receipts_vouch_for(const Receipts *receipts, int rank)
{
    return receipts->vouched[rank];
}

bool receipts_has_unnamed(const Receipts *receipts)
{
    return receipts->has_unnamed;
}

/* Of all ranks if `rank` is -1. */
static bool files_are_there(const Receipts *receipts, int64_t rank)
{
    FOR_EACH(item, receipts->walk->items)
        if (!S_ISDIR(item->stat.st_mode) && !item->is_tracker && (rank < 0 || item->rank == rank) &&
            faccessat(receipts->target->folder, item->path, F_OK, 0))
            return false;
    return true;
}

void receipts_take_over(Receipts *receipts)
{
    int folder = receipts->target->folder;
    receipts->keeps_claim = true;
    FOR_EACH(listed, receipts->found) {
        Meaning mark;
        if (!parse_mark(receipts, listed->name, &mark) || mark.is_ours || (mark.is_peer && mark.is_alike))
            continue;
        if (mark.is_peer && mark.is_unnamed && !receipts->vouched[mark.rank] &&
            files_are_there(receipts, mark.rank))
            renameat(folder, listed->name, folder, mark_of(receipts, mark.rank, RECEIPT).name);
        else if (!unlinkat(folder, listed->name, 0) && mark.is_peer && !receipts->vouched[mark.rank])
            log_notice("warning: rank %d ran with another source, step, options or version of ckptfs; the "
                       "export is not complete until it has run as this rank did",
                       mark.rank);
    }
}

/* Lists the target anew. `names` gets each rank's receipt, if it has one that counts. */
static bool find_receipts(Receipts *receipts, const char **names, Error *error)
{
    drop_listing(&receipts->found);
    receipts->found = (Listing){0};
    if (!listing_add_folder(&receipts->found, receipts->target->folder, error))
        return false;
    FOR_EACH(listed, receipts->found) {
        Meaning mark;
        if (parse_mark(receipts, listed->name, &mark) && mark.is_alike && !mark.is_claim) {
            names[mark.rank] = listed->name;
            receipts->vouched[mark.rank] = mark.is_ours;
        }
    }
    return true;
}

/* Removes the receipts and sets `*last`, if all are there. */
static bool collect_receipts(const Receipts *receipts, const char *const *names, bool *last, Error *error)
{
    int folder = receipts->target->folder;
    bool are_all_there = names[0];
    for (int rank = 1; rank < receipts->ranks.size; rank++)
        are_all_there = are_all_there && names[rank];
    /* Receipts outlive `rm -r *`. */
    if (!are_all_there || !files_are_there(receipts, -1))
        return true;
    /* Several may see them all, but only one can remove the first. */
    if (unlinkat(folder, names[0], 0))
        return errno == ENOENT || cannot_write(receipts, error);
    for (int rank = 1; rank < receipts->ranks.size; rank++)
        unlinkat(folder, names[rank], 0);
    *last = true;
    return true;
}

bool receipts_finish(Receipts *receipts, bool *last, Error *error)
{
    int folder = receipts->target->folder;
    Ranks ranks = receipts->ranks;
    *last = ranks.size == 1;
    if (*last)
        return true;
    /* Where locks do not reach across nodes, another export has taken the claim for an abandoned one. */
    if (renameat(folder, mark_of(receipts, ranks.rank, CLAIM).name, folder,
                 mark_of(receipts, ranks.rank, RECEIPT).name))
        return errno == ENOENT ? refuse_other_export(receipts, error) : cannot_write(receipts, error);
    /* NFS would keep a file that is removed while open under another name. */
    close(take_fd(&receipts->claim));
    /* Opening the folder anew also makes NFS forget its earlier listing. */
    if (file_sync_folder(folder))
        return cannot_write(receipts, error);

    const char **names = calloc((size_t)ranks.size, sizeof *names);
    bool done = names
                    ? find_receipts(receipts, names, error) && collect_receipts(receipts, names, last, error)
                    : error_set(error, ENOMEM, "out of memory");
    free(names);
    return done;
}

void drop_receipts(Receipts *receipts)
{
    if (receipts->claim >= 0 && !receipts->keeps_claim)
        unlinkat(receipts->target->folder, mark_of(receipts, receipts->ranks.rank, CLAIM).name, 0);
    drop_fd(&receipts->claim);
    drop_listing(&receipts->found);
    free(receipts->vouched);
}
