/* Only finds where items end. What lies between those places is left to json_read(). */
#include "reshard/format/text/json.h"

enum { SLICE_BYTES = 128 << 10 };

static const char BLANKS[] = " \t\r\n";

static const char *skip_blanks(const char *at, const char *end)
{
    while (at < end && *at && strchr(BLANKS, *at))
        at++;
    return at;
}

/* The first comma or closing bracket that is in no string and no further brackets; or `end`. */
static const char *item_end(const char *at, const char *end)
{
    for (size_t depth = 0; at < end; at++) {
        if (*at == '"') {
            while (++at < end && *at != '"')
                at += *at == '\\' && at + 1 < end;
            if (at == end)
                break;
        } else if (*at == '[' || *at == '{') {
            depth++;
        } else if ((*at == ',' && !depth) || ((*at == ']' || *at == '}') && !depth--)) {
            break;
        }
    }
    return at;
}

/* A member's value, from bracket to bracket. The last of duplicate keys counts. */
static JsonText find_container(JsonText object, const char *key)
{
    const char *end = object.text + object.size;
    size_t length = strlen(key);
    JsonText found = {object.text, 0};
    const char *at = memchr(object.text, '{', object.size);
    for (bool goes_on = at; goes_on;) {
        const char *start = skip_blanks(at + 1, end);
        at = item_end(start, end);
        goes_on = at < end && *at == ',';
        if (at == end || (size_t)(at - start) < length + 2 || *start != '"' ||
            strncmp(start + 1, key, length) != 0 || start[length + 1] != '"')
            continue;
        const char *colon = skip_blanks(start + length + 2, at);
        const char *first = colon < at && *colon == ':' ? skip_blanks(colon + 1, at) : at;
        const char *last = at - 1;
        while (last > first && strchr(BLANKS, *last))
            last--;
        bool is_container =
            last > first && ((*first == '{' && *last == '}') || (*first == '[' && *last == ']'));
        found = (JsonText){first, is_container ? (size_t)(last - first) + 1 : 0};
    }
    return found;
}

JsonText json_take_out(Arena *arena, JsonText *document, const char *outer, const char *key)
{
    JsonText part = find_container(find_container(*document, outer), key);
    if (!part.size)
        return part;
    const char *last = part.text + part.size - 1;
    Buffer rest = {0};
    buffer_append(arena, &rest, document->text, (size_t)(part.text - document->text) + 1);
    for (const char *at = part.text; (at = memchr(at, '\n', (size_t)(last - at))); at++)
        buffer_append(arena, &rest, "\n", 1);
    buffer_append(arena, &rest, last, (size_t)(document->text + document->size - last));
    *document = (JsonText){rest.items, rest.count};
    return part;
}

void json_read_slices(Arena *arena, JsonText container, const char *name,
                      void (*take)(void *context, const Object *slice), void *context)
{
    Arena *scratch = arena_child(arena);
    for (size_t start = 0, stop; start + 1 < container.size; start = stop) {
        const char *last = container.text + container.size - 1;
        const char *at = container.text + start;
        do
            at = item_end(at + 1, last);
        while (at < last && (*at != ',' || at - container.text < (ptrdiff_t)(start + SLICE_BYTES) ||
                             skip_blanks(at + 1, last) == last));
        stop = (size_t)(at - container.text);
        char *slice = arena_copy(scratch, container.text + start, stop - start + 1);
        slice[0] = *container.text;
        slice[stop - start] = *last;
        take(context,
             json_read(scratch, slice, stop - start + 1,
                       start ? arena_printf(scratch, "%s (from byte %zu of a long list)", name, start)
                             : name));
        arena_clear(scratch);
    }
}
