/* cJSON parses the structure and the strings. It keeps no positions, and turns every number into a double, so
 * a first pass notes where each token starts and blanks the numbers out. The tree's nodes then come in the
 * order of the tokens.
 */
#include <cJSON.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "reshard/format/limits.h"
#include "reshard/format/text/json.h"
#include "reshard/format/utf8.h"

/* The start of a key or a value. */
typedef struct {
    uint32_t offset;
    uint32_t line;
} Token;

typedef struct {
    Arena *arena;
    Arena *scratch;
    const char *name;
    const char *text; /* ends in a NUL */
    size_t size;
    VECTOR(Token) tokens;
    size_t next_token;
} Reader;

static const char DIGITS[] = "0123456789";
static const char BLANKS[] = " \t\r\n";
static const char SEPARATORS[] = " \t\r\n,:]}";

_Noreturn static void refuse_at(const Reader *reader, size_t offset, const char *cause)
{
    size_t line = 1, line_start = 0;
    for (size_t i = 0; i < offset; i++) {
        if (reader->text[i] == '\n') {
            line++;
            line_start = i + 1;
        }
    }
    refuse("%s:%zu:%zu: not valid JSON: %s", reader->name, line, offset - line_start + 1, cause);
}

/* The length of the number that starts `text`, or 0. */
static size_t number_length(const char *text)
{
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (!strncmp(text, words[i], strlen(words[i])))
            return strlen(words[i]);

    const char *end = text + (*text == '-');
    size_t digits = *end == '0' ? 1 : strspn(end, DIGITS);
    if (!digits)
        return 0;
    end += digits;
    if (*end == '.' && strspn(end + 1, DIGITS))
        end += 1 + strspn(end + 1, DIGITS);
    if (*end == 'e' || *end == 'E') {
        const char *exponent = end + 1 + (end[1] == '+' || end[1] == '-');
        if (strspn(exponent, DIGITS))
            end = exponent + strspn(exponent, DIGITS);
    }
    return (size_t)(end - text);
}

static size_t string_length(const Reader *reader, size_t start)
{
    const char *text = reader->text;
    for (size_t i = start + 1; i < reader->size; i++) {
        if (text[i] == '"')
            return i + 1 - start;
        if ((uint8_t)text[i] < ' ')
            refuse_at(reader, i, "a string holds a line break or a control character");
        if (text[i] != '\\')
            continue;
        i++;
        if (text[i] == 'u' && strspn(text + i + 1, "0123456789abcdefABCDEF") < 4)
            refuse_at(reader, i, "\\u needs four hexadecimal digits");
        if (!strncmp(text + i, "u0000", strlen("u0000")))
            refuse_at(reader, i, "a string holds a NUL");
    }
    refuse_at(reader, start, "a string is never closed");
}

/* Returns the token's length, having turned it into a 0 in `blanked` if it is a number. */
static size_t scan_token(const Reader *reader, size_t offset, char *blanked)
{
    const char *start = reader->text + offset;
    if (*start == '"')
        return string_length(reader, offset);
    if (*start == '[' || *start == '{')
        return 1;
    size_t length = number_length(start);
    if (length > MAX_JSON_DIGITS)
        refuse_at(reader, offset, "a number has too many digits");
    if (length && !strchr(SEPARATORS, start[length]))
        refuse_at(reader, offset + length, "a number is misspelled");
    if (length) {
        memset(blanked + offset, ' ', length);
        blanked[offset] = '0';
        return length;
    }
    length = strspn(start, "aeflnrstu"); /* true, false, null */
    if (!length && (*start == '/' || *start == '#'))
        refuse_at(reader, offset, "JSON has no comments");
    if (!length)
        refuse_at(reader, offset, "unexpected character");
    return length;
}

static char *scan(Reader *reader)
{
    char *blanked = arena_copy(reader->scratch, reader->text, reader->size);
    uint32_t line = 1;
    int depth = 0;
    for (size_t offset = 0; offset < reader->size;) {
        char next = reader->text[offset];
        line += next == '\n';
        depth += (next == '[' || next == '{') - (next == ']' || next == '}');
        if (depth > MAX_JSON_NESTING)
            refuse_at(reader, offset, "it is nested too deeply");
        if (next == ',' &&
            strspn(reader->text + offset + 1 + strspn(reader->text + offset + 1, BLANKS), "]}"))
            refuse_at(reader, offset, "a comma follows the last item");
        if (next && strchr(SEPARATORS, next)) {
            offset++;
            continue;
        }
        if (reader->tokens.count == MAX_OBJECTS)
            refuse("%s holds more than %d values, which is the limit", reader->name, MAX_OBJECTS);
        PUSH(reader->scratch, reader->tokens, (Token){(uint32_t)offset, line});
        offset += scan_token(reader, offset, blanked);
    }
    return blanked;
}

