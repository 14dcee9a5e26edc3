/* libyaml parses the syntax into events, and leaves their meaning to this file. */
#include "reshard/format/text/yaml.h"

#include <yaml.h>

#include "reshard/format/limits.h"
#include "reshard/format/utf8.h"

/* What a value counts toward MAX_YAML_EXPANSION, besides its text. */
enum { VALUE_BYTES = 32 };

static const char STANDARD_TAG[] = "tag:yaml.org,2002:";

typedef struct {
    Object *value;    /* NULL until its end has been read */
    const char *text; /* of a scalar; else NULL */
    bool is_merge_key;
    YamlSpan span;
    size_t expansion;
    int height;
} Node;

typedef struct {
    yaml_parser_t parser;
    yaml_event_t event;
    Arena *arena, *scratch;
    Yaml yaml;
    Map anchors;              /* a Node by name */
    size_t expansion;         /* of all that has been read */
    size_t characters, bytes; /* one place in the text, counted both ways */
} Reader;

_Noreturn static void refuse_at(const Reader *reader, yaml_mark_t mark, const char *cause)
{
    refuse("%s:%zu:%zu: %s", reader->yaml.name, mark.line + 1, mark.column + 1, cause);
}

/* ---- Events ---- */

static void close_reader(void *argument)
{
    Reader *reader = argument;
    yaml_event_delete(&reader->event);
    yaml_parser_delete(&reader->parser);
}

/* For a byte that it cannot decode, libyaml gives only an offset. */
static yaml_mark_t problem_mark(const Reader *reader)
{
    if (reader->parser.error != YAML_READER_ERROR)
        return reader->parser.problem_mark;
    yaml_mark_t mark = {0};
    const char *text = reader->yaml.text + utf8_mark_length(reader->yaml.text, reader->yaml.size);
    for (const char *end = text + reader->parser.problem_offset; text < end; text++) {
        mark.line += *text == '\n';
        mark.column = *text == '\n' ? 0 : mark.column + 1;
    }
    return mark;
}

static yaml_event_type_t next_event(Reader *reader)
{
    yaml_event_delete(&reader->event);
    if (yaml_parser_parse(&reader->parser, &reader->event))
        return reader->event.type;
    if (reader->parser.error == YAML_MEMORY_ERROR || !reader->parser.problem)
        refuse_out_of_memory();
    refuse_at(reader, problem_mark(reader),
              arena_printf(reader->scratch, "this is not YAML: %s%s", reader->parser.problem,
                           reader->parser.error == YAML_READER_ERROR ? "; save it as text in UTF-8" : ""));
}

/* Marks count characters. They are asked for in order. */
static size_t offset_of(Reader *reader, yaml_mark_t mark)
{
    const Yaml *yaml = &reader->yaml;
    for (; reader->characters < mark.index && reader->bytes < yaml->size; reader->characters++)
        do
            reader->bytes++;
        while (reader->bytes < yaml->size && (yaml->text[reader->bytes] & 0xc0) == 0x80);
    return reader->bytes;
}

/* ---- Nodes: each function starts at its node's first event, and stops at the last ---- */

static Node read_node(Reader *reader, int depth);

static void check_limits(Reader *reader, int depth, size_t expansion)
{
    reader->expansion += expansion;
    if (depth > MAX_YAML_NESTING)
        refuse("%s nests more than %d deep", reader->yaml.name, MAX_YAML_NESTING);
    if (reader->expansion > MAX_YAML_EXPANSION)
        refuse("%s is too large to be a configuration file: with its aliases written out, it passes %d MiB",
               reader->yaml.name, MAX_YAML_EXPANSION >> 20);
}

/* "int" for !!int; NULL if there is no tag. */
static const char *type_of(const Reader *reader, const yaml_char_t *tag)
{
    const char *text = (const char *)tag;
    if (!text || !strcmp(text, "!"))
        return NULL;
    if (strncmp(text, STANDARD_TAG, strlen(STANDARD_TAG)) != 0)
        refuse_at(reader, reader->event.start_mark,
                  arena_printf(reader->scratch, "the tag %s is not known; write the value out", text));
    return text + strlen(STANDARD_TAG);
}

