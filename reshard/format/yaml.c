#include "reshard/format/yaml.h"

#include <stdlib.h>
#include <strings.h>
#include <yaml.h>

/* libyaml's time is quadratic in the depth. */
enum { MAX_DEPTH = 64, MAX_DIGITS = 18 };

static const char BYTE_ORDER_MARK[] = "\xef\xbb\xbf";

typedef struct {
    yaml_parser_t parser;
    yaml_event_t event;
    const char *name;
    const char *text;
    size_t size;
    size_t characters, bytes; /* one place in the text, counted both ways */
} Parser;

static void close_parser(void *argument)
{
    Parser *parser = argument;
    yaml_event_delete(&parser->event);
    yaml_parser_delete(&parser->parser);
}

static const yaml_event_t *next_event(Parser *parser)
{
    yaml_event_delete(&parser->event);
    if (yaml_parser_parse(&parser->parser, &parser->event))
        return &parser->event;
    if (parser->parser.error == YAML_MEMORY_ERROR)
        refuse_out_of_memory();
    refuse("%s:%zu:%zu: this is not YAML: %s", parser->name, parser->parser.problem_mark.line + 1,
           parser->parser.problem_mark.column + 1, parser->parser.problem);
}

/* Marks count characters. They are asked for in order. */
static size_t offset_of(Parser *parser, yaml_mark_t mark)
{
    for (; parser->characters < mark.index && parser->bytes < parser->size; parser->characters++)
        do
            parser->bytes++;
        while (parser->bytes < parser->size && (parser->text[parser->bytes] & 0xc0) == 0x80);
    return parser->bytes;
}

static bool is_one_of(const char *text, const char *first, const char *second, const char *third)
{
    return !strcasecmp(text, first) || !strcasecmp(text, second) || !strcasecmp(text, third);
}

static Object *scalar_value(Arena *arena, const yaml_event_t *event)
{
    const char *text = (const char *)event->data.scalar.value;
    size_t digits = strspn(text, "0123456789");
    if (event->data.scalar.style != YAML_PLAIN_SCALAR_STYLE)
        return object_string(arena, text);
    if (digits && digits <= MAX_DIGITS && !text[digits])
        return object_int(arena, strtoll(text, NULL, 0));
    char *end;
    double real = strtod(text, &end);
    if (*text && !*end && !text[strspn(text, "0123456789+-.eE")])
        return object_float(arena, real);
    if (is_one_of(text, "true", "yes", "on"))
        return object_bool(arena, true);
    if (is_one_of(text, "false", "no", "off"))
        return object_bool(arena, false);
    return is_one_of(text, "null", "~", "") ? object_none(arena) : object_string(arena, text);
}

/* Reads on to the end of the node that the current event starts. */
static void skip_node(Parser *parser)
{
    for (int depth = 0;; next_event(parser)) {
        yaml_event_type_t type = parser->event.type;
        depth += type == YAML_MAPPING_START_EVENT || type == YAML_SEQUENCE_START_EVENT;
        depth -= type == YAML_MAPPING_END_EVENT || type == YAML_SEQUENCE_END_EVENT;
        if (depth > MAX_DEPTH)
            refuse("%s nests more than %d deep", parser->name, MAX_DEPTH);
        if (depth <= 0)
            return;
    }
}

static void read_member(Arena *arena, Parser *parser, Yaml *yaml)
{
    const yaml_event_t *event = &parser->event;
    const char *key =
        event->type == YAML_SCALAR_EVENT ? arena_strdup(arena, (const char *)event->data.scalar.value) : NULL;
    if (!yaml->has_keys) {
        yaml->has_keys = true;
        yaml->first_key = offset_of(parser, event->start_mark);
        yaml->first_column = event->start_mark.column;
    }
    skip_node(parser);
    next_event(parser);
    size_t begin = offset_of(parser, event->start_mark);
    bool is_list = event->type == YAML_SEQUENCE_START_EVENT;
    Object *value = event->type == YAML_SCALAR_EVENT ? scalar_value(arena, event) : NULL;
    skip_node(parser);
    size_t end = offset_of(parser, event->end_mark);
    if (is_list)
        value = object_bytes(arena, OBJECT_STRING, parser->text + begin, end - begin);
    if (key && value)
        PUSH(arena, yaml->settings, (YamlSetting){key, value, begin, end});
}

Yaml yaml_read(Arena *arena, const char *text, size_t size, const char *name)
{
    Arena *scratch = arena_child(arena);
    Parser *parser = NEW(scratch, Parser);
    *parser = (Parser){.name = name, .text = text, .size = size};
    if (size >= strlen(BYTE_ORDER_MARK) && !memcmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)))
        parser->bytes = strlen(BYTE_ORDER_MARK);
    if (!yaml_parser_initialize(&parser->parser))
        refuse_out_of_memory();
    arena_defer(scratch, close_parser, parser);
    yaml_parser_set_encoding(&parser->parser, YAML_UTF8_ENCODING);
    yaml_parser_set_input_string(&parser->parser, (const unsigned char *)text + parser->bytes,
                                 size - parser->bytes);

    Yaml yaml = {0};
    const yaml_event_t *event = next_event(parser);
    while (event->type == YAML_STREAM_START_EVENT || event->type == YAML_DOCUMENT_START_EVENT)
        next_event(parser);
    if (event->type == YAML_MAPPING_START_EVENT) {
        yaml.is_flow = event->data.mapping_start.style == YAML_FLOW_MAPPING_STYLE;
        while (next_event(parser)->type != YAML_MAPPING_END_EVENT)
            read_member(arena, parser, &yaml);
    }
    arena_clear(scratch);
    return yaml;
}
