#include "reshard/base/memo.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <time.h>

#include "reshard/base/map.h"

enum {
    BUCKETS = 4096,
    UNUSED_BYTES = 32 << 20, /* or twice the largest item, which is the dearest to make again */
    FILE_BYTES = 32 << 20,   /* for laid-out files, however large their scan is */
    IDLE_ITEMS = 2048,
    IDLE_FLOOR = 4,   /* so many are kept beyond UNUSED_BYTES */
    IDLE_SECONDS = 60 /* an idle scan may be all that keeps deleted shards on the disk */
};

struct Item {
    Memo *memo;
    Item *parent;
    Arena *arena;
    void *value;  /* NULL while it is being made */
    size_t holds; /* by callers, and by children */
    size_t users; /* callers, and children that have users */
    bool listed;
    size_t bytes;
    time_t used; /* when it, or an item below it, was last released */
    LIST_ENTRY(Item) in_bucket;
    TAILQ_ENTRY(Item) in_queue;
    char key[];
};

TAILQ_HEAD(Queue, Item);

struct Memo {
    pthread_mutex_t lock;
    pthread_cond_t made;
    LIST_HEAD(Bucket, Item) buckets[BUCKETS];
    struct Queue idle; /* oldest first */
    size_t idle_count;
    size_t unused_bytes; /* of idle items, and of the parents that only they hold */
    size_t file_bytes;   /* of idle files */
    size_t largest;
    bool hold_files;
    bool closing;
};

static time_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return time.tv_sec;
}

/* ---- Under the lock ---- */

static bool is_findable(const Item *item)
{
    return !item || (item->listed && is_findable(item->parent));
}

static void unlist(Item *item)
{
    if (item->listed)
        LIST_REMOVE(item, in_bucket);
    item->listed = false;
}

/* 0 for a scan or a plan. */
static size_t bytes_of_file(const Item *item)
{
    return item->parent && item->parent->parent ? item->bytes : 0;
}

static void leave_idle(Memo *memo, Item *item)
{
    TAILQ_REMOVE(&memo->idle, item, in_queue);
    memo->idle_count--;
    memo->file_bytes -= bytes_of_file(item);
}

static void add_user(Memo *memo, Item *item)
{
    for (; item && item->users++ == 0; item = item->parent)
        memo->unused_bytes -= item->bytes;
}

static void remove_user(Memo *memo, Item *item)
{
    for (; item && --item->users == 0; item = item->parent)
        memo->unused_bytes += item->bytes;
}

static bool has_expired(const Item *item)
{
    return item->memo->hold_files && now() - item->used >= IDLE_SECONDS;
}

/* Lets go of one hold. An item that this leaves useless joins `doomed`. */
static void let_go(Memo *memo, Item *item, struct Queue *doomed)
{
    if (--item->holds)
        return;
    if (!is_findable(item)) {
        unlist(item);
        memo->unused_bytes -= item->bytes;
        TAILQ_INSERT_TAIL(doomed, item, in_queue);
        return;
    }
    /* A parent that only an expired child was holding goes with it. */
    if (has_expired(item))
        TAILQ_INSERT_HEAD(&memo->idle, item, in_queue);
    else
        TAILQ_INSERT_TAIL(&memo->idle, item, in_queue);
    memo->idle_count++;
    memo->file_bytes += bytes_of_file(item);
}

static void evict(Memo *memo, Item *item, struct Queue *doomed)
{
    leave_idle(memo, item);
    unlist(item);
    item->holds = 1;
    let_go(memo, item, doomed);
}

/* NULL if all idle items may stay. */
static Item *next_to_go(const Memo *memo)
{
    Item *item = TAILQ_FIRST(&memo->idle);
    bool heavy = memo->unused_bytes > MAX(UNUSED_BYTES, 2 * memo->largest);
    bool over = heavy ? memo->idle_count > IDLE_FLOOR : memo->hold_files && memo->idle_count > IDLE_ITEMS;
    if (!item || over || memo->closing || has_expired(item))
        return item;
    if (memo->file_bytes <= FILE_BYTES)
        return NULL;
    while (!bytes_of_file(item))
        item = TAILQ_NEXT(item, in_queue);
    /* The last one stays, since a file is opened right after it is looked up. */
    return item->bytes < memo->file_bytes ? item : NULL;
}

static Item *next_doomed(Memo *memo, struct Queue *doomed)
{
    Item *item = TAILQ_EMPTY(doomed) ? next_to_go(memo) : NULL;
    if (item)
        evict(memo, item, doomed);
    item = TAILQ_FIRST(doomed);
    if (item)
        TAILQ_REMOVE(doomed, item, in_queue);
    return item;
}

/* ---- Taking the lock ---- */

/* Frees the doomed, and what the memo has no room for. An item holds its parent until its arena is gone. */
static void unlock_and_free(Memo *memo, struct Queue *doomed)
{
    for (Item *item; (item = next_doomed(memo, doomed));) {
        Item *parent = item->parent;
        pthread_mutex_unlock(&memo->lock);
        arena_free(item->arena);
        free(item);
        pthread_mutex_lock(&memo->lock);
        if (parent)
            let_go(memo, parent, doomed);
    }
    pthread_mutex_unlock(&memo->lock);
}

bool item_is_forgotten(const Item *item)
{
    pthread_mutex_lock(&item->memo->lock);
    bool is_forgotten = !is_findable(item);
    pthread_mutex_unlock(&item->memo->lock);
    return is_forgotten;
}