static void read_scalar(Reader *reader, Node *node)
{
    const yaml_event_t *event = &reader->event;
    const char *type = type_of(reader, event->data.scalar.tag);
    const char *text = node->text = arena_strdup(reader->scratch, (const char *)event->data.scalar.value);
    check_limits(reader, 0, event->data.scalar.length);
    bool is_plain = event->data.scalar.plain_implicit;
    node->is_merge_key = type ? !strcmp(type, "merge") : is_plain && !strcmp(text, "<<");
    node->value = is_plain ? yaml_plain_scalar(reader->arena, text)
                           : yaml_typed_scalar(reader->arena, text, type ? type : "str");
    if (!node->value)
        refuse_at(reader, event->start_mark,
                  arena_printf(reader->scratch, "\"%s\" is not a value of the type !!%s", text, type));
}

static Node read_child(Reader *reader, Node *parent, int depth)
{
    Node child = read_node(reader, depth + 1);
    parent->height = child.height < parent->height ? parent->height : child.height + 1;
    return child;
}

static void read_sequence(Reader *reader, Node *node, int depth)
{
    type_of(reader, reader->event.data.sequence_start.tag);
    Object *list = object_container(reader->arena, OBJECT_LIST);
    while (next_event(reader) != YAML_SEQUENCE_END_EVENT)
        object_append(reader->arena, list, read_child(reader, node, depth).value);
    node->value = list;
}

static void put_members(const Reader *reader, Object *mapping, const Object *from, yaml_mark_t mark)
{
    if (from->kind != OBJECT_DICT)
        refuse_at(reader, mark, "<< merges only a mapping, or a list of mappings");
    FOR_EACH(member, from->members)
        object_put(reader->arena, mapping, member->key, member->value);
}

/* A mapping's own keys win wherever they stand, then those of the earliest mapping that is merged. */
static Object *merge(const Reader *reader, const Object *own, const Object *merged, yaml_mark_t mark)
{
    Object *mapping = object_container(reader->arena, OBJECT_DICT);
    if (merged->kind == OBJECT_LIST)
        for (size_t i = merged->items.count; i--;)
            put_members(reader, mapping, merged->items.items[i], mark);
    else
        put_members(reader, mapping, merged, mark);
    put_members(reader, mapping, own, mark);
    return mapping;
}

/* A block mapping's event ends where its first key begins, before any `?`. */
static void note_first_key(Reader *reader, bool is_flow, yaml_mark_t opening)
{
    yaml_mark_t mark = is_flow ? reader->event.start_mark : opening;
    reader->yaml.is_flow = is_flow;
    reader->yaml.first_key = offset_of(reader, mark);
    reader->yaml.first_column = mark.column;
}

static void read_mapping(Reader *reader, Node *node, int depth)
{
    const yaml_event_t *event = &reader->event;
    type_of(reader, event->data.mapping_start.tag);
    bool is_flow = event->data.mapping_start.style == YAML_FLOW_MAPPING_STYLE;
    yaml_mark_t opening = event->end_mark;
    next_event(reader);
    if (!depth)
        note_first_key(reader, is_flow, opening);

    Object *own = object_container(reader->arena, OBJECT_DICT);
    const Object *merged = NULL;
    yaml_mark_t merged_at = {0};
    for (; event->type != YAML_MAPPING_END_EVENT; next_event(reader)) {
        yaml_mark_t mark = event->start_mark;
        Node key = read_child(reader, node, depth);
        if (!key.text)
            refuse_at(reader, mark, "a list or a mapping stands where a key belongs");
        if (key.is_merge_key && merged)
            refuse_at(reader, mark, "versions of PyYAML differ on a second <<; write one, with a list");
        next_event(reader);
        Node value = read_child(reader, node, depth);
        if (key.is_merge_key) {
            merged = value.value;
            merged_at = mark;
            continue;
        }
        Object *name = object_string(reader->arena, key.text);
        object_put(reader->arena, own, name, value.value);
        if (!depth)
            PUSH(reader->arena, reader->yaml.entries, (YamlEntry){name->bytes, value.value, value.span});
    }
    node->value = merged ? merge(reader, own, merged, merged_at) : own;
}

