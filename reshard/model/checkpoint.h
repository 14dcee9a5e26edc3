/* A checkpoint: the files of one save, understood. Immutable once its reader has read it. */
#pragma once

#include "reshard/model/join.h"
#include "reshard/model/model.h"
#include "reshard/model/weights.h"
#include "reshard/options/keys.h"
#include "reshard/store/folder.h"

/* The sizes at which a job can load a layout's files as they are. */
typedef enum { LOADS_AT_ITS_SIZES, LOADS_AT_ITS_DP, LOADS_AT_ANY_SIZE } LoadsAt;

/* The code that reads one layout. Everything else about a family is data. */
typedef struct {
    const char *layout; /* as families name it; readers whose families are the same share one */

    /* Adds a checkpoint for each that the folder's names suggest, and claims their files. Opens no shard. */
    void (*find)(Folder *folder);

    /* Opens the shards, sets the sizes, adds the weights, then calls checkpoint_identify() and _join(). */
    void (*read)(Checkpoint *checkpoint);

    /* The name of the writer that presents a view with no as=. If NULL, that is named after its layout. */
    const char *(*default_writer)(const Model *model, const View *view);

    /* For a folder in which no reader found anything: refuses if it nearly is this layout. May be NULL. */
    void (*refuse_passed_over)(const Folder *folder);

    /* For verify: parses the files that `read` leaves until their first use, and returns the refusals. May be
     * NULL. */
    Strings (*check_deferred)(Arena *arena, const Checkpoint *checkpoint);

    /* Makes the layout a fallback: its files are a checkpoint only in a source with no other kind, and pass
     * through elsewhere. Says whether the folder lists any. `find` must then wait for the need `any_model`.
     * May be NULL. */
    bool (*is_fallback_in)(const Folder *folder);

    LoadsAt loads_at;
    const char *adapter; /* what messages call its files, if they are no model until lora=merge; else NULL */
    bool omits_tied;     /* a tied matrix may be saved under only one of its names */
} Reader;

struct Checkpoint {
    Folder *folder;
    const Reader *reader;
    Model model;
    const char *optimizer; /* the kind of optimizer state it has, as inspect names it; NULL for none */

    /* For the scan's thread only. */
    const char *pattern; /* that its shards' names follow, if that narrows down the family */
    Families nominees;   /* if the reader has picked the families to consider, of any layout */
    Facts facts;
    struct Optimizer *optimizer_state; /* see optimizer/state.h */
    struct ZeroFiles *zero_files;      /* see layout/zero/zero.h */
};

/* `own` goes in the model's templates. */
Checkpoint *checkpoint_add(Folder *folder, const Reader *reader, void *own);

/* Widens `size` to include the rank in the name of a file of the folder. Refuses one that is too high. */
void size_include_rank(int *size, int64_t rank, const Folder *folder, const char *name);

/* Opens one file a rank, as a set of this checkpoint. */
ShardSet *checkpoint_open(Checkpoint *checkpoint, const char *const *paths, int ranks);

/* The families that detection will consider. */
Families checkpoint_candidates(const Checkpoint *checkpoint);

/* How many tensors the family has rules for, with the architecture that a config.json names. */
size_t checkpoint_count_covered(Checkpoint *checkpoint, const Family *family);

/* For a reader of whole tensors, whose files' names say nothing of the family: nominates those with rules for
 * the most tensors, or the catalog's `any`. Between equals, those of the layout "ranks" win. */
void checkpoint_nominate(Checkpoint *checkpoint);
/* Nominates `any`, unless the user has chosen a family. */
void checkpoint_nominate_any(Checkpoint *checkpoint);

/* Detects the family, and checks what it requires and that the shards belong together. */
void checkpoint_identify(Checkpoint *checkpoint);

/* Refuses unless every shard of `set` agrees with the first of `origin` on the family's "same" paths.
 * checkpoint_open() and checkpoint_identify() check that within each set. */
void model_check_same(Arena *arena, const Model *model, const ShardSet *origin, const ShardSet *set);

/* Joins the model and the tensors outside it. */
void checkpoint_join(Checkpoint *checkpoint);

/* Once it is read, adds to its folder's doubts. */
void checkpoint_doubt(Checkpoint *checkpoint);

/* Refuses if it is an adapter, which only lora=merge can present. The message calls it `label`. */
void checkpoint_refuse_adapter(const Checkpoint *checkpoint, const char *label);

/* Runs `work`, and returns its refusal, or NULL. Lack of memory is no fault of a file, and is passed on. */
const char *refusal_of(Arena *arena, void (*work)(void *), void *argument);