static void delete_tree(void *tree)
{
    cJSON_Delete(tree);
}

static const cJSON *parse(Reader *reader)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* cJSON notes each outcome in a global */
    const char *blanked = scan(reader);
    const char *end = blanked;
    pthread_mutex_lock(&lock);
    errno = 0;
    cJSON *tree = cJSON_ParseWithLengthOpts(blanked, reader->size + 1, &end, true);
    int cause = errno;
    pthread_mutex_unlock(&lock);
    if (tree) {
        arena_defer(reader->scratch, delete_tree, tree);
        return tree;
    }
    errno = cause;
    if (cause == ENOMEM)
        refuse_errno("cannot parse %s", reader->name);
    size_t offset = (size_t)(end - blanked);
    refuse_at(reader, offset, offset < reader->size ? "unexpected text" : "it ends too early");
}

static Object *read_big_integer(Arena *arena, const char *text, size_t length)
{
    uint8_t bytes[MAX_JSON_DIGITS / 2 + 2] = {0};
    size_t size = length / 2 + 2;
    int sign = *text == '-' ? -1 : 1;
    for (size_t i = sign < 0; i < length; i++) {
        int carry = sign * (text[i] - '0');
        for (size_t place = 0; place < size; place++) {
            carry += 10 * bytes[place];
            bytes[place] = (uint8_t)carry;
            carry = (carry - bytes[place]) / 256;
        }
    }
    while (bytes[size - 1] == (bytes[size - 2] & 0x80 ? 0xff : 0))
        size--;
    return object_bytes(arena, OBJECT_BIG_INT, bytes, size);
}

static Object *read_number(Arena *arena, const char *text)
{
    size_t length = number_length(text);
    char *end;
    errno = 0;
    int64_t integer = strtoll(text, &end, 10);
    if (end != text + length)
        return object_float(arena, strtod(text, NULL));
    return errno ? read_big_integer(arena, text, length) : object_int(arena, integer);
}

static Object *new_value(const Reader *reader, const cJSON *node, Token token)
{
    if (cJSON_IsNumber(node))
        return read_number(reader->arena, reader->text + token.offset);
    if (cJSON_IsString(node))
        return object_string(reader->arena, node->valuestring);
    if (cJSON_IsBool(node))
        return object_bool(reader->arena, cJSON_IsTrue(node));
    if (cJSON_IsNull(node))
        return object_none(reader->arena);
    return object_container(reader->arena, cJSON_IsArray(node) ? OBJECT_LIST : OBJECT_DICT);
}

static Object *locate(Object *object, Token token)
{
    object->line = token.line;
    return object;
}

static Token next_token(Reader *reader)
{
    if (reader->next_token >= reader->tokens.count)
        refuse_at(reader, reader->size, "unexpected text");
    return reader->tokens.items[reader->next_token++];
}

static Object *convert(Reader *reader, const cJSON *node)
{
    Token token = next_token(reader);
    Object *object = locate(new_value(reader, node, token), token);
    if (object->kind == OBJECT_LIST && node->child)
        RESERVE(reader->arena, object->items, (size_t)cJSON_GetArraySize(node));
    else if (node->child)
        RESERVE(reader->arena, object->members, (size_t)cJSON_GetArraySize(node));
    for (const cJSON *child = node->child; child; child = child->next) {
        if (object->kind == OBJECT_LIST) {
            object_append(reader->arena, object, convert(reader, child));
            continue;
        }
        Object *key = locate(object_string(reader->arena, child->string), next_token(reader));
        object_put(reader->arena, object, key, convert(reader, child));
    }
    return object;
}

Object *json_read(Arena *arena, const char *text, size_t size, const char *name)
{
    if (size > MAX_JSON_BYTES)
        refuse("%s holds %zu bytes of JSON; the limit is %d", name, size, MAX_JSON_BYTES);
    utf8_refuse_wide(text, size, name);
    size_t mark = utf8_mark_length(text, size);
    text += mark;
    size -= mark;
    Reader reader = {.arena = arena, .scratch = arena_child(arena), .name = name, .size = size};
    reader.text = arena_copy(reader.scratch, text, size);
    Object *root = convert(&reader, parse(&reader));
    arena_clear(reader.scratch);
    return root;
}
