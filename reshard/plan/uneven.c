#include "reshard/plan/uneven.h"

#include <inttypes.h>

#include "reshard/model/wrappers.h"
#include "reshard/plan/taken.h"

typedef struct {
    int64_t heads; /* 0 if it is cut by rows whatever its size */
    int64_t grain;
} Units;

static int64_t count_on_rank(int64_t count, int rank, int ranks)
{
    return count / ranks + (rank < count % ranks);
}

static int64_t width_of(Units units, int64_t size, int rank, int ranks)
{
    if (units.heads && size % units.heads == 0)
        return size / units.heads * count_on_rank(units.heads, rank, ranks);
    if (size < units.grain)
        return count_on_rank(size, rank, ranks);
    return count_on_rank(size / units.grain, rank, ranks) * units.grain +
           (rank == ranks - 1 ? size % units.grain : 0);
}

static const Cut *divide(Arena *arena, const Cut *stored, Units units, int ranks)
{
    int64_t *widths = NEW_ARRAY(arena, int64_t, (size_t)(stored->section_count * ranks));
    for (int64_t i = 0; i < stored->section_count; i++) {
        int64_t size = cut_section_size(stored, i);
        for (int rank = 0; rank < ranks; rank++)
            widths[i * ranks + rank] = width_of(units, size, rank, ranks);
    }
    return cut_listed(arena, stored->axis, widths, stored->section_count, ranks);
}

static bool is_cut_by_rows(Plan *plan, const Param *param)
{
    const Object *patterns = facts_get(&plan->facts, "$cut_by_rows");
    const char *name = name_unwrapped(plan->arena, param_owner(param)->name);
    for (int64_t i = 0; object_at(patterns, i); i++) {
        const char *pattern = object_text(object_at(patterns, i));
        if (!pattern || pattern_problem(pattern))
            refuse("the fact `$cut_by_rows` must be a list of patterns; fix that in rules=FILE");
        if (pattern_match(pattern, name, NULL))
            return true;
    }
    return false;
}

static Units find_units(Plan *plan, const Param *param)
{
    int64_t grain = facts_count(&plan->facts, "$cut_grain");
    Units units = {.grain = grain ? grain : 1};
    if (is_cut_by_rows(plan, param))
        return units;
    int64_t given = plan->model->options->kv_heads;
    option_take(plan, given ? KEY_KV_HEADS : KEY_CONFIG);
    units.heads = given ? given : facts_count(&plan->facts, CUT_HEADS);
    if (!units.heads)
        refuse("%s: AutoTP cuts %s between key-value heads, and ckptfs found no number for them; give "
               "kv_heads=, or config=PATH if the source has no config.json",
               plan->model->label, param->name);
    return units;
}

const Cut *plan_uneven_cut(Plan *plan, const Param *param)
{
    const Cut *stored = param->cut;
    int mp = plan->sizes.mp;
    if (mp == stored->ranks)
        return stored;
    if (mp == 1)
        return divide(plan->arena, stored, (Units){.grain = 1}, mp);

    Units units = find_units(plan, param);
    if (!cut_equal(divide(plan->arena, stored, units, stored->ranks), stored))
        refuse("%s of %s is not cut as AutoTP cuts it with %" PRId64
               " key-value heads and a grain of %" PRId64
               " rows; give the true kv_heads=, or say how it is cut in rules=FILE",
               param->name, param->files[0], units.heads, units.grain);
    const Cut *cut = divide(plan->arena, stored, units, mp);
    for (int64_t i = 0; i < cut->section_count * mp; i++)
        if (!cut->widths[i])
            plan_refuse_size("mp=%d would leave a rank none of %s of %s, which has too few heads or rows", mp,
                             param->name, plan->model->label);
    return cut;
}
