/* The functions that expressions may call. */
#include "reshard/family/facts.h"
#include "reshard/family/pattern.h"

enum { MAX_ARGUMENTS = 2 };

static Object *call_key(Facts *facts, Object **arguments)
{
    return object_path(facts->evidence->document, object_text(arguments[0]));
}

static Object *call_shard(Facts *facts, Object **arguments)
{
    const char *name = facts->evidence->shard;
    return object_bool(facts->arena, name && pattern_match(object_text(arguments[0]), name, NULL));
}

/* The first of the choices that is there. */
static const Neighbour *neighbour(const Facts *facts, const Object *choices)
{
    Strings paths = {0};
    pattern_choices(facts->arena, object_text(choices), &paths);
    FOR_EACH(path, paths) {
        const Neighbour *file =
            facts->evidence->neighbours ? map_get(facts->evidence->neighbours, *path) : NULL;
        if (file && (file->exists || file->problem))
            return file;
    }
    return NULL;
}

static Object *call_file(Facts *facts, Object **arguments)
{
    const Neighbour *file = neighbour(facts, arguments[0]);
    return object_bool(facts->arena, file && file->exists);
}

static Object *call_config(Facts *facts, Object **arguments)
{
    const Neighbour *file = neighbour(facts, arguments[0]);
    if (file && file->problem)
        refuse("%s", file->problem);
    return file ? object_path(file->content, object_text(arguments[1])) : NULL;
}

/* Tells a member that is null from one that is absent. */
static Object *call_states(Facts *facts, Object **arguments)
{
    return object_bool(facts->arena, call_config(facts, arguments));
}

static Object *call_get(Facts *facts, Object **arguments)
{
    (void)facts;
    return object_path(arguments[0], object_text(arguments[1]));
}

static bool text_matches(const Object *value, const Object *pattern)
{
    return object_text(value) && pattern_match(object_text(pattern), object_text(value), NULL);
}

static Object *call_matches(Facts *facts, Object **arguments)
{
    bool found = text_matches(arguments[0], arguments[1]);
    if (object_is_sequence(arguments[0]))
        FOR_EACH(item, arguments[0]->items)
            found |= text_matches(*item, arguments[1]);
    return object_bool(facts->arena, found);
}

/* Python pickles a member of an Enum as a call with its value. */
static Object *call_enum(Facts *facts, Object **arguments)
{
    (void)facts;
    Object *value = arguments[0];
    return value && value->kind == OBJECT_INSTANCE ? object_at(value->arguments, 0) : value;
}

static Object *call_tuple(Facts *facts, Object **arguments)
{
    if (!object_is_sequence(arguments[0]))
        return NULL;
    Object *tuple = object_container(facts->arena, OBJECT_TUPLE);
    FOR_EACH(item, arguments[0]->items)
        object_append(facts->arena, tuple, *item);
    return tuple;
}

static const Sighting *first_tensor(const Facts *facts, const Object *pattern)
{
    FOR_EACH(tensor, facts->evidence->tensors)
        if (pattern_match(object_text(pattern), tensor->name, NULL))
            return tensor;
    return NULL;
}

static Object *call_has(Facts *facts, Object **arguments)
{
    return object_bool(facts->arena, first_tensor(facts, arguments[0]));
}

static Object *call_count(Facts *facts, Object **arguments)
{
    int64_t count = 0;
    FOR_EACH(tensor, facts->evidence->tensors)
        count += pattern_match(object_text(arguments[0]), tensor->name, NULL);
    return object_int(facts->arena, count);
}

static Object *call_highest(Facts *facts, Object **arguments)
{
    int64_t highest = -1;
    Match match;
    FOR_EACH(tensor, facts->evidence->tensors)
        if (pattern_match(object_text(arguments[0]), tensor->name, &match) &&
            match_number(&match, "n") > highest)
            highest = match_number(&match, "n");
    return highest < 0 ? NULL : object_int(facts->arena, highest);
}

static Object *call_size(Facts *facts, Object **arguments)
{
    const Sighting *tensor = first_tensor(facts, arguments[0]);
    int64_t axis;
    if (!tensor || !object_integer(arguments[1], &axis) || axis < 0 || axis >= tensor->shape.axes)
        return NULL;
    return object_int(facts->arena, tensor->shape.size[axis]);
}

static Object *call_dtype(Facts *facts, Object **arguments)
{
    const Sighting *tensor = first_tensor(facts, arguments[0]);
    return tensor ? object_string(facts->arena, tensor->dtype->name) : NULL;
}

static Object *call_round_up(Facts *facts, Object **arguments)
{
    int64_t value;
    int64_t multiple;
    if (!object_integer(arguments[0], &value) || !object_integer(arguments[1], &multiple) || value < 0 ||
        multiple <= 0 || (value | multiple) >> 60)
        return NULL;
    return object_int(facts->arena, (value + multiple - 1) / multiple * multiple);
}

/* One letter an argument: any value, quoted text, a quoted pattern, a quoted file name. */
static const struct Function {
    const char *name;
    const char *arguments;
    const char *usage;
    Object *(*call)(Facts *facts, Object **arguments);
} functions[] = {
    {"key", "t", "key('args.hidden_size')", call_key},
    {"shard", "p", "shard('*.pth')", call_shard},
    {"file", "f", "file('../latest')", call_file},
    {"config", "ft", "config('config.json', 'n_head')", call_config},
    {"states", "ft", "states('config.json', 'sliding_window')", call_states},
    {"get", "vt", "get(rope, 'factor')", call_get},
    {"matches", "vp", "matches(model_type, 'gpt*')", call_matches},
    {"enum", "v", "enum(key('args.position_embedding_type'))", call_enum},
    {"tuple", "v", "tuple([window, 0])", call_tuple},
    {"has", "p", "has('*.gate.weight')", call_has},
    {"count", "p", "count('*.gate.weight')", call_count},
    {"highest", "p", "highest('layers.{n}.*')", call_highest},
    {"size", "pv", "size('*.gate.weight', 0)", call_size},
    {"dtype", "p", "dtype('*.gate.weight')", call_dtype},
    {"round_up", "vv", "round_up(vocab, 128)", call_round_up},
};

static const struct Function *function_named(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(functions); i++)
        if (!strcmp(functions[i].name, name))
            return &functions[i];
    return NULL;
}

void facts_check_call(Arena *arena, const Expr *call, const char *place, Strings *neighbours)
{
    const struct Function *function = function_named(call->name);
    if (!function) {
        Buffer names = {0};
        for (size_t i = 0; i < COUNT_OF(functions); i++)
            buffer_printf(arena, &names, " %s", functions[i].name);
        refuse("%s: there is no function %s(); there are:%s", place, call->name, names.items);
    }
    if (call->operands.count != strlen(function->arguments))
        refuse("%s: %s() is written like %s", place, call->name, function->usage);
    for (size_t i = 0; i < call->operands.count; i++) {
        char kind = function->arguments[i];
        const char *text = object_text(call->operands.items[i]->constant);
        if (kind != 'v' && !text)
            refuse("%s: %s() is written like %s", place, call->name, function->usage);
        if (kind == 'p' && pattern_problem(text))
            refuse("%s: '%s' is not a pattern: %s", place, text, pattern_problem(text));
        if (kind == 'f')
            pattern_choices(arena, text, neighbours);
    }
}

Object *facts_call(Facts *facts, const Expr *call)
{
    Object *arguments[MAX_ARGUMENTS] = {0};
    for (size_t i = 0; i < call->operands.count; i++)
        arguments[i] = facts_evaluate(facts, call->operands.items[i]);
    return function_named(call->name)->call(facts, arguments);
}
