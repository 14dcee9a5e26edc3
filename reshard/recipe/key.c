#include "reshard/recipe/key.h"

#include <string.h>

#include "reshard/cache/store.h"
#include "reshard/recipe/fingerprint.h"
#include "reshard/recipe/runtime.h"

typedef struct {
    Hash hash;
    void (*describe_source)(const Source *source, Hash *hash);

    /* For a key by content, which never gets as far as a source: */
    Reading *reading;
    const char *digest_purpose;
    bool afresh;
} Description;

static void hash_source_bytes(void *hash, const void *bytes, size_t size)
{
    hash_add(hash, bytes, size);
    stats.bytes_hashed += size;
}

static bool find_digest(const Description *description, Range range, Key *digest)
{
    Reading *reading = description->reading;
    Cache *cache = reading->runtime->cache;
    Key identity;
    if (!key_by_identity(range, description->digest_purpose, &identity))
        return false;
    if (!description->afresh)
        return note_read(cache, &identity, digest, sizeof *digest);
    if (!cache_is_writable(cache))
        return false;
    Hash hash = hash_begin();
    bool ok = range_stream(reading, range, hash_source_bytes, &hash);
    return hash_end(&hash, digest) && ok && reading_check(reading) &&
           note_write(cache, &identity, digest, sizeof *digest);
}

static bool describe_plain(Description *description, Range range)
{
    Key digest;
    if (!find_digest(description, range, &digest))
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
    if (!range.size)
        return true;
    if (description->reading && (range.of->flags & (HAS_SOURCE | IS_COMPUTED)) == HAS_SOURCE)
        return describe_plain(description, range);
    if (kind->verbatim)
        return range_inputs(range, describe, description);

    hash_text(&description->hash, kind->name);
    hash_number(&description->hash, range.offset);
    hash_number(&description->hash, range.size);
    if (node_source(range.of))
        description->describe_source(node_source(range.of), &description->hash);
    else if (kind->describe)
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

/* With no proof this is the key of ckptfs 0.1.0, so its notes are found only where stat data is enough. */
static void describe_identity(const Source *source, Hash *hash)
{
    const struct stat *file = source_stat(source);
    uint64_t facts[] = {file->st_dev,         file->st_ino,          file->st_size,
                        file->st_mtim.tv_sec, file->st_mtim.tv_nsec, file->st_ctim.tv_sec,
                        file->st_ctim.tv_nsec};
    hash_add(hash, facts, sizeof facts);
    if (source_identity(source)->proof)
        hash_number(hash, source_identity(source)->proof);
}

bool key_by_identity(Range range, const char *purpose, Key *key)
{
    return !(range.of->flags & IS_UNSETTLED) &&
           make_key(&(Description){.hash = hash_begin(), .describe_source = describe_identity}, range,
                    purpose, key);
}

bool key_by_content(Reading *reading, Range range, bool afresh, Key *key)
{
    Description description = {
        .hash = hash_begin(), .reading = reading, .digest_purpose = "digest", .afresh = afresh};
    return make_key(&description, range, "result", key);
}

bool key_by_former_notes(Reading *reading, Range range, Key *key)
{
    Description description = {.hash = hash_begin(), .reading = reading, .digest_purpose = "sha256"};
    return make_key(&description, range, "content", key);
}

static void describe_fingerprint(const Source *source, Hash *hash)
{
    hash_number(hash, source_fingerprint(source));
}

uint64_t recipe_fingerprint(const Recipe *recipe)
{
    Description description = {.hash = hash_begin(), .describe_source = describe_fingerprint};
    Key key;
    if (!make_key(&description, range_all(recipe), "fingerprint", &key))
        refuse_out_of_memory();
    uint64_t fingerprint;
    memcpy(&fingerprint, key.bytes, sizeof fingerprint);
    return fingerprint;
}
