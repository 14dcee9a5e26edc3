/* Reading the files of architectures into a family. */
#include "reshard/rules/lineage.h"

static const char LAYER[] = "layers.{layer}.";

/* The part of an architecture that is the same in every family, and so is read once. */
typedef struct Canonical {
    Object *listed;         /* what its own file has of tensors, by their canonical names */
    CanonicalRules own;     /* those that it describes; one with no shape only narrows a condition */
    CanonicalRules tensors; /* with those of its bases */
} Canonical;

const SettingRule *architecture_setting(const Architecture *architecture, const char *name)
{
    FOR_EACH(setting, architecture->settings)
        if (!strcmp(setting->name, name))
            return setting;
    return NULL;
}

const CanonicalRule *canonical_named(const CanonicalRules *tensors, const char *name)
{
    FOR_EACH(tensor, *tensors)
        if (!strcmp(tensor->name, name))
            return tensor;
    return NULL;
}

/* ---- Tensors ---- */

static void check_tensor_keys(const Parser *parser, const Object *json, const char *keys)
{
    FOR_EACH(member, read_object(parser, json, keys)->members) {
        const char *key = object_text(member->key);
        if (is_among(key, parser->frameworks) && !object_get(parser->file->root, key))
            parser_refuse(parser, member->value, "this name needs the section \"%s\", even if that is empty",
                          key);
    }
}

/* The members of "tensors" and then those of "layer_tensors", under their canonical names. */
static Object *list_tensors(const Parser *parser)
{
    Arena *arena = parser->arena;
    const char *keys = arena_printf(arena, "shape if axis unit vocab copies about%s", parser->frameworks);
    Object *all = object_container(arena, OBJECT_DICT);
    for (int in_layers = 0; in_layers < 2; in_layers++) {
        const Object *tensors = object_get(parser->file->root, in_layers ? "layer_tensors" : "tensors");
        FOR_EACH(member, read_object(parser, tensors, NULL)->members) {
            check_tensor_keys(parser, member->value, keys);
            const char *name = read_pattern(parser, member->key);
            object_set(arena, all, arena_printf(arena, "%s%s", in_layers ? LAYER : "", name), member->value);
        }
    }
    return all;
}

/* Replaces the tensor of that name, or adds it. A new tensor of the layers goes right after the last such
 * one, so that each layer's tensors stay together. */
static void put_tensor(Arena *arena, CanonicalRules *tensors, CanonicalRule tensor)
{
    const CanonicalRule *old = canonical_named(tensors, tensor.name);
    if (!tensor.shape) {
        const Expr *further = tensor.condition;
        tensor = *old;
        tensor.condition = old->condition ? expr_new(arena, EXPR_AND, old->condition, further) : further;
    }
    if (old) {
        tensor.is_added = old->is_added;
        tensors->items[old - tensors->items] = tensor;
        return;
    }
    PUSH(arena, *tensors, tensor);
    size_t place = tensors->count - 1;
    for (;
         tensor.is_added && strchr(tensor.name, '{') && place && !strchr(tensors->items[place - 1].name, '{');
         place--)
        tensors->items[place] = tensors->items[place - 1];
    tensors->items[place] = tensor;
}

/* If not, the entry only adds names or a further condition to a tensor of its base. */
static bool describes_tensor(const Object *json)
{
    FOR_EACH(member, json->members)
        if (pattern_match("(shape|axis|unit|vocab|copies)", object_text(member->key), NULL))
            return true;
    return false;
}

