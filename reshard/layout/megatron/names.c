/* How Megatron-LM names folders and model chunks. */
#include "reshard/layout/megatron/megatron.h"

const char *megatron_folder(Arena *arena, const Grid *sizes, const Grid *place)
{
    Buffer name = {0};
    buffer_printf(arena, &name, "mp_rank_%02d", place->mp);
    if (sizes->pp > 1)
        buffer_printf(arena, &name, "_%03d", place->pp);
    if (sizes->ep > 1)
        buffer_printf(arena, &name, "_%03d", place->ep);
    return name.items;
}

/* "mp=1,pp=2" */
static const char *place_text(Arena *arena, const Grid *sizes, const Grid *place)
{
    Buffer text = {0};
    buffer_printf(arena, &text, "mp=%d", place->mp);
    if (sizes->pp > 1)
        buffer_printf(arena, &text, ",pp=%d", place->pp);
    if (sizes->ep > 1)
        buffer_printf(arena, &text, ",ep=%d", place->ep);
    return text.items;
}

void megatron_add_to_ranks(Plan *plan, VirtualFile file)
{
    Arena *arena = plan->arena;
    const char *name = file.path;
    for (file.place.mp = 0; file.place.mp < plan->sizes.mp; file.place.mp++) {
        file.path = path_join(arena, megatron_folder(arena, &plan->sizes, &file.place), name);
        file.rank = place_text(arena, &plan->sizes, &file.place);
        plan_add(plan, file);
    }
}

const char *megatron_weights_key(Arena *arena, int virtual_stage, int vpp)
{
    return vpp > 1 ? arena_printf(arena, "model%d", virtual_stage) : "model";
}