void item_retain(Item *item)
{
    pthread_mutex_lock(&item->memo->lock);
    item->holds++;
    item->users++;
    pthread_mutex_unlock(&item->memo->lock);
}

void item_release(Item *item)
{
    Memo *memo = item->memo;
    struct Queue doomed = TAILQ_HEAD_INITIALIZER(doomed);
    pthread_mutex_lock(&memo->lock);
    for (Item *each = item; each; each = each->parent)
        each->used = now();
    remove_user(memo, item);
    let_go(memo, item, &doomed);
    unlock_and_free(memo, &doomed);
}

void item_forget(Item *item)
{
    Memo *memo = item->memo;
    struct Queue doomed = TAILQ_HEAD_INITIALIZER(doomed);
    pthread_mutex_lock(&memo->lock);
    unlist(item);
    bool may_have_children = item->holds > 1;
    for (Item *idle = TAILQ_FIRST(&memo->idle), *next; may_have_children && idle; idle = next) {
        next = TAILQ_NEXT(idle, in_queue);
        if (!is_findable(idle))
            evict(memo, idle, &doomed);
    }
    pthread_cond_broadcast(&memo->made);
    unlock_and_free(memo, &doomed);
}

static struct Bucket *bucket_of(Memo *memo, const Item *parent, const char *key)
{
    return &memo->buckets[(hash_bytes(key, strlen(key)) + (uintptr_t)parent / 16) % BUCKETS];
}

/* Returns the item, held, or NULL. Waits for one that is being made. */
static Item *find(Memo *memo, const Item *parent, const char *key)
{
    struct Bucket *bucket = bucket_of(memo, parent, key);
    for (Item *item = LIST_FIRST(bucket); item;) {
        if (item->parent != parent || strcmp(item->key, key) != 0) {
            item = LIST_NEXT(item, in_bucket);
        } else if (!item->value) {
            pthread_cond_wait(&memo->made, &memo->lock);
            item = LIST_FIRST(bucket);
        } else {
            if (item->holds++ == 0)
                leave_idle(memo, item);
            return item;
        }
    }
    return NULL;
}

/* An item without a value is the caller's to make. NULL when memory is short. */
static Item *find_or_list(Memo *memo, Item *parent, const char *key)
{
    Item *item = key ? find(memo, parent, key) : NULL;
    if (item)
        return item;
    size_t size = key ? strlen(key) : 0;
    item = calloc(1, sizeof *item + size + 1);
    if (!item)
        return NULL;
    *item = (Item){.memo = memo, .parent = parent, .holds = 1, .listed = key != NULL};
    if (key) {
        memcpy(item->key, key, size + 1);
        struct Bucket *bucket = bucket_of(memo, parent, key);
        LIST_INSERT_HEAD(bucket, item, in_bucket);
    }
    if (parent)
        parent->holds++;
    return item;
}

typedef struct {
    Item *item;
    void *(*make)(Arena *arena, void *context);
    void *context;
    void *value;
} Making;

static void make_value(void *argument)
{
    Making *making = argument;
    making->item->arena = arena_new();
    if (!making->item->arena)
        refuse_out_of_memory();
    making->value = making->make(making->item->arena, making->context);
}

static void release_item(void *item)
{
    item_release(item);
}

Item *memo_get(Memo *memo, Arena *holder, Item *parent, const char *key,
               void *(*make)(Arena *arena, void *context), void *context)
{
    pthread_mutex_lock(&memo->lock);
    Item *item = find_or_list(memo, parent, key);
    add_user(memo, item);
    pthread_mutex_unlock(&memo->lock);
    if (!item)
        refuse_out_of_memory();

    if (!item->value) {
        Making making = {item, make, context, NULL};
        Error error;
        if (!attempt(make_value, &making, &error)) {
            item_forget(item);
            item_release(item);
            refuse_with(&error);
        }
        pthread_mutex_lock(&memo->lock);
        item->value = making.value;
        item->bytes = arena_size(item->arena);
        memo->largest = MAX(memo->largest, item->bytes);
        pthread_cond_broadcast(&memo->made);
        pthread_mutex_unlock(&memo->lock);
    }
    arena_defer(holder, release_item, item);
    return item;
}

Item *memo_find(Memo *memo, Arena *holder, const char *key)
{
    pthread_mutex_lock(&memo->lock);
    Item *item = find(memo, NULL, key);
    add_user(memo, item);
    pthread_mutex_unlock(&memo->lock);
    if (item)
        arena_defer(holder, release_item, item);
    return item;
}

void *item_value(const Item *item)
{
    return item->value;
}

Memo *item_memo(const Item *item)
{
    return item->memo;
}

Item *item_parent(const Item *item)
{
    return item->parent;
}

void memo_tidy(Memo *memo)
{
    struct Queue doomed = TAILQ_HEAD_INITIALIZER(doomed);
    pthread_mutex_lock(&memo->lock);
    unlock_and_free(memo, &doomed);
}

static void close_memo(void *argument)
{
    Memo *memo = argument;
    memo->closing = true;
    memo_tidy(memo);
}

Memo *memo_new(Arena *arena, bool hold_files)
{
    Memo *memo = NEW(arena, Memo);
    memo->hold_files = hold_files;
    pthread_mutex_init(&memo->lock, NULL);
    pthread_cond_init(&memo->made, NULL);
    TAILQ_INIT(&memo->idle);
    arena_defer(arena, close_memo, memo);
    return memo;
}
