#include "reshard/model/cut.h"

#include <inttypes.h>

int64_t greatest_common_divisor(int64_t a, int64_t b)
{
    while (b) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static void evaluate_sections(const Rule *rule, Facts *facts, const char *tensor, Cut *cut)
{
    int64_t divisor = 0;
    FOR_EACH(section, rule->sections) {
        int64_t size;
        if (!object_integer(facts_evaluate(facts, *section), &size) || size <= 0 || size > INT32_MAX)
            refuse(
                "%s: the size of a section of %s is not known; give heads= and kv_heads=, or mend the rule",
                rule->place, tensor);
        cut->sections[cut->section_count++] = size;
        divisor = greatest_common_divisor(size, divisor);
    }
    for (int64_t i = 0; divisor > 1 && i < cut->section_count; i++)
        cut->sections[i] /= divisor;
    if (!cut->section_count)
        cut->sections[cut->section_count++] = 1;
}

Cut cut_from_rule(const Rule *rule, Facts *facts, const char *tensor, const Shape *shape)
{
    if (!rule || !rule->axis)
        return (Cut){.axis = NOT_CUT, .copies = rule ? rule->copies : COPIES_EQUAL};

    Cut cut = {.unit = rule->unit, .is_vocab = rule->is_vocab};
    Object *axis = facts_evaluate(facts, rule->axis);
    if (!object_integer(axis, &cut.axis) || cut.axis < 0 || cut.axis >= shape->axes)
        refuse("%s: %s has shape %s, and so no axis %s; mend that in rules=FILE", rule->place, tensor,
               shape_text(facts->arena, shape), value_text(facts->arena, axis));
    cut.units = rule->unit ? facts_count(facts, rule->unit) : 0;
    evaluate_sections(rule, facts, tensor, &cut);
    return cut;
}

bool cut_equal(const Cut *a, const Cut *b)
{
    return a->axis == b->axis && a->copies == b->copies && a->resize == b->resize &&
           !memcmp(a->sections, b->sections, sizeof a->sections);
}

const char *cut_text(Arena *arena, const Cut *cut)
{
    static const char *const copies[] = {"equal copies", "summed copies", "private copies"};
    if (cut->axis == NOT_CUT)
        return copies[cut->copies];
    Buffer text = {0};
    buffer_printf(arena, &text, "%saxis %" PRId64, cut->is_vocab ? "vocabulary on " : "", cut->axis);
    for (int64_t i = 0; cut->section_count > 1 && i < cut->section_count; i++)
        buffer_printf(arena, &text, "%s%" PRId64, i ? ":" : " in sections ", cut->sections[i]);
    return text.items;
}

const char *cut_unit_text(const Cut *cut)
{
    if (!strcmp(cut->unit, "heads"))
        return "attention heads";
    return strcmp(cut->unit, "kv_heads") ? cut->unit : "key-value heads";
}

static int64_t section_total(const Cut *cut)
{
    int64_t total = 0;
    for (int64_t i = 0; i < cut->section_count; i++)
        total += cut->sections[i];
    return total > 0 ? total : 1;
}

const Logical *replicas_join(Arena *arena, const Logical *const *copies, int count, Replicas replicas,
                             const char *label)
{
    if (replicas == REPLICAS_FIRST || count == 1)
        return copies[0];
    if (replicas == REPLICAS_MEAN && dtype_is_computable(copies[0]->dtype))
        return logical_combine(arena, COMBINE_MEAN, copies, (size_t)count, label);

    uint32_t first;
    bool settled = recipe_known_crc(logical_bytes(arena, copies[0]), &first);
    for (int i = 1; settled && i < count; i++) {
        uint32_t crc;
        settled = recipe_known_crc(logical_bytes(arena, copies[i]), &crc);
        if (settled && crc != first)
            refuse(
                "%s should be the same on every rank, but differs between ranks 0 and %d; if the shards do "
                "belong together, choose with replicas=first or replicas=mean",
                label, i);
    }
    return settled ? copies[0] : logical_combine(arena, COMBINE_EQUAL, copies, (size_t)count, label);
}

const Logical *cut_join(Arena *arena, const Cut *cut, const Logical *const *pieces, int ranks,
                        Replicas replicas, const char *label)
{
    if (cut->axis == NOT_CUT && cut->copies == COPIES_SUM)
        return logical_combine(arena, COMBINE_SUM, pieces, (size_t)ranks, label);
    if (cut->axis == NOT_CUT)
        return replicas_join(arena, pieces, ranks, cut->copies == COPIES_OWN ? REPLICAS_FIRST : replicas,
                             label);

    if (cut->axis >= pieces[0]->shape.axes || pieces[0]->shape.size[cut->axis] % section_total(cut))
        refuse("%s has shape %s on a rank, which cannot be cut on %s; check qkv=, heads= and kv_heads=",
               label, shape_text(arena, &pieces[0]->shape), cut_text(arena, cut));
    if (ranks == 1)
        return pieces[0];
    int64_t grain = pieces[0]->shape.size[cut->axis] / section_total(cut);
    const Logical **parts = NEW_ARRAY(arena, const Logical *, (size_t)(cut->section_count * ranks));
    size_t count = 0;
    for (int64_t i = 0, start = 0; i < cut->section_count; start += cut->sections[i++] * grain)
        for (int rank = 0; rank < ranks; rank++)
            parts[count++] = logical_narrow(arena, pieces[rank], cut->axis, start, cut->sections[i] * grain);
    return logical_join(arena, parts, count, cut->axis);
}

bool cut_divides(const Cut *cut, const Shape *whole, int ranks)
{
    if (cut->axis == NOT_CUT)
        return true;
    return (cut->resize ? cut->resize : whole->size[cut->axis]) % (section_total(cut) * ranks) == 0;
}

const Logical *cut_piece(Arena *arena, const Cut *cut, const Logical *whole, int rank, int ranks)
{
    if (cut->axis == NOT_CUT)
        return cut->copies == COPIES_SUM && rank ? logical_zeros(arena, whole->dtype, &whole->shape) : whole;
    if (!cut_divides(cut, &whole->shape, ranks))
        refuse("a tensor of shape %s cannot be cut in %d on %s", shape_text(arena, &whole->shape), ranks,
               cut_text(arena, cut));
    if (cut->resize)
        whole = logical_resize(arena, whole, cut->axis, cut->resize);

    int64_t grain = whole->shape.size[cut->axis] / section_total(cut) / ranks;
    const Logical *parts[MAX_SECTIONS] = {whole};
    for (int64_t i = 0, start = 0; i < cut->section_count; i++) {
        int64_t size = cut->sections[i] * grain;
        parts[i] = logical_narrow(arena, whole, cut->axis, start + rank * size, size);
        start += ranks * size;
    }
    return logical_join(arena, parts, (size_t)cut->section_count, cut->axis);
}