static CanonicalRule read_tensor(Parser *parser, const char *name, const Object *json, bool is_added)
{
    CanonicalRule tensor = {name, read_expr(parser, object_get(json, "if")),
                            read_expr(parser, read_member(parser, json, "shape")), read_rule(parser, json),
                            is_added};
    if (tensor.shape->kind != EXPR_LIST || !tensor.shape->operands.count ||
        tensor.shape->operands.count > MAX_AXES || strchr(name, '*'))
        parser_refuse(
            parser, json,
            "a canonical tensor has a name without *, and a shape such as \"[mlp_size, hidden_size]\"");
    int64_t axis;
    if (tensor.cut.axis &&
        (tensor.cut.axis->kind != EXPR_CONSTANT || !object_integer(tensor.cut.axis->constant, &axis) ||
         (size_t)axis >= tensor.shape->operands.count))
        parser_refuse(parser, json,
                      "the \"axis\" of a canonical tensor is the number of an axis of its shape");
    return tensor;
}

/* `known` has the tensors of the files before this one in a lineage. */
static Canonical *read_canonical(Parser *parser, const CanonicalRules *known)
{
    Canonical *canonical = NEW(parser->arena, Canonical);
    canonical->listed = list_tensors(parser);
    FOR_EACH(member, canonical->listed->members) {
        const char *name = object_text(member->key);
        const Object *json = member->value;
        if (describes_tensor(json) || !canonical_named(known, name))
            PUSH(parser->arena, canonical->own, read_tensor(parser, name, json, known->count > 0));
        else if (object_get(json, "if"))
            PUSH(parser->arena, canonical->own,
                 (CanonicalRule){name, .condition = read_expr(parser, object_get(json, "if"))});
    }
    return canonical;
}

/* The canonical tensors of the lineage's last file, with those that it inherits. */
static const CanonicalRules *collect_tensors(Parser *parser, const RulesFiles *lineage)
{
    const RulesFile *last = lineage->items[lineage->count - 1];
    if (last->canonical && last->canonical->tensors.count)
        return &last->canonical->tensors;
    CanonicalRules tensors = {0};
    for (RulesFile *const *file = (RulesFile *const *)lineage->items;; file++) {
        parser->file = *file;
        Canonical *canonical = (*file)->canonical ? (*file)->canonical : read_canonical(parser, &tensors);
        (*file)->canonical = canonical;
        FOR_EACH(tensor, canonical->own)
            put_tensor(parser->arena, &tensors, *tensor);
        if (*file == last) {
            canonical->tensors = tensors;
            return &canonical->tensors;
        }
    }
}

/* ---- One framework's names for them ---- */

static void read_short_names(Parser *parser, const CanonicalRules *tensors)
{
    Family *family = parser->family;
    FOR_EACH(member, parser->file->canonical->listed->members) {
        const char *canonical = object_text(member->key);
        const Object *name = object_get(member->value, family->framework.name);
        if (!name)
            continue;
        const char *prefix = strncmp(canonical, LAYER, strlen(LAYER)) ? "" : family->framework.layer_prefix;
        NameRule rule = {.place = parser_place(parser, name),
                         .name = arena_printf(parser->arena, "%s%s", prefix, read_pattern(parser, name))};
        PUSH(parser->arena, rule.holds, canonical);
        PUSH(parser->arena, family->names, rule);
        const CanonicalRule *tensor = canonical_named(tensors, canonical);
        if (tensor->is_added && !tensor->condition)
            PUSH(parser->arena, family->architecture.needed_names, rule.name);
    }
}

/* ---- Its configuration ---- */

static void add_setting(Parser *parser, const char *name)
{
    Architecture *architecture = &parser->family->architecture;
    if (!architecture_setting(architecture, name))
        PUSH(parser->arena, architecture->settings,
             (SettingRule){name, expr_constant(parser->arena, object_bool(parser->arena, true)), true});
}

/* `values` maps keys of the configuration to expressions. */
static void write_keys(Parser *parser, const Object *values)
{
    Arena *arena = parser->arena;
    const char *configuration = parser->family->framework.configuration;
    Object *outer = object_container(arena, OBJECT_DICT);
    if (pattern_match("*.json", configuration, NULL)) {
        object_set(arena, outer, configuration, (Object *)values);
        section_configs(parser, outer, &parser->family->target.files);
        return;
    }
    FOR_EACH(member, values->members)
        object_set(arena, outer, arena_printf(arena, "%s.%s", configuration, object_text(member->key)),
                   member->value);
    read_assignments(parser, outer, &parser->family->target.shard);
}

