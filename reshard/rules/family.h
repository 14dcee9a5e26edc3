/* A family is everything ckptfs knows about one kind of checkpoint, read from a rules file and those that it
 * extends. docs/rules.md describes the files. In every list the family's own entries precede inherited ones.
 */
#pragma once

#include "reshard/rules/architecture.h"
#include "reshard/rules/conversion.h"
#include "reshard/rules/name_map.h"
#include "reshard/tensor/cut.h"

/* Patterns of the file beside each shard that holds its optimizer; `*` and {rank} are the shard's. */
typedef struct {
    const char *ranks; /* NULL if there is no such file */
    const char *alone; /* with one rank, if it is named otherwise then */
} TrainerState;

typedef struct Family Family;
typedef VECTOR(const Family *) Families;

/* A family with one architecture. */
typedef struct {
    const char *architecture;
    const char *model_type; /* or NULL */
    struct FamilyFiles *files;
} Variant;

/* Reads it on first use, since a mount needs few of them. Any thread may call it. */
const Family *variant_family(const Variant *variant);
/* Its architecture's `distance`, without reading the variant. */
size_t variant_distance(const Variant *variant);

struct Family {
    const char *name;
    Strings lineage;    /* the names of all it extends */
    const Expr *detect; /* not inherited; NULL if it is never detected */

    const char *layout; /* the code that knows its folder */
    Strings shards;     /* patterns of file names, with {rank} */
    Strings weights;    /* the keys under which a shard may hold the model */
    Strings hidden;     /* patterns of files that would be wrong in a view */
    Strings neighbours; /* the files that its expressions read */

    Strings weight_files;     /* patterns of further files of weights, with {rank} */
    Strings opaque_optimizer; /* patterns of optimizer files that can only be dropped */
    TrainerState trainer_state;

    Map facts;
    Strings users_facts;  /* those that the user's file defines */
    Strings unused_facts; /* of these, the ones that nothing reads */
    Checks require;       /* of the source */
    Checks limits;        /* of a view */
    Checks notices;       /* of a view; these only warn */
    Checks doubts;        /* of the source, once a view relies on its cuts */
    VECTOR(Rule) rules;

    Strings same;           /* paths on which the shards of one checkpoint agree */
    Strings private_state;  /* patterns of paths outside the model that differ by rank */
    Strings optimizer_keys; /* top-level keys that optimizer=drop sets to None */
    VECTOR(Strings)
    optimizer_groups;        /* patterns of the tensors in each, where its state does not show that */
    Strings untrained;       /* patterns of tensors that are in none */
    bool halves_first_group; /* three groups are two, with each stage's first cut in the middle */
    Assignments flags;       /* the command line of a job that loads a view */
    Assignments rewrites;
    ConfigRewrites configs;

    /* For layouts whose stages and expert ranks renumber. */
    Strings layers;  /* patterns of tensors, with {layer} */
    Strings experts; /* likewise, with {expert} */
    Strings first_stage, last_stage;
    const char *tied_head; /* the last stage's name for its copy of `tied_to`; slashes separate nested keys */
    const char *tied_to;
    Assignments stage_rewrites; /* made only if the stages change; null sets None */

    Strings quant_int8; /* four patterns, in the order of a layer's scales */
    Strings quant_rows;
    Strings
        quant_linear; /* those that match one pattern, with the same text for its first `*`, go together */
    Assignments quant_config; /* the quantization_config that describes those in a view */

    Architecture architecture;
    Framework framework;
    VECTOR(Variant) variants; /* for each architecture that its framework can hold; none in a variant */
    NameMap names;            /* to the canonical tensors */
    AllowList allowed;
    TargetFiles target;

    /* From the names in Megatron's distributed format to the model's, and on to those in a view's files. */
    struct {
        NameMap stacks; /* outermost first; each `name` ends in the `*` that is numbered */
        NameMap model, view;
        NameMap modules; /* those that it names otherwise than the model does */

        NameMap keys;    /* the way back, but for stacks and modules */
        NameMap objects; /* the blank ones that a job asks for beside a tensor */

        NameMap order, layer_order;  /* in which a job makes its parameters; these hold nothing */
        Assignments args;            /* what Megatron-LM calls the settings in a run_config.yaml */
        Assignments run_config;      /* that file, for a converted model */
        Assignments config_rewrites; /* of the settings that it has */
    } torch_dist;
};

/* Whether some rule names the tensor, whatever its condition. */
bool family_names(const Family *family, const char *tensor);

/* The first rule that covers the tensor, or NULL. */
const Rule *family_rule(const Family *family, Facts *facts, const char *tensor);

static inline bool family_has_layout(const Family *family, const char *layout)
{
    return family->layout && !strcmp(family->layout, layout);
}

static inline bool family_is_hugging_face(const Family *family)
{
    return family_has_layout(family, "hf");
}

static inline bool family_has_name_map(const Family *family)
{
    return family->architecture.tensors.count > 0;
}

/* The variant for this `model_type`, or else the family itself. A user's architecture comes before a
 * built-in one of the same type. */
const Family *family_of_type(const Family *family, const Object *model_type);
/* The variant for the architecture of this name, or NULL. */
const Family *family_of_architecture(const Family *family, const char *name);
