#include "fs/mount/loads.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <time.h>

#include "fs/base/fail.h"
#include "fs/base/scope.h"
#include "reshard/base/map.h"

enum { LOAD_SECONDS = 60 };

typedef struct {
    time_t opened; /* 0 for never */
    bool counted;  /* towards the load that is under way */
} ShardUse;

/* The opens of the shards that one folder of one view shows. */
struct Load {
    LIST_ENTRY(Load) link;
    uint64_t view, home; /* hashes, like all names here */
    uint64_t tag, version;
    ShardUse *shards;
    size_t shard_count;
    size_t counted;
    bool has_failed;
    _Atomic time_t used;
    atomic_size_t open_files;
};

/* A configuration file or index that follows the newest tag, as it was when last opened. */
typedef struct Config {
    LIST_ENTRY(Config) link;
    uint64_t view, home, tag;
    bool is_stand_in;
    uint64_t digest;
    time_t opened;
    char path[];
} Config;

static time_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return time.tv_sec + LOAD_SECONDS; /* so that 0 is long ago */
}

static bool is_recent(time_t time)
{
    return now() - time < LOAD_SECONDS;
}

static uint64_t hash_name(const char *name)
{
    return hash_bytes(name, strlen(name));
}

static uint64_t hash_view(const View *view)
{
    char name[VIEW_NAME_SIZE];
    view_name(view, name);
    return hash_name(name);
}

/* ---- Configuration files ---- */

static bool digest_entry(Runtime *runtime, const Entry *entry, uint64_t *digest, Error *error)
{
    struct {
        uint64_t digest;
        char bytes[16 << 10];
    } state = {0};
    for (uint64_t offset = 0, size = (uint64_t)entry->stat.st_size; offset < size;
         offset += sizeof state.bytes) {
        size_t part = MIN(size - offset, sizeof state.bytes);
        if (!recipe_copy(runtime, &entry->content, offset, part, state.bytes, error))
            return false;
        state.digest = hash_bytes(&state, sizeof state.digest + part);
    }
    *digest = state.digest;
    return true;
}

/* Under the lock. Forgets those that have expired, and those of `view` with this path or from this tag. */
static void forget_configs(Loads *loads, uint64_t view, const char *path, const char *tag)
{
    for (Config *config = LIST_FIRST(&loads->configs), *next; config; config = next) {
        next = LIST_NEXT(config, link);
        bool is_meant = path ? !strcmp(config->path, path) : config->tag == hash_name(tag);
        if (!is_recent(config->opened) || (config->view == view && is_meant)) {
            LIST_REMOVE(config, link);
            free(config);
        }
    }
}

static bool remember_config(Loads *loads, const Opening *opening, Error *error)
{
    const Origin *origin = opening->origin;
    uint64_t digest;
    if (!digest_entry(opening->runtime, opening->entry, &digest, error))
        return false;
    size_t size = strlen(opening->path) + 1;
    Config *config = malloc(sizeof *config + size);
    if (!config)
        return fail(error, ENOMEM);
    *config = (Config){.view = hash_view(opening->view),
                       .home = hash_name(origin->home),
                       .tag = hash_name(origin->tag),
                       .is_stand_in = origin->is_stand_in,
                       .digest = digest,
                       .opened = now()};
    memcpy(config->path, opening->path, size);
    pthread_mutex_lock(&loads->lock);
    forget_configs(loads, config->view, config->path, NULL);
    LIST_INSERT_HEAD(&loads->configs, config, link);
    pthread_mutex_unlock(&loads->lock);
    return true;
}

/* Copies out the `index`th that a loader of this shard may have read from another tag. */
static bool find_config(Loads *loads, const Opening *shard, size_t index, char path[PATH_MAX],
                        uint64_t *digest)
{
    uint64_t view = hash_view(shard->view);
    const Config *config;
    pthread_mutex_lock(&loads->lock);
    LIST_FOREACH(config, &loads->configs, link)
    {
        if (config->view == view && is_recent(config->opened) &&
            config->tag != hash_name(shard->origin->tag) &&
            (config->is_stand_in || config->home == hash_name(shard->origin->home)) && !index--) {
            snprintf(path, PATH_MAX, "%s", config->path);
            *digest = config->digest;
            break;
        }
    }
    pthread_mutex_unlock(&loads->lock);
    return config != NULL;
}

/* The steps of a run mostly share their configuration, and then it does not matter whose was read. */
static bool check_configs(Loads *loads, const Opening *shard, Error *error)
{
    char path[PATH_MAX];
    uint64_t read;
    for (size_t i = 0; find_config(loads, shard, i, path, &read); i++) {
        Origin origin;
        SCOPED(entry) Entry *entry = engine_trace(shard->engine, shard->view, path, &origin, error);
        if (!entry && error->code != ENOENT)
            return false;
        if (entry && (!origin.tag || strcmp(origin.tag, shard->origin->tag) != 0))
            continue;
        uint64_t current = 0;
        if (entry && !digest_entry(shard->runtime, entry, &current, error))
            return false;
        if (current != read)
            return error_set(
                error, EIO,
                "%s is now from %s/, but %s was read from the tag before, where it differs; start "
                "the load again",
                shard->path, shard->origin->tag, path);
    }
    return true;
}

