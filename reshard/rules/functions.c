/* The functions that expressions may call. */
#include <math.h>
#include <sys/param.h>

#include "reshard/base/pattern.h"
#include "reshard/rules/facts.h"

enum { MAX_ARGUMENTS = 2, MAX_LAYERS = 4096 };

static Object *call_key(Facts *facts, Object **arguments)
{
    return object_path(facts->evidence->root, object_text(arguments[0]));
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

/* For a key that its configuration leaves out, an architecture may give the framework's default. */
static Object *value_at(Facts *facts, const Object *holder, const Object *path)
{
    Object *value = object_path(holder, object_text(path));
    Object *absent = value || !holder ? NULL : object_find(facts_get(facts, "$absent_keys"), path);
    return absent && holder == facts_get(facts, "$configuration") ? absent : value;
}

static const Object *content_of(const Facts *facts, const Object *choices)
{
    const Neighbour *file = neighbour(facts, choices);
    neighbour_check(file);
    return file ? file->content : NULL;
}

static Object *call_config(Facts *facts, Object **arguments)
{
    return value_at(facts, content_of(facts, arguments[0]), arguments[1]);
}

/* Unlike config(), it finds a member that is null. */
static Object *call_states(Facts *facts, Object **arguments)
{
    return object_bool(facts->arena, object_path(content_of(facts, arguments[0]), object_text(arguments[1])));
}

static Object *call_get(Facts *facts, Object **arguments)
{
    return value_at(facts, arguments[0], arguments[1]);
}

static Object *call_assume(Facts *facts, Object **arguments)
{
    facts->assumption = object_text(arguments[1]);
    return arguments[0];
}

/* A framework's default is certain if a configuration leaves the key out, and assumed if there is none. */
static Object *call_absent(Facts *facts, Object **arguments)
{
    if (!arguments[0])
        facts->assumption = "it has no configuration that says so";
    return arguments[1];
}

static Object *call_matches(Facts *facts, Object **arguments)
{
    bool found = object_matches(arguments[0], object_text(arguments[1]));
    if (object_is_sequence(arguments[0]))
        FOR_EACH(item, arguments[0]->items)
            found |= object_matches(*item, object_text(arguments[1]));
    return object_bool(facts->arena, found);
}

static bool words_match(Arena *arena, const char *text, const char *pattern)
{
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_";
    for (size_t size; text && (text = strpbrk(text, letters)); text += size) {
        size = strspn(text, letters);
        if (!pattern_match(pattern, arena_copy(arena, text, size), NULL))
            return false;
    }
    return true;
}

/* YAML's lists are given as their text in JSON, so this looks at the words within a text. */
static Object *call_only_words(Facts *facts, Object **arguments)
{
    const Object *value = arguments[0];
    bool holds = words_match(facts->arena, object_text(value), object_text(arguments[1]));
    if (object_is_sequence(value))
        FOR_EACH(item, value->items)
            holds &= words_match(facts->arena, object_text(*item), object_text(arguments[1]));
    return object_bool(facts->arena, holds);
}

static Object *call_among(Facts *facts, Object **arguments)
{
    const Object *list = arguments[1];
    bool found = false;
    if (arguments[0] && object_is_sequence(list))
        FOR_EACH(item, list->items)
            found |= object_equal(arguments[0], *item);
    return object_bool(facts->arena, found);
}

/* Python pickles a member of an Enum as a call with its value, and a function by its name. */
static Object *call_enum(Facts *facts, Object **arguments)
{
    Object *value = arguments[0];
    if (value && value->kind == OBJECT_GLOBAL)
        return object_string(facts->arena, value->name);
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

const NamedTensor *evidence_find(const Evidence *evidence, const char *pattern)
{
    FOR_EACH(seen, evidence->tensors)
        if (pattern_match(pattern, seen->name, NULL))
            return seen;
    return NULL;
}

/* Tensors pair up where the `*` of both patterns stands for the same text. */
static Object *call_proportional(Facts *facts, Object **arguments)
{
    Arena *arena = facts->arena;
    Map partners = {0};
    Match match;
    FOR_EACH(seen, facts->evidence->tensors)
        if (pattern_match(object_text(arguments[1]), seen->name, &match) &&
            shape_elements(&seen->tensor->shape))
            map_set(arena, &partners, pattern_fill(arena, object_text(arguments[0]), &match), (void *)seen);

    double first = 0;
    FOR_EACH(seen, facts->evidence->tensors) {
        const NamedTensor *partner = map_get(&partners, seen->name);
        if (!partner)
            continue;
        double ratio =
            (double)shape_elements(&seen->tensor->shape) / (double)shape_elements(&partner->tensor->shape);
        if (first != 0 && ratio != first)
            return object_bool(arena, false);
        first = ratio;
    }
    return object_bool(arena, true);
}

static Object *call_has(Facts *facts, Object **arguments)
{
    return object_bool(facts->arena, evidence_find(facts->evidence, object_text(arguments[0])));
}

static Object *call_count(Facts *facts, Object **arguments)
{
    int64_t count = 0;
    FOR_EACH(seen, facts->evidence->tensors)
        count += pattern_match(object_text(arguments[0]), seen->name, NULL);
    return object_int(facts->arena, count);
}

static Object *call_highest(Facts *facts, Object **arguments)
{
    int64_t highest = -1;
    Match match;
    FOR_EACH(seen, facts->evidence->tensors)
        if (pattern_match(object_text(arguments[0]), seen->name, &match) &&
            match_number(&match, "n") > highest)
            highest = match_number(&match, "n");
    return highest < 0 ? NULL : object_int(facts->arena, highest);
}

static Object *call_size(Facts *facts, Object **arguments)
{
    const NamedTensor *seen = evidence_find(facts->evidence, object_text(arguments[0]));
    int64_t axis;
    if (!seen || !object_integer(arguments[1], &axis) || axis < 0 || axis >= seen->tensor->shape.axes)
        return NULL;
    return object_int(facts->arena, seen->tensor->shape.size[axis]);
}

static Object *call_dtype(Facts *facts, Object **arguments)
{
    const NamedTensor *seen = evidence_find(facts->evidence, object_text(arguments[0]));
    return seen ? object_string(facts->arena, seen->tensor->dtype->name) : NULL;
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

/* NaN for anything else. */
static double number_of(const Object *value)
{
    return !value                        ? NAN
           : value->kind == OBJECT_FLOAT ? value->real
           : value->kind == OBJECT_INT   ? (double)value->integer
                                         : NAN;
}

static Object *real_or_null(Facts *facts, double value)
{
    return isfinite(value) ? object_float(facts->arena, value) : NULL;
}

static Object *call_power(Facts *facts, Object **arguments)
{
    return arguments[0] && arguments[1]
               ? real_or_null(facts, pow(number_of(arguments[0]), number_of(arguments[1])))
               : NULL;
}

static Object *call_log(Facts *facts, Object **arguments)
{
    return real_or_null(facts, log(number_of(arguments[0])));
}

/* ---- Lists with an item for each layer ---- */

static Object *evaluate_by_layer(Facts *facts, const Object *count, const Expr *expr)
{
    int64_t layers;
    if (facts->layer || !object_integer(count, &layers) || layers > MAX_LAYERS)
        return NULL;
    Object *list = object_container(facts->arena, OBJECT_LIST);
    for (int64_t layer = 0; layer < layers; layer++) {
        Object *item = facts_evaluate_in_layer(facts, expr, layer);
        if (!item)
            return NULL;
        object_append(facts->arena, list, item);
    }
    return list;
}

static Object *call_by_layer(Facts *facts, Object **arguments)
{
    (void)facts;
    return arguments[1];
}

static Object *call_layers_where(Facts *facts, Object **arguments)
{
    Object *layers = arguments[1] ? object_container(facts->arena, OBJECT_LIST) : NULL;
    for (int64_t layer = 0; object_at(arguments[1], layer); layer++)
        if (value_is_true(object_at(arguments[1], layer)))
            object_append(facts->arena, layers, object_int(facts->arena, layer));
    return layers;
}

/* The layers of multi-token prediction come after all that a list has, and are like its last. */
static Object *call_of_layer(Facts *facts, Object **arguments)
{
    if (!facts->layer || !object_is_sequence(arguments[0]) || !arguments[0]->items.count)
        return NULL;
    return object_at(arguments[0], MIN(facts->layer->integer, (int64_t)arguments[0]->items.count - 1));
}

static Object *call_sum(Facts *facts, Object **arguments)
{
    Object *sum = object_is_sequence(arguments[0]) ? object_int(facts->arena, 0) : NULL;
    for (int64_t i = 0; sum && object_at(arguments[0], i); i++)
        sum = expr_apply(facts->arena, EXPR_ADD, sum, object_at(arguments[0], i));
    return sum;
}

/* One letter an argument: any value, quoted text, a quoted key, pattern or file name, or an expression that
 * becomes the list of its values in each of as many layers as the first argument says. */
static const struct Function {
    const char *name;
    const char *arguments;
    const char *usage;
    Object *(*call)(Facts *facts, Object **arguments);
} functions[] = {
    {"key", "k", "key('args.hidden_size')", call_key},
    {"shard", "p", "shard('*.pth')", call_shard},
    {"file", "f", "file('../latest')", call_file},
    {"config", "fk", "config('config.json', 'n_head')", call_config},
    {"states", "fk", "states('config.json', 'sliding_window')", call_states},
    {"get", "vk", "get(rope, 'factor')", call_get},
    {"absent", "vv", "absent(config('config.json', ''), 1e-6)", call_absent},
    {"assume", "vt", "assume(10000, 'its code may have another')", call_assume},
    {"matches", "vp", "matches(key('args.spec'), 'local*')", call_matches},
    {"only_words", "vp", "only_words(layer_types, 'full_attention')", call_only_words},
    {"among", "vv", "among(position_kind, ['learned', 'rotary'])", call_among},
    {"enum", "v", "enum(key('args.position_embedding_type'))", call_enum},
    {"tuple", "v", "tuple([window, 0])", call_tuple},
    {"has", "p", "has('*.gate.weight')", call_has},
    {"count", "p", "count('*.gate.weight')", call_count},
    {"highest", "p", "highest('layers.{n}.*')", call_highest},
    {"size", "pv", "size('*.gate.weight', 0)", call_size},
    {"proportional", "pp", "proportional('*.up.weight', '*.down.weight')", call_proportional},
    {"dtype", "p", "dtype('*.gate.weight')", call_dtype},
    {"round_up", "vv", "round_up(vocab, 128)", call_round_up},
    {"power", "vv", "power(rotary_base, 0.5)", call_power},
    {"log", "v", "log(max_positions)", call_log},
    {"by_layer", "ve", "by_layer(num_layers, $layer % 2)", call_by_layer},
    {"layers_where", "ve", "layers_where(num_layers, $layer < 3)", call_layers_where},
    {"of_layer", "v", "of_layer(expert_layers)", call_of_layer},
    {"sum", "v", "sum(expert_layers)", call_sum},
};

static const struct Function *function_named(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(functions); i++)
        if (!strcmp(functions[i].name, name))
            return &functions[i];
    return NULL;
}

void facts_check_call(Arena *arena, const Expr *call, const char *place, Strings *neighbours, Strings *keys)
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
        if (kind != 'v' && kind != 'e' && !text)
            refuse("%s: %s() is written like %s", place, call->name, function->usage);
        if (kind == 'p' && pattern_problem(text))
            refuse("%s: '%s' is not a pattern: %s", place, text, pattern_problem(text));
        if (kind == 'f')
            pattern_choices(arena, text, neighbours);
        if (kind == 'k')
            PUSH(arena, *keys, text);
    }
}

Object *facts_call(Facts *facts, const Expr *call)
{
    Object *arguments[MAX_ARGUMENTS] = {0};
    const struct Function *function = function_named(call->name);
    for (size_t i = 0; i < call->operands.count; i++)
        arguments[i] = function->arguments[i] == 'e'
                           ? evaluate_by_layer(facts, arguments[0], call->operands.items[i])
                           : facts_evaluate(facts, call->operands.items[i]);
    return function->call(facts, arguments);
}
