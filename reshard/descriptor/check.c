/* Where the shards do not record the QKV order, a descriptor's `version` is the only record of it. So one
 * that was not used is never passed over in silence. */
#include "reshard/descriptor/search.h"

static Facts facts_at_version(Arena *arena, const Checkpoint *checkpoint, Object *version)
{
    Facts facts = model_facts(arena, &checkpoint->model);
    facts_give(&facts, "descriptor_version", version);
    return facts;
}

/* Whether a descriptor's version would decide how any tensor is cut. */
static bool heeds_version(Arena *arena, const Checkpoint *checkpoint)
{
    Facts blocks = facts_at_version(arena, checkpoint, object_int(arena, 0));
    Facts by_head = facts_at_version(arena, checkpoint, object_int(arena, 2));
    if (object_equal(facts_get(&blocks, "qkv"), facts_get(&by_head, "qkv")))
        return false;
    FOR_EACH(param, checkpoint->model.params)
        if (param_rule(*param, checkpoint->model.family, &blocks) !=
            param_rule(*param, checkpoint->model.family, &by_head))
            return true;
    return false;
}

static bool has_version(const Checkpoint *checkpoint)
{
    return !object_is_none(object_get(checkpoint->model.given, "descriptor_version")) ||
           !object_is_none(object_get(checkpoint->model.evidence.root, "checkpoint_version"));
}

typedef struct {
    Arena *scratch;
    Checkpoint *checkpoint;
    bool heeds_version;
    bool is_guess; /* no file records the QKV order */
} Judge;

static Judge judge_of(Arena *scratch, Checkpoint *checkpoint)
{
    bool heeds = heeds_version(scratch, checkpoint);
    return (Judge){scratch, checkpoint, heeds, heeds && !has_version(checkpoint)};
}

static bool says_otherwise(const Judge *judge, Object *version)
{
    if (object_is_none(version) || !judge->heeds_version)
        return false;
    Facts facts = facts_at_version(judge->scratch, judge->checkpoint, version);
    return !object_equal(facts_get(&facts, "qkv"), facts_get(&judge->checkpoint->facts, "qkv"));
}

static void report(Folder *folder, bool refuses, const char *cause, const char *way_out)
{
    const char *text = arena_printf(
        folder->arena, "%s, so the QKV order in %s is not certain; %s, or give qkv=blocks or qkv=interleaved",
        cause, folder->label, way_out);
    if (refuses)
        refuse("%s", text);
    doubts_add(folder->arena, &folder->doubts, "%s", text);
}

static void judge_unreadable(const Judge *judge, const Suspect *suspect)
{
    Folder *folder = judge->checkpoint->folder;
    const Home *home = &suspect->home;
    bool is_damaged = suspect->kind == PROBE_DAMAGED;
    const char *cause = arena_printf(judge->scratch, "%s; it %s a DeepSpeed descriptor", suspect->problem,
                                     is_damaged ? "looks like" : "may be");
    if (judge->is_guess)
        report(folder, is_damaged && (home->is_in_source || home_is_near(home)), cause,
               "fix it or move it away");
    else if (is_damaged && home->is_in_source)
        doubts_add(folder->arena, &folder->doubts, "%s, and is shown unchanged; fix it or move it away",
                   cause);
}

/* It lists files of these shards' names: in a folder that is gone, as after a tag was renamed; in another
 * tag, which the same job probably saved; or here, in a form that is read only if it is the source. */
static void judge_unused(const Judge *judge, const Suspect *suspect)
{
    Arena *scratch = judge->scratch;
    Folder *folder = judge->checkpoint->folder;
    const Home *home = &suspect->home;
    const char *own = judge->checkpoint->model.evidence.shard;
    if (judge->checkpoint->model.templates.descriptor || !own ||
        strcmp(path_base(own), path_base(suspect->listed)) != 0)
        return;
    Resolved resolved;
    bool is_here = suspect->shard && site_resolve(scratch, folder->site, folder->path, own, &resolved) &&
                   !strcmp(suspect->shard, resolved.path);
    bool is_of_another = suspect->shard && !is_here;
    if (is_of_another && !(judge->is_guess && home->is_in_source))
        return;
    const char *cause = arena_printf(scratch, "%s lists %s%s", suspect->name, suspect->listed,
                                     suspect->shard ? "" : ", which is not there,");
    if (says_otherwise(judge, suspect->version))
        report(folder,
               judge->is_guess && !is_of_another && (is_here || home->is_in_source || home_is_near(home)),
               arena_printf(scratch, "%s with the version %s", cause, value_text(scratch, suspect->version)),
               is_here ? "give that file as the source" : "write a descriptor that lists these shards");
    else if (is_here && home->is_in_source)
        doubts_add(folder->arena, &folder->doubts,
                   "%s, and is shown unchanged; to have its paths point into the view, give it as the source",
                   cause);
}

/* Passed through, it would name files that the view lacks, or only some of its ranks. */
static void refuse_stray(const Folder *folder, const Descriptor *descriptor, const Checkpoint *checkpoint)
{
    FOR_EACH(shard, descriptor->shards) {
        const Name *name = folder_name(folder, *shard);
        if (name && name->claimed)
            refuse("%s%s lists %s, which is part of a %s checkpoint; DeepSpeed loads none through a "
                   "descriptor, so move the descriptor away",
                   folder->label, descriptor->file, name->name, checkpoint->model.family->name);
    }
}

void descriptor_check(Folder *folder)
{
    if (!folder->checkpoints.count)
        return;
    Arena *scratch = arena_child(folder->arena);
    Checkpoint *first = folder->checkpoints.items[0];
    descriptor_find(folder);
    /* Where the shards lie in folders of their own, nothing has been searched yet. */
    bool goes_up = !folder->descriptors && !has_version(first) && heeds_version(scratch, first);
    const DescriptorSearch *search = descriptor_search(folder, goes_up);
    if (search->found && search->is_in_source && !first->model.templates.descriptor)
        refuse_stray(folder, search->found, first);
    for (size_t i = 0; search->suspects.count && i < folder->checkpoints.count; i++) {
        Judge judge = judge_of(scratch, folder->checkpoints.items[i]);
        FOR_EACH(suspect, search->suspects)
            (suspect->problem ? judge_unreadable : judge_unused)(&judge, suspect);
    }
    arena_clear(scratch);
}
