#include "reshard/plan/stages.h"

#include <string.h>

Stages stages_even(Arena *arena, int layers, int pp, int vpp)
{
    int model_chunks = pp * vpp;
    int *bounds = NEW_ARRAY(arena, int, (size_t)model_chunks + 1);
    for (int model_chunk = 0; model_chunk < model_chunks; model_chunk++)
        bounds[model_chunk + 1] =
            bounds[model_chunk] + layers / model_chunks + (model_chunk < layers % model_chunks);
    return (Stages){pp, vpp, bounds};
}

static Stages given_stages(Arena *arena, const View *view, int layers, int pp, int vpp, const char *label)
{
    int model_chunks = view->stage_bounds - 1;
    if (model_chunks != pp * vpp)
        refuse(
            "stages= divides %s in %d, but pp=%d and vpp=%d make %d; give the pp= and vpp= that go with it",
            label, model_chunks, pp, vpp, pp * vpp);
    if (view->stages[model_chunks] != layers)
        refuse("stages= ends at %d, but %s has %d layers; end it with that number",
               view->stages[model_chunks], label, layers);
    return (Stages){pp, vpp, arena_copy(arena, view->stages, (size_t)view->stage_bounds * sizeof(int))};
}

Stages stages_of_view(Arena *arena, const View *view, const Stages *source, int pp, int vpp,
                      const char *label)
{
    int layers = stages_layers(source);
    if (view->stage_bounds)
        return given_stages(arena, view, layers, pp, vpp, label);
    if (pp == source->pp && vpp == source->vpp)
        return *source;
    if ((int64_t)pp * vpp > MAX_RANKS)
        refuse("pp=%d and vpp=%d divide %s in more than %d", pp, vpp, label, MAX_RANKS);
    return stages_even(arena, layers, pp, vpp);
}

int stages_find(const Stages *stages, int layer)
{
    int first = 0;
    for (int last = stages_model_chunks(stages) - 1; first < last;) {
        int middle = (first + last) / 2;
        if (layer < stages->bounds[middle + 1])
            last = middle;
        else
            first = middle + 1;
    }
    return first;
}

bool stages_equal(const Stages *a, const Stages *b)
{
    return a->pp == b->pp && a->vpp == b->vpp &&
           !memcmp(a->bounds, b->bounds, ((size_t)stages_model_chunks(a) + 1) * sizeof(int));
}

const char *stages_text(Arena *arena, const Stages *stages)
{
    Buffer text = {0};
    for (int i = 0; i <= stages_model_chunks(stages); i++)
        buffer_printf(arena, &text, "%s%d", i ? ":" : "", stages->bounds[i]);
    return text.items;
}