static void read_model_type(Parser *parser, const Object *section)
{
    Arena *arena = parser->arena;
    const char *type = read_text(parser, read_member(parser, section, "model_type"));
    const char *class = read_text(parser, read_member(parser, section, "class"));
    Object *values = object_container(arena, OBJECT_DICT);
    object_append(arena, object_add(arena, values, "architectures", OBJECT_LIST),
                  object_string(arena, class));
    const char *written =
        object_get(section, "written_as") ? read_text(parser, object_get(section, "written_as")) : type;
    object_set(arena, values, "model_type", object_string(arena, arena_printf(arena, "'%s'", written)));
    write_keys(parser, values);
    parser->family->architecture.model_type = type;
}

/* A framework with model types has no key for a setting that the type fixes. */
static void read_keys(Parser *parser, const Object *keys, KeyList *list)
{
    Arena *arena = parser->arena;
    Family *family = parser->family;
    Object *written = object_container(arena, OBJECT_DICT);
    FOR_EACH(member, read_object(parser, keys, NULL)->members) {
        const char *key = object_text(member->key);
        const char *setting = read_text(parser, member->value);
        const Expr *fixed = assignment_of(&family->architecture.fixed, setting);
        PUSH(arena, list->known, key);
        add_setting(parser, setting);
        if (family->framework.has_model_types && fixed && !expr_is_null(fixed))
            continue;
        const char *reading = arena_printf(
            arena, "get($configuration, '%s') ?? absent($configuration, get($absent_keys, '%s'))", key, key);
        define_fact(parser, setting, expr_parse(arena, reading, parser_place(parser, member->value)));
        object_put(arena, written, member->key, member->value);
    }
    write_keys(parser, written);
}

static void section_absent(Parser *parser, Object *value, void *field)
{
    (void)field;
    define_fact(parser, "$absent_keys",
                expr_constant(parser->arena, object_container(parser->arena, OBJECT_DICT)));
    Object *absent = ((const Expr *)map_get(&parser->family->facts, "$absent_keys"))->constant;
    FOR_EACH(member, read_object(parser, value, NULL)->members)
        if (object_is_mapping(absent) && !object_find(absent, member->key))
            object_put(parser->arena, absent, member->key, member->value);
}

static void read_framework(Parser *parser, const Object *section)
{
    static const Section sections[] = {
        {"model_type", NULL, 0},
        {"class", NULL, 0},
        {"written_as", NULL, 0},
        {"layer_prefix", NULL, 0},
        {"signs", section_patterns, FIELD(architecture.own_names)},
        {"keys", NULL, 0},
        {"reads", NULL, 0},
        {"only", NULL, 0},
        {"harmless", NULL, 0},
        {"unknown", NULL, 0},
        {"absent", section_absent, 0},
        {"facts", section_facts, 0},
        {"tensors", section_tensors, 0},
        {"names", section_names, FIELD(names)},
        {"require", section_checks, FIELD(allowed.require)},
        {"configurations", section_assignments, FIELD(allowed.configurations)},
        {"unmapped", section_assignments, FIELD(allowed.unmapped)},
        {"files", section_configs, FIELD(target.files)},
        {"document", section_assignments, FIELD(target.shard)},
        {"about", NULL, 0},
        {0},
    };
    Family *family = parser->family;
    if (family->framework.has_model_types && !family->architecture.model_type)
        read_model_type(parser, section);
    read_sections(parser, section, sections);
    KeyList list = read_key_list(parser, section, family->framework.configuration, "reads");
    if (object_get(section, "keys"))
        read_keys(parser, object_get(section, "keys"), &list);
    PUSH(parser->arena, family->allowed.lists, list);
}

/* ---- One file, and all of them ---- */

