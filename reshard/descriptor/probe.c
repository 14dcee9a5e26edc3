#include "reshard/descriptor/probe.h"

#include <ctype.h>
#include <errno.h>
#include <strings.h>
#include <unistd.h>

#include "reshard/base/pattern.h"
#include "reshard/format/text/json.h"

/* Larger JSON files are nearly all tokenizers and logs. */
enum { SMALL_FILE = 64 << 10, END_BYTES = 16 << 10, MAX_DESCRIPTOR_SIZE = 16 << 20 };

static const char *const types[] = {"Megatron", "bloom", "ds_model"};

bool is_descriptor_name(const char *name)
{
    return pattern_match("(ds_|)checkpoint(s|).json", name, NULL) ||
           pattern_match("ds_(inference|model)_config.json", name, NULL);
}

const char *descriptor_first_listed(const Object *json)
{
    const Object *list = object_get(json, "checkpoints");
    return object_text(object_at(object_is_mapping(list) ? object_get(list, "tp") : list, 0));
}

bool descriptor_has_type(const Object *json, const char *type)
{
    const char *own = object_text(object_get(json, "type"));
    return own && !strcasecmp(own, type);
}

/* ---- Keys in a text that may not be JSON ---- */

typedef struct {
    bool known_type, any_type, list, version, size;
} Signs;

/* Whether `key` has a value that starts with `start`, in whatever quotes. */
static bool has_key(const char *text, const char *key, const char *start)
{
    for (const char *found = text; (found = strstr(found, key)); found++) {
        if (found > text && (isalnum((uint8_t)found[-1]) || found[-1] == '_'))
            continue;
        const char *rest = found + strlen(key);
        while (*rest && !isalnum((uint8_t)*rest) && !strchr("_[{,", *rest))
            rest++;
        bool is_key = memchr(found, ':', (size_t)(rest - found));
        if (is_key && !strncasecmp(rest, start, strlen(start)))
            return true;
    }
    return false;
}

/* With its zero bytes left out, UTF-16 shows the same keys. */
static Signs find_signs(Arena *arena, const char *bytes, size_t size)
{
    char *text = NEW_ARRAY(arena, char, size + 1);
    for (size_t from = 0, to = 0; from < size; from++)
        if (bytes[from])
            text[to++] = bytes[from];
    Signs signs = {.any_type = has_key(text, "type", ""),
                   .list = has_key(text, "checkpoints", "[") || has_key(text, "checkpoints", "{"),
                   .version = has_key(text, "version", ""),
                   .size = has_key(text, "mp_size", "")};
    for (size_t i = 0; signs.any_type && i < COUNT_OF(types); i++)
        signs.known_type |= has_key(text, "type", types[i]);
    return signs;
}

static bool ends_have_signs(Arena *arena, const Recipe *file)
{
    char *ends = NEW_ARRAY(arena, char, 2 * (size_t)END_BYTES);
    recipe_fetch(file, 0, END_BYTES, ends);
    recipe_fetch(file, recipe_size(file) - END_BYTES, END_BYTES, ends + END_BYTES);
    Signs signs = find_signs(arena, ends, 2 * (size_t)END_BYTES);
    return signs.list || signs.known_type;
}

/* ---- A file ---- */

typedef struct {
    Arena *arena;
    const char *name;
    const char *text;
    size_t size;
    const Object *json;
} Candidate;

static void parse_candidate(void *argument)
{
    Candidate *candidate = argument;
    candidate->json = json_read(candidate->arena, candidate->text, candidate->size, candidate->name);
}

static Probe judge_json(const Candidate *candidate)
{
    const Object *json = candidate->json;
    bool has_known_type = false;
    for (size_t i = 0; i < COUNT_OF(types); i++)
        has_known_type |= descriptor_has_type(json, types[i]);
    bool lists = descriptor_first_listed(json);
    if (lists && (object_text(object_get(json, "type")) || object_get(json, "mp_size")))
        return (Probe){PROBE_DESCRIPTOR, .json = json};
    if (!object_get(json, "version") || !(lists || has_known_type))
        return (Probe){PROBE_OTHER};
    return (Probe){PROBE_DAMAGED,
                   .problem = arena_printf(candidate->arena, "%s has no %s", candidate->name,
                                           lists ? "\"type\"" : "list of files under \"checkpoints\"")};
}

static Probe judge_text(Candidate *candidate)
{
    Signs signs = find_signs(candidate->arena, candidate->text, candidate->size);
    bool is_named = is_descriptor_name(path_base(candidate->name));
    if (!signs.list && !signs.known_type && !is_named)
        return (Probe){PROBE_OTHER};
    Error error;
    if (attempt_nested(parse_candidate, candidate, &error))
        return judge_json(candidate);
    bool has_keys = signs.known_type || (signs.list && (signs.any_type || signs.version || signs.size));
    ProbeKind kind = has_keys || (signs.list && is_named) ? PROBE_DAMAGED
                     : is_named                           ? PROBE_UNKNOWN
                                                          : PROBE_OTHER;
    return (Probe){kind, .problem = arena_strdup(candidate->arena, error.message),
                   .has_version = signs.list && signs.any_type && signs.version};
}

Probe descriptor_probe(Arena *arena, const Site *site, const char *base, const char *file, const char *name)
{
    Resolved resolved;
    if (!pattern_match("*.json", file, NULL) || !site_resolve(arena, site, base, file, &resolved) ||
        !S_ISREG(resolved.stat.st_mode))
        return (Probe){PROBE_OTHER};
    if (access(resolved.path, R_OK) && errno == EACCES)
        return (Probe){PROBE_UNKNOWN,
                       .problem = arena_printf(arena, "cannot read %s: %s", name, strerror(EACCES))};

    const Recipe *bytes = recipe_source(arena, source_open(arena, resolved.path, name));
    if (recipe_size(bytes) > SMALL_FILE && !is_descriptor_name(path_base(file)) &&
        !ends_have_signs(arena, bytes))
        return (Probe){PROBE_OTHER};
    if (recipe_size(bytes) > MAX_DESCRIPTOR_SIZE)
        return (Probe){ends_have_signs(arena, bytes) ? PROBE_DAMAGED : PROBE_UNKNOWN,
                       .problem = arena_printf(arena, "%s is too large to read; the limit is %d MiB", name,
                                               MAX_DESCRIPTOR_SIZE >> 20)};
    return judge_text(&(Candidate){arena, name, recipe_load(arena, bytes), recipe_size(bytes), NULL});
}
