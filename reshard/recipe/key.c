#include "reshard/recipe/key.h"

#include "reshard/cache/store.h"
#include "reshard/recipe/runtime.h"

typedef struct {
    Hash hash;
    Reading *reading; /* NULL for a key by identity */
    bool may_hash;
} Description;

static void hash_source_bytes(void *hash, const void *bytes, size_t size)
{
    hash_add(hash, bytes, size);
    stats.bytes_hashed += size;
}

static bool find_digest(Reading *reading, Range range, bool may_hash, Key *digest)
{
    Cache *cache = reading->runtime->cache;
    Key identity;
    if (!key_by_identity(range, "sha256", &identity))
        return false;
    if (note_read(cache, &identity, digest, sizeof *digest))
        return true;
    if (!may_hash || !cache_is_writable(cache))
        return false;
    Hash hash = hash_begin();
    bool ok = range_stream(reading, range, hash_source_bytes, &hash);
    return hash_end(&hash, digest) && ok && reading_check(reading) &&
           note_write(cache, &identity, digest, sizeof *digest);
}

static bool describe_plain(Description *description, Range range)
{
    Key digest;
    if (!find_digest(description->reading, range, description->may_hash, &digest))
        return false;
    hash_text(&description->hash, "bytes");
    hash_add(&description->hash, &digest, sizeof digest);
    return true;
}

/* Writes the tree out in brackets. Verbatim nodes leave no trace, so neither does a tensor's place in its
 * file. */
static bool describe(void *context, Range range, double share)
{
    (void)share;
    Description *description = context;
    const Kind *kind = range.of->kind;
    if (description->reading && (range.of->traits & (HAS_SOURCE | IS_COMPUTED)) == HAS_SOURCE)
        return describe_plain(description, range);
    if (kind->verbatim)
        return range_inputs(range, describe, description);

    hash_text(&description->hash, kind->name);
    hash_number(&description->hash, range.offset);
    hash_number(&description->hash, range.size);
    if (kind->describe)
        kind->describe(range, &description->hash);
    bool ok = range_inputs(range, describe, description);
    hash_text(&description->hash, ")");
    return ok;
}

static bool make_key(Description *description, Range range, const char *purpose, Key *key)
{
    hash_text(&description->hash, purpose);
    bool ok = describe(description, range, 1);
    return hash_end(&description->hash, key) && ok;
}

bool key_by_identity(Range range, const char *purpose, Key *key)
{
    return !(range.of->traits & IS_UNSETTLED) &&
           make_key(&(Description){.hash = hash_begin()}, range, purpose, key);
}

bool key_by_content(Reading *reading, Range range, bool may_hash, Key *key)
{
    return make_key(&(Description){hash_begin(), reading, may_hash}, range, "content", key);
}