static Node read_alias(Reader *reader, int depth)
{
    const yaml_event_t *event = &reader->event;
    const char *name = (const char *)event->data.alias.anchor;
    const Node *anchor = map_get(&reader->anchors, name);
    if (!anchor || !anchor->value)
        refuse_at(reader, event->start_mark,
                  arena_printf(reader->scratch, "the alias *%s %s", name,
                               anchor ? "stands within its own value" : "has no anchor before it"));
    check_limits(reader, depth + anchor->height, anchor->expansion);
    Node node = *anchor;
    node.span.begin = offset_of(reader, event->start_mark);
    node.span.end = offset_of(reader, event->end_mark);
    PUSH(reader->arena, reader->yaml.aliases, (YamlAlias){node.value, node.span, anchor->span.begin});
    return node;
}

static Node read_node(Reader *reader, int depth)
{
    const yaml_event_t *event = &reader->event;
    if (event->type == YAML_ALIAS_EVENT)
        return read_alias(reader, depth);
    const yaml_char_t *name = event->type == YAML_SCALAR_EVENT           ? event->data.scalar.anchor
                              : event->type == YAML_SEQUENCE_START_EVENT ? event->data.sequence_start.anchor
                                                                         : event->data.mapping_start.anchor;
    Node *anchor = name ? NEW(reader->scratch, Node) : NULL;
    if (anchor)
        map_set(reader->scratch, &reader->anchors, (const char *)name, anchor);

    size_t before = reader->expansion;
    check_limits(reader, depth, VALUE_BYTES);
    Node node = {.span.begin = offset_of(reader, event->start_mark)};
    if (event->type == YAML_SCALAR_EVENT)
        read_scalar(reader, &node);
    else if (event->type == YAML_SEQUENCE_START_EVENT)
        read_sequence(reader, &node, depth);
    else
        read_mapping(reader, &node, depth);
    node.span.end = offset_of(reader, event->end_mark);
    node.expansion = reader->expansion - before;
    if (anchor)
        *anchor = node;
    return node;
}

/* ---- The file ---- */

/* An empty document, as after a final `---`, leaves no doubt about which one counts. */
static void read_documents(Reader *reader)
{
    reader->yaml.root = object_none(reader->arena);
    next_event(reader);
    while (next_event(reader) == YAML_DOCUMENT_START_EVENT) {
        yaml_mark_t mark = reader->event.start_mark;
        next_event(reader);
        Object *root = read_node(reader, 0).value;
        if (!object_is_none(root) && !object_is_none(reader->yaml.root))
            refuse_at(reader, mark,
                      "a second document starts here, but a job reads only one; remove the ---");
        if (!object_is_none(root))
            reader->yaml.root = root;
        next_event(reader);
    }
}

Yaml yaml_read(Arena *arena, const char *text, size_t size, const char *name)
{
    utf8_refuse_wide(text, size, name);
    Arena *scratch = arena_child(arena);
    Reader *reader = NEW(scratch, Reader);
    *reader = (Reader){.arena = arena,
                       .scratch = scratch,
                       .yaml = {.name = name, .text = text, .size = size},
                       .bytes = utf8_mark_length(text, size)};
    if (!yaml_parser_initialize(&reader->parser))
        refuse_out_of_memory();
    arena_defer(scratch, close_reader, reader);
    yaml_parser_set_encoding(&reader->parser, YAML_UTF8_ENCODING);
    yaml_parser_set_input_string(&reader->parser, (const unsigned char *)text + reader->bytes,
                                 size - reader->bytes);
    read_documents(reader);
    Yaml yaml = reader->yaml;
    arena_clear(scratch);
    return yaml;
}
