/* A model: named logical tensors, lifted from the shards that hold their pieces. */
#pragma once

#include "reshard/format/torch.h"
#include "reshard/model/cut.h"

typedef struct Param Param;
typedef VECTOR(Param *) Params;

/* One entry of a state dict, on all tensor-parallel ranks. */
struct Param {
    const char *name;         /* as a job with one stage would call it; nested keys joined by dots */
    size_t index;             /* in the model */
    const char *key;          /* in the innermost dict */
    VECTOR(Member) nest;      /* the dicts around it within the weights, outermost first */
    const char *const *files; /* each rank's, for messages */
    int ranks;
    Object **stored;        /* what each rank pickled; NULL if it comes from no pickle */
    const Logical **pieces; /* each rank's values; NULL if the entry is not a tensor */
    Param *tied;            /* the first entry that is the same tensor, or NULL */
    Params aliases;         /* the entries tied to this one */

    const struct QuantizedRows *quantized; /* if `pieces` are worked out from integers; see quantized.h */

    /* Set by model_lift(). */
    const Rule *rule; /* NULL if none covers it */
    Cut cut;
    const Logical *whole;
};

typedef struct {
    Params params;
    Map by_name;
    Map by_view;  /* params, by rank 0's view_key() */
    Map storages; /* of rank 0's params, by address */
} Model;

typedef struct {
    const char *file; /* relative to its folder */
    Source *source;   /* NULL for a document made up in memory */
    Document document;
} Shard;

/* Files that differ only in their tensor-parallel rank. */
typedef struct {
    Shard *shards;
    const char **names; /* each shard's, for messages */
    int ranks;
    Params params;               /* those gathered from them, in order */
    Map weights;                 /* every rank's dicts of weights, by address */
    VECTOR(struct Extra) extras; /* see extras.h */
} ShardSet;

/* A set of one document that torch did not save. `name` is for messages. */
ShardSet *shard_set_of(Arena *arena, Object *root, const char *name);

/* Turns the name that a file uses into the model's. */
typedef struct {
    const char *(*apply)(Arena *arena, const void *context, const char *name);
    const void *context;
} Rename;

/* Adds the entries of the dict at `path` (NULL: the documents themselves) to the model and to the set, and
 * refuses unless all ranks agree on their names. `rename` may be NULL. */
void model_gather(Arena *arena, Model *model, ShardSet *set, const char *path, const Rename *rename);

/* Adds an entry, with its name as its key; the caller fills in the rest. A name may be added only once. */
Param *model_add(Arena *arena, Model *model, const char *name, const char *const *files, int ranks);

/* Makes `alias` another name of `owner`'s tensor. */
void param_tie(Arena *arena, Param *alias, Param *owner);

/* Finds every tensor's rule and joins its pieces. Tensors with no rule are refused last, so the others are
 * there to be looked at. */
void model_lift(Arena *arena, Model *model, const Family *family, Facts *facts, const SourceOptions *options);

/* A tied tensor with no rule of its own takes that of another of its names. */
const Rule *param_rule(const Param *param, const Family *family, Facts *facts);

/* What two tensors have in common if they are the same elements in the same order. */
typedef struct {
    const Object *storage;
    const DType *dtype;
    int64_t offset;
    Shape shape;
    int64_t stride[MAX_AXES];
} ViewKey;

ViewKey view_key(const Tensor *tensor);
bool same_view(const Object *a, const Object *b);
