/* A model: named logical tensors, and all else that a view needs of a checkpoint.
 *
 * A reader fills one in. From then on it is immutable: a pass makes a new one, and shares what it leaves
 * alone.
 */
#pragma once

#include "reshard/options/keys.h"
#include "reshard/rules/family.h"
#include "reshard/store/shards.h"
#include "reshard/tensor/cut.h"

/* The degrees of parallelism, or one place among them. */
typedef struct {
    int mp, pp, vpp, ep, dp;
} Grid;

/* A tensor on all tensor-parallel ranks. */
typedef struct {
    const Logical *whole;   /* if its cut is unknown or its copies are private, the first piece */
    const Logical **pieces; /* by source rank */
} Sharded;

/* A whole tensor that is its own only piece. */
Sharded on_one_rank(Arena *arena, const Logical *tensor);

/* A tensor that an optimizer keeps for a parameter, and that is shaped like it. */
typedef struct {
    Object *key; /* "exp_avg" and the like; NULL for the master weights */
    Sharded value;
    const Object *stored; /* what rank 0 pickled, if that was this tensor alone */
    bool is_unsplit; /* under ZeRO 1 and 2, a rank has all of it if its partition has any of the parameter */
} State;

/* One entry of a state dict. */
struct Param {
    const char *name;         /* as a job with one stage would call it; nested keys joined by dots */
    const char *source_name;  /* before the dialect renamed it; the rules and messages use this one */
    size_t index;             /* in the model */
    const char *key;          /* in the innermost dict */
    VECTOR(Member) nest;      /* the dicts around it within the weights, outermost first */
    const char *const *files; /* each rank's, for messages */
    int ranks;
    bool is_expert; /* from an expert's own file; see Model's `has_expert_files` */

    Object **stored;     /* what each rank pickled; NULL if it comes from no pickle */
    Sharded value;       /* zeroed if the entry is not a tensor */
    VECTOR(State) state; /* a tied entry's is its owner's */
    const Rule *rule;    /* NULL if none covers it */
    const Cut *stated;   /* what the files say, which only a user's rule overrides; or NULL */
    const Cut *cut;      /* shared with other params */

    Param *tied;                           /* the first entry that is the same tensor, or NULL */
    Params aliases;                        /* the entries tied to this one */
    const struct QuantizedRows *quantized; /* if `value` is decoded from integers; see quantized.h */
};

/* What the source has beside weights and optimizer state. A writer starts each file from these. */
typedef struct {
    VECTOR(ShardSet *) sets;             /* the first is the one that key() looks into */
    const struct Descriptor *descriptor; /* one that lists the shards, or NULL */
    const struct RankTemplates *ranks;   /* for the writer of one file a rank; or NULL */
    void *own;                           /* what a reader keeps for the writer of its own layout */
} Templates;

typedef struct {
    const char *label; /* for messages: "release/" */
    Params params;
    Map by_name;
    struct Storages *storages; /* see weights.h */
    Grid sizes;
    bool has_expert_files; /* each expert has its own, so ep= needs no rules */
    bool is_dequantized;   /* the reader has turned codes and scales into floats */
    Templates templates;

    const Family *family;
    /* What its facts are evaluated over. */
    Evidence evidence;
    Object *args;  /* what stands for the first shard's, if that has none; or NULL */
    Object *given; /* a DICT of the facts that the reader settles */
    const SourceOptions *options;
    const struct Description *description; /* if the scan was asked for one, and found it */
    Strings tokenizer;                     /* likewise: the paths of its files, each among the neighbours */

    /* Only in a model of canonical tensors. */
    Object *settings;  /* a DICT of those that are known */
    Strings essential; /* those on which its output depends */

    const NameMap
        *view_names; /* to the names that the files of its own layout have, if those differ; else NULL */

    const char *optimizer_problem; /* why the params' `state` is incomplete, or NULL */
    bool optimizer_is_mixed;       /* that problem is that its files come from different saves */
    bool state_is_inferred;        /* no file says where each param's lies; see masters_check() */
} Model;

/* An empty model on one rank. */
Model model_new(Arena *arena, const char *label, const SourceOptions *options);
/* Removes the params, and keeps the rest. */
void model_clear(Model *model);
/* Adds an entry, with its name as its key; the caller fills in the rest. A name may be added only once. */
Param *model_add(Arena *arena, Model *model, const char *name, const char *const *files, int ranks);

/* The first takes a param out of `by_name`. The second removes all such from the model and its shard sets. */
void model_forget(Arena *arena, Model *model, const Param *param);
void model_remove_forgotten(Model *model);

/* Makes `alias` another name of `owner`'s tensor. */
void param_tie(Arena *arena, Param *alias, Param *owner);

static inline const Param *param_owner(const Param *param)
{
    return param->tied ? param->tied : param;
}

/* The type of the largest floating tensor, if the kernels know it; else NULL. */
const DType *model_main_type(const Model *model);

/* With any padding; 0 if the model has no vocabulary. */
int64_t model_vocabulary_rows(const Model *model);

/* NULL if it has none under this key. */
const State *param_state(const Param *param, const Object *key);
/* For readers. Does nothing if the param has such state: of several stages that hold it, the first counts. */
void param_add_state(Arena *arena, const Param *param, State state);
/* Every term of a sum has the same gradient, so the moments of a summed parameter are equal copies. */
const Cut *state_cut(const State *state, const Cut *of_param);

/* ---- Facts ---- */

/* Lets facts see the first shard, and rank 0's piece of each tensor. */
void model_collect_evidence(Arena *arena, Model *model);

/* The facts of the job that saved it. */
Facts model_facts(Arena *arena, const Model *model);
/* The same under another family, or for a job of other sizes. */
Facts model_facts_for(Arena *arena, const Model *model, const Family *family, const Grid *sizes);
/* As model_facts(), had this option not been given. */
Facts model_facts_without(Arena *arena, const Model *model, OptionKey key);
/* As model_facts(), but they see whole tensors, as settings must. */
Facts model_facts_of_wholes(Arena *arena, const Model *model);
/* The value of an option that gives the fact of its name; NULL if it was not given. */
Object *model_option(Arena *arena, const Model *model, OptionKey key);

/* The size that one of KEY_MP to KEY_DP names. */
int grid_size(const Grid *sizes, OptionKey key);
/* "mp=4,pp=2": every size above 1, and mp always. */
const char *grid_text(Arena *arena, const Grid *sizes);