/* ---- Shards; all under the lock ---- */

static void load_free(Load *load)
{
    free(load->shards);
    free(load);
}

/* Also frees those that have expired. Returns NULL when memory is short. */
static Load *find_load(Loads *loads, uint64_t view, uint64_t home)
{
    Load *found = NULL;
    for (Load *load = LIST_FIRST(&loads->loads), *next; load; load = next) {
        next = LIST_NEXT(load, link);
        if (load->view == view && load->home == home) {
            found = load;
        } else if (!load->open_files && !is_recent(load->used)) {
            LIST_REMOVE(load, link);
            load_free(load);
        }
    }
    if (found)
        return found;
    found = calloc(1, sizeof *found);
    if (found) {
        found->view = view;
        found->home = home;
        LIST_INSERT_HEAD(&loads->loads, found, link);
    }
    return found;
}

static bool is_awaited(const Load *load, size_t shard)
{
    return shard >= load->shard_count ||
           (!load->shards[shard].counted && !is_recent(load->shards[shard].opened));
}

static bool is_midway(const Load *load)
{
    for (size_t shard = 0; load->counted && shard < load->shard_count; shard++)
        if (is_awaited(load, shard))
            return true;
    return false;
}

/* A new load shows by opening a shard again. But Megatron's ranks all open the first shard before their own,
 * so when the tracker has moved, that counts only once the old load has been made to fail. A tag that is
 * rewritten in place gives its new content to a second open, as a real folder does. */
static bool would_mix(const Load *load, const Origin *origin)
{
    bool may_restart = load->has_failed || load->tag == hash_name(origin->tag);
    return is_midway(load) && (is_awaited(load, origin->shard) || !may_restart);
}

static bool restart(Load *load, const Origin *origin, Error *error)
{
    ShardUse *shards = calloc(origin->shard_count ? origin->shard_count : 1, sizeof *shards);
    if (!shards)
        return fail(error, ENOMEM);
    free(load->shards);
    load->shards = shards;
    load->shard_count = origin->shard_count;
    load->counted = 0;
    load->has_failed = false;
    load->tag = hash_name(origin->tag);
    load->version = origin->version;
    return true;
}

/* Returns whether that completes the load. */
static bool count_shard(Load *load, size_t shard)
{
    load->counted += !load->shards[shard].counted;
    load->shards[shard] = (ShardUse){.opened = now(), .counted = true};
    load->used = now();
    load->open_files++;
    if (load->counted < load->shard_count)
        return false;
    for (; load->counted; load->counted--)
        load->shards[load->counted - 1].counted = false;
    return true;
}

static Load *join_load(Loads *loads, const Opening *shard, Error *error)
{
    const Origin *origin = shard->origin;
    Load *load = find_load(loads, hash_view(shard->view), hash_name(origin->home));
    if (!load) {
        fail(error, ENOMEM);
        return NULL;
    }
    bool is_live = load->shards && is_recent(load->used);
    bool is_same = load->tag == hash_name(origin->tag) && load->version == origin->version &&
                   load->shard_count == origin->shard_count;
    if (is_live && !is_same && would_mix(load, origin)) {
        load->has_failed = true;
        error_set(
            error, EIO,
            "%s is now from a new save, in %s/, but a load has opened other shards of the save before; "
            "start the load again (this ends within a minute), or load a finished tag from its own folder",
            shard->path, *origin->tag ? origin->tag : ".");
        return NULL;
    }
    if (!(is_live && is_same) && !restart(load, origin, error))
        return NULL;
    if (count_shard(load, origin->shard))
        forget_configs(loads, load->view, NULL, origin->tag);
    return load;
}

/* ---- Opening, reading and closing ---- */

bool loads_admit(Loads *loads, const Opening *opening, Load **load, Error *error)
{
    if (!opening->entry->rank)
        return !opening->origin->follows_newest || opening->entry->is_tracker ||
               remember_config(loads, opening, error);
    if (!check_configs(loads, opening, error))
        return false;
    pthread_mutex_lock(&loads->lock);
    *load = join_load(loads, opening, error);
    pthread_mutex_unlock(&loads->lock);
    return *load != NULL;
}

void load_note_read(Load *load)
{
    /* Readers on many cores share this word, so it is written only once a second. */
    if (load && load->used != now())
        load->used = now();
}

void load_leave(Load *load)
{
    if (load)
        load->open_files--;
}

void loads_clear(Loads *loads)
{
    for (Load *load = LIST_FIRST(&loads->loads), *next; load; load = next) {
        next = LIST_NEXT(load, link);
        load_free(load);
    }
    for (Config *config = LIST_FIRST(&loads->configs), *next; config; config = next) {
        next = LIST_NEXT(config, link);
        free(config);
    }
    LIST_INIT(&loads->loads);
    LIST_INIT(&loads->configs);
}
