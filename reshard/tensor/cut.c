#include "reshard/tensor/cut.h"

#include <inttypes.h>

const Cut cut_replicated = {.axis = NOT_CUT, .copies = COPIES_EQUAL};
const Cut cut_private = {.axis = NOT_CUT, .copies = COPIES_OWN};
const Cut cut_unknown = {.axis = NOT_CUT, .copies = COPIES_UNKNOWN};

int64_t greatest_common_divisor(int64_t a, int64_t b)
{
    while (b) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

int64_t cut_section_size(const Cut *cut, int64_t section)
{
    int64_t size = 0;
    for (int rank = 0; rank < cut->ranks; rank++)
        size += cut->widths[section * cut->ranks + rank];
    return size;
}

const Cut *cut_listed(Arena *arena, int64_t axis, const int64_t *widths, int64_t sections, int ranks)
{
    Cut *cut = NEW(arena, Cut);
    *cut = (Cut){.axis = axis, .section_count = sections, .widths = widths, .ranks = ranks};
    int64_t divisor = 0;
    for (int64_t i = 0; i < sections; i++)
        divisor = greatest_common_divisor(cut_section_size(cut, i), divisor);
    for (int64_t i = 0; i < sections; i++)
        cut->sections[i] = divisor ? cut_section_size(cut, i) / divisor : 1;
    return cut;
}

bool cut_equal(const Cut *a, const Cut *b)
{
    if (a->ranks != b->ranks || a->section_count != b->section_count)
        return false;
    size_t listed = (size_t)(a->section_count * a->ranks) * sizeof *a->widths;
    if (listed && memcmp(a->widths, b->widths, listed) != 0)
        return false;
    return a->axis == b->axis && a->copies == b->copies && a->resize == b->resize &&
           !memcmp(a->sections, b->sections, sizeof a->sections);
}

const char *cut_text(Arena *arena, const Cut *cut)
{
    static const char *const copies[] = {"equal copies", "summed copies", "private copies", "unknown"};
    if (cut->axis == NOT_CUT)
        return copies[cut->copies];
    Buffer text = {0};
    buffer_printf(arena, &text, "%saxis %" PRId64,
                  cut->is_vocab && cut->vocab_axis == cut->axis ? "vocabulary on " : "", cut->axis);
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

/* What a rank holds of a section, where the whole axis has this size. */
static int64_t width_of(const Cut *cut, int64_t size, int64_t section, int rank, int ranks)
{
    if (cut->ranks == ranks)
        return cut->widths[section * ranks + rank];
    return size / section_total(cut) / ranks * cut->sections[section];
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
        return replicas_join(arena, pieces, ranks, cut->copies == COPIES_EQUAL ? replicas : REPLICAS_FIRST,
                             label);

    if (cut->axis >= pieces[0]->shape.axes ||
        (cut->ranks != ranks && pieces[0]->shape.size[cut->axis] % section_total(cut)))
        refuse("%s has shape %s on a rank, which cannot be cut on %s; check qkv=, heads= and kv_heads=",
               label, shape_text(arena, &pieces[0]->shape), cut_text(arena, cut));
    if (ranks == 1)
        return pieces[0];
    const Logical **parts = NEW_ARRAY(arena, const Logical *, (size_t)(cut->section_count * ranks));
    for (int rank = 0; rank < ranks; rank++)
        for (int64_t i = 0, start = 0; i < cut->section_count; i++) {
            int64_t width = width_of(cut, pieces[0]->shape.size[cut->axis] * ranks, i, rank, ranks);
            parts[i * ranks + rank] = logical_narrow(arena, pieces[rank], cut->axis, start, width);
            start += width;
        }
    return logical_join(arena, parts, (size_t)(cut->section_count * ranks), cut->axis);
}

/* The shape that a whole tensor is given before it is cut. */
static Shape cut_resized(const Cut *cut, const Shape *whole)
{
    Shape shape = *whole;
    if (cut->resize)
        shape.size[cut->vocab_axis] = cut->resize;
    return shape;
}

bool cut_divides(const Cut *cut, const Shape *whole, int ranks)
{
    if (cut->axis == NOT_CUT || cut->ranks == ranks)
        return true;
    return cut_resized(cut, whole).size[cut->axis] % (section_total(cut) * ranks) == 0;
}

Shape cut_piece_shape(const Cut *cut, const Shape *whole, int rank, int ranks)
{
    Shape shape = cut_resized(cut, whole);
    if (cut->axis == NOT_CUT)
        return shape;
    int64_t width = 0;
    for (int64_t i = 0; i < cut->section_count; i++)
        width += width_of(cut, shape.size[cut->axis], i, rank, ranks);
    shape.size[cut->axis] = width;
    return shape;
}

const Logical *cut_piece(Arena *arena, const Cut *cut, const Logical *whole, int rank, int ranks)
{
    if (cut->axis == NOT_CUT)
        return cut->copies == COPIES_SUM && rank ? logical_zeros(arena, whole->dtype, &whole->shape) : whole;
    if (!cut_divides(cut, &whole->shape, ranks))
        refuse("a tensor of shape %s cannot be cut in %d on %s", shape_text(arena, &whole->shape), ranks,
               cut_text(arena, cut));
    if (cut->resize)
        whole = logical_resize(arena, whole, cut->vocab_axis, cut->resize);

    const Logical *parts[MAX_SECTIONS] = {whole};
    for (int64_t i = 0, start = 0; i < cut->section_count; i++)
        for (int other = 0; other < ranks; other++) {
            int64_t width = width_of(cut, whole->shape.size[cut->axis], i, other, ranks);
            if (other == rank)
                parts[i] = logical_narrow(arena, whole, cut->axis, start, width);
            start += width;
        }
    return logical_join(arena, parts, (size_t)cut->section_count, cut->axis);
}
