#include "reshard/model/join.h"
#include "reshard/pass/pass.h"
#include "reshard/pass/rename.h"

const Model *pass_dialect(Arena *arena, const Model *source, const View *view)
{
    if (!source->view_names)
        return source;
    /* A tensor that no rule knows may be one that the map should have renamed. */
    model_require_cuts(arena, source);
    Facts facts = model_facts(arena, source);
    if (*view->dialect)
        facts_give(&facts, "dialect", object_string(arena, view->dialect));
    Model *renamed = arena_copy(arena, source, sizeof *source);
    model_clear(renamed);
    names_fuse(source->view_names, &facts, source, renamed);
    return renamed;
}
