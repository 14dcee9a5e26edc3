/* Writes JSON as Python does, so that a rewritten config differs from its source only where it has to. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "reshard/format/limits.h"
#include "reshard/format/text/json.h"
#include "reshard/format/utf8.h"

typedef struct {
    Arena *arena;
    Buffer out;
    bool indent;
} Writer;

static void write_text(Writer *writer, const char *text)
{
    buffer_append(writer->arena, &writer->out, text, strlen(text));
}

static void write_string(Writer *writer, const Object *string)
{
    static const char escaped[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    write_text(writer, "\"");
    for (const char *next = string->bytes; next < string->bytes + string->size;) {
        uint8_t byte = (uint8_t)*next;
        size_t length = utf8_length(next);
        const char *escape = byte ? strchr(escaped, byte) : NULL;
        if (!length)
            write_text(writer, "\xef\xbf\xbd"); /* the replacement character */
        else if (escape)
            buffer_printf(writer->arena, &writer->out, "\\%c", letters[escape - escaped]);
        else if (byte < ' ' || byte == 0x7f)
            buffer_printf(writer->arena, &writer->out, "\\u%04x", byte);
        else if (byte == 0xc2 && (uint8_t)next[1] < 0xa0) /* controls too, to a terminal */
            buffer_printf(writer->arena, &writer->out, "\\u%04x", (uint8_t)next[1]);
        else
            buffer_append(writer->arena, &writer->out, next, length);
        next += length ? length : 1;
    }
    write_text(writer, "\"");
}

static void write_float(Writer *writer, double value)
{
    if (!isfinite(value)) {
        write_text(writer, isnan(value) ? "NaN" : value < 0 ? "-Infinity" : "Infinity");
        return;
    }
    char text[32];
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (strtod(text, NULL) == value)
            break;
    }
    write_text(writer, text);
    if (!strpbrk(text, ".e"))
        write_text(writer, ".0");
}

static void write_big_integer(Writer *writer, const Object *number)
{
    uint8_t digits[2 * MAX_JSON_DIGITS] = {0}; /* of the magnitude, lowest first */
    size_t count = 1;
    if (number->size > MAX_JSON_DIGITS / 2)
        refuse("an integer of %zu bytes is too long for JSON", number->size);
    /* The magnitude of a negative number is its complement plus one. */
    bool negative = (uint8_t)number->bytes[number->size - 1] & 0x80;
    for (size_t i = number->size; i--;) {
        unsigned carry = (uint8_t)number->bytes[i];
        if (negative)
            carry = 0xff - carry + (i == 0);
        for (size_t place = 0; place < count || carry; place++) {
            carry += 256U * digits[place];
            digits[place] = (uint8_t)(carry % 10);
            carry /= 10;
            count += place == count;
        }
    }
    write_text(writer, negative ? "-" : "");
    while (count--)
        buffer_printf(writer->arena, &writer->out, "%d", digits[count]);
}

static void write_key(Writer *writer, const Object *key)
{
    if (object_text(key))
        write_string(writer, key);
    else if (key->kind == OBJECT_INT)
        buffer_printf(writer->arena, &writer->out, "\"%" PRId64 "\"", key->integer);
    else
        refuse("JSON cannot hold a key that is neither a string nor an integer");
    write_text(writer, writer->indent ? ": " : ":");
}

static void start_line(Writer *writer, int depth)
{
    if (writer->indent)
        buffer_printf(writer->arena, &writer->out, "\n%*s", 2 * depth, "");
}

static void write_value(Writer *writer, const Object *object, int depth);

static void write_container(Writer *writer, const Object *object, int depth)
{
    if (depth == MAX_JSON_NESTING)
        refuse("JSON cannot hold an object that contains itself, or is over %d levels deep",
               MAX_JSON_NESTING);
    bool mapping = object_is_mapping(object);
    size_t count = mapping ? object->members.count : object->items.count;
    write_text(writer, mapping ? "{" : "[");
    for (size_t i = 0; i < count; i++) {
        write_text(writer, i ? "," : "");
        start_line(writer, depth + 1);
        if (mapping)
            write_key(writer, object->members.items[i].key);
        write_value(writer, mapping ? object->members.items[i].value : object->items.items[i], depth + 1);
    }
    if (count)
        start_line(writer, depth);
    write_text(writer, mapping ? "}" : "]");
}

static void write_value(Writer *writer, const Object *object, int depth)
{
    if (writer->out.count > MAX_JSON_BYTES)
        refuse("a JSON document would be longer than the limit of %d bytes", MAX_JSON_BYTES);
    if (object_is_none(object))
        write_text(writer, "null");
    else if (object->kind == OBJECT_BOOL)
        write_text(writer, object->integer ? "true" : "false");
    else if (object->kind == OBJECT_INT)
        buffer_printf(writer->arena, &writer->out, "%" PRId64, object->integer);
    else if (object->kind == OBJECT_BIG_INT)
        write_big_integer(writer, object);
    else if (object->kind == OBJECT_FLOAT)
        write_float(writer, object->real);
    else if (object_text(object))
        write_string(writer, object);
    else if (object_is_mapping(object) || object_is_sequence(object))
        write_container(writer, object, depth);
    else
        refuse("JSON cannot hold a tensor, bytes, a set or an instance of a Python class");
}

const char *json_write(Arena *arena, const Object *root)
{
    Writer writer = {.arena = arena, .indent = true};
    write_value(&writer, root, 0);
    write_text(&writer, "\n");
    return writer.out.items;
}

const char *json_write_compact(Arena *arena, const Object *root)
{
    Writer writer = {.arena = arena};
    write_value(&writer, root, 0);
    return writer.out.items;
}