static void read_file(Parser *parser, const CanonicalRules *tensors)
{
    Family *family = parser->family;
    Architecture *architecture = &family->architecture;
    const Object *root = parser->file->root;
    size_t first_fixed = architecture->fixed.count;
    read_assignments(parser, object_get(root, "settings"), &architecture->fixed);

    size_t first_name = family->names.count;
    if (family->framework.name) {
        read_short_names(parser, tensors);
        if (object_get(root, family->framework.name))
            read_framework(parser, object_get(root, family->framework.name));
    }
    for (size_t i = first_name; i < family->names.count; i++) {
        if (parser->file->is_users || !family->framework.states_cuts)
            derive_rules(parser, &family->names.items[i], tensors);
        if (parser->file->is_users)
            PUSH(parser->arena, architecture->own_names, family->names.items[i].name);
    }
    for (size_t i = first_fixed; i < architecture->fixed.count; i++) {
        const Assignment *fixed = &architecture->fixed.items[i];
        add_setting(parser, fixed->path);
        if (family->framework.has_model_types && !expr_is_null(fixed->value))
            define_fact(parser, fixed->path, fixed->value);
    }
}

void architecture_check(const Parser *parser)
{
    read_object(parser, parser->file->root,
                arena_printf(parser->arena,
                             "architecture extends about abstract matters settings tensors layer_tensors%s",
                             parser->frameworks));
    bool has_section = !parser->file->is_users;
    FOR_EACH(member, parser->file->root->members)
        has_section |= is_among(object_text(member->key), parser->frameworks);
    if (!has_section)
        parser_refuse(parser, parser->file->root,
                      "no checkpoint can be of this architecture; add a section for one of:%s",
                      parser->frameworks);
}

/* A later file may replace the condition under which a setting matters. */
static void read_matters(Parser *parser, const Object *matters, bool is_added)
{
    Architecture *architecture = &parser->family->architecture;
    FOR_EACH(member, read_object(parser, matters, NULL)->members) {
        SettingRule setting = {read_fact(parser, member->key), read_expr(parser, member->value), is_added};
        SettingRule *old = is_added ? (SettingRule *)architecture_setting(architecture, setting.name) : NULL;
        if (old)
            old->matters = setting.matters;
        else
            PUSH(parser->arena, architecture->settings, setting);
    }
}

size_t architecture_distance(const RulesFiles *lineage)
{
    size_t distance = 0;
    for (size_t i = 1; i < lineage->count; i++, distance++) {
        const Object *matters = object_get(lineage->items[i]->root, "matters");
        if (object_is_mapping(matters))
            FOR_EACH(setting, matters->members) {
                size_t first = 0;
                while (!object_find(object_get(lineage->items[first]->root, "matters"), setting->key))
                    first++;
                distance += first == i;
            }
    }
    return distance;
}

void architecture_read(Parser *parser, const RulesFiles *lineage)
{
    Family *family = parser->family;
    Architecture *architecture = &family->architecture;
    const CanonicalRules *tensors = collect_tensors(parser, lineage);
    FOR_EACH(file, *lineage) {
        parser->file = *file;
        read_matters(parser, object_get((*file)->root, "matters"), file != lineage->items);
        const Object *section =
            family->framework.name ? object_get((*file)->root, family->framework.name) : NULL;
        if (object_get(section, "layer_prefix"))
            family->framework.layer_prefix = read_pattern(parser, object_get(section, "layer_prefix"));
    }
    if (!architecture->name) {
        architecture->name = parser->file->defines;
        architecture->distance = architecture_distance(lineage);
    }
    if (architecture->tensors.count)
        FOR_EACH(tensor, *tensors)
            PUSH(parser->arena, architecture->tensors, *tensor);
    else /* Shared; with no room to spare, it is copied if anything is added. */
        architecture->tensors = (CanonicalRules){tensors->items, tensors->count, tensors->count};
    for (size_t i = lineage->count; i-- > 0;) {
        parser->file = lineage->items[i];
        read_file(parser, tensors);
    }
}
