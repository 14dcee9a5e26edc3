/* A checkpoint: the files of one save, understood. Immutable once its layout has read it. */
#pragma once

#include "reshard/scan/folder.h"

/* The degrees of parallelism, or one place among them. */
typedef struct {
    int mp, pp, vpp, ep, dp;
} Grid;

typedef struct Plan Plan;
typedef struct Descriptor Descriptor;

/* The code that knows one arrangement of files. Everything else about a family is data. */
typedef struct {
    const char *name;

    /* Adds a checkpoint for each that the folder's names suggest, and claims their files. Opens no shard. */
    void (*find)(Folder *folder);

    /* Opens the shards, sets the sizes, gathers the model, then calls checkpoint_identify() and _lift(). */
    void (*read)(Checkpoint *checkpoint);

    /* Refuses a plan that these files cannot express; else adds its virtual files. Lays none of them out. */
    void (*place)(Plan *plan);

    /* Gives a checkpoint that as= has made up the `state` that place() needs. NULL if it needs none. */
    void (*adopt)(Checkpoint *checkpoint);
} Layout;

struct Checkpoint {
    Folder *folder;
    const Layout *layout;
    void *state;                  /* the layout's own */
    const char *pattern;          /* that its shards' names follow, if that narrows down the family */
    const Descriptor *descriptor; /* one that lists its shards, or NULL */

    Grid sizes;
    VECTOR(ShardSet *) sets; /* the first is the one that key() looks into */
    Model model;
    const char *optimizer;         /* the kind of optimizer state it has, for people; NULL for none */
    struct Optimizers *optimizers; /* see optimizer.h */

    VECTOR(const Family *) nominees; /* if the layout has picked the families to consider, of any layout */
    const Family *family;
    Evidence evidence;
    Object *given; /* a DICT of facts that the layout settles */
    Facts facts;   /* of the source; for the scan's thread only */
};

Checkpoint *checkpoint_add(Folder *folder, const Layout *layout, void *state);

/* Opens one file a rank, as a set of this checkpoint. */
ShardSet *checkpoint_open(Checkpoint *checkpoint, const char *const *paths, int ranks);

/* Whether the family is one that detection will consider. */
bool checkpoint_may_be(const Checkpoint *checkpoint, const Family *family);

/* Detects the family, and checks what it requires and that the shards belong together. */
void checkpoint_identify(Checkpoint *checkpoint);

/* Takes it to be of this family, unchecked. */
void checkpoint_assume(Checkpoint *checkpoint, const Family *family);

/* Refuses unless every shard of `set` agrees with the first of `like` on the family's "same" paths. Within
 * one set that is checked unasked. */
void checkpoint_check_same(const Checkpoint *checkpoint, const ShardSet *like, const ShardSet *set);

/* Lifts the model and the tensors outside it. */
void checkpoint_lift(Checkpoint *checkpoint);

/* The facts under `family`, for a job of these sizes. */
Facts checkpoint_facts(Arena *arena, const Checkpoint *checkpoint, const Family *family, const Grid *sizes);

/* "mp=4,pp=2": every size above 1, and mp always. */
const char *grid_text(Arena *arena, const Grid *sizes);
