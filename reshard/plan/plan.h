/* A plan is one view of one model: the sizes, how every tensor is cut, and the list of virtual files.
 * Making it finds every reason to refuse the view, but lays out no file. Immutable once made.
 */
#pragma once

#include <errno.h>

#include "reshard/base/doubts.h"
#include "reshard/model/model.h"

typedef struct Plan Plan;
typedef struct VirtualFile VirtualFile;

/* Lays out a file. Runs on any thread, so it only reads the plan. */
typedef const Recipe *Build(Arena *arena, const VirtualFile *file);

/* Which of a job's processes load a file. */
typedef enum {
    LOADED_BY_UNKNOWN,
    LOADED_BY_PLACE,   /* the one at its `place` */
    LOADED_BY_REPLICAS /* those at its `place` on any data-parallel rank */
} LoadedBy;

struct VirtualFile {
    const char *path; /* relative to the checkpoint's folder; "../name" stands in for a file above it */

    Build *build;
    const void *subject; /* for `build` */
    Grid place;          /* likewise: the rank it is for */
    LoadedBy loaded_by;

    const char *rank;   /* that place, for people; NULL unless it is a shard */
    Strings sources;    /* names of the files it is made from; if empty, all the checkpoint's */
    const char *origin; /* for a rewritten file, the neighbour whose owner and mode it has */
    bool is_tracker;
    const Plan *plan;
};

typedef struct {
    const char *path;
    Object *value;
} Field;

typedef VECTOR(Field) Fields;

struct Plan {
    Arena *arena;
    const Options *options;
    const Model *source; /* as it was read */
    const Model *model;  /* that, or what the passes make of it */
    View view;
    const char *location; /* the absolute path of the folder in this view */

    Grid sizes;
    Facts facts;      /* of the view; only while the plan is being made */
    const Cut **cuts; /* by the index of a param */
    /* Likewise; NULL for one that is not quantized. The writer sets those of its own files. */
    const Codec **codecs;
    CodecOptions codec_options;
    Fields rewrites;  /* for every shard that has these paths */
    bool moves_state; /* optimizer state is served anew, and not as it was saved; the writer sets this */

    VECTOR(VirtualFile) files;
    const char *tag, *tracked; /* under as=, their folder and the tracker's text; NULL for the target's own */
    Strings notices;           /* what a user of this view should be told */
    Doubts doubts;
    uint64_t taken; /* see taken.h */
};

/* The code that presents a plan in one layout. */
typedef struct {
    const char *name;

    /* Refuses a plan that these files cannot express; else adds its virtual files. Lays none of them out. */
    void (*add_files)(Plan *plan);

    CodecUse codecs;    /* those that its files have a place for, if any */
    ViewFormat format;  /* the value of format= that chooses it, if any */
    bool joins;         /* its files hold whole tensors, under names that no dialect changes */
    bool is_standalone; /* they hold the tokenizer too, so as= needs that, and no folder stays plain files */
    const struct Resumer *resumer; /* for optimizer=keep under as=; NULL if that is refused */
} Writer;

/* Settles the sizes, each tensor's cut and codec, and the rewrites: all that comes before the files. */
void plan_prepare(Plan *plan);

/* One rank's piece of a model tensor, in the view's type. */
const Logical *plan_piece(Arena *arena, const Plan *plan, const Param *param, int rank);

/* All of it, with the view's vocabulary and type; or all of its `state`, unless that is NULL. */
const Logical *plan_whole(Arena *arena, const Plan *plan, const Param *param, const State *state);

/* One rank's piece of its optimizer state, which keeps its type. */
const Logical *plan_state_piece(Arena *arena, const Plan *plan, const Param *param, const State *state,
                                int rank);
/* The shape of a piece, of the weights or of their state. */
Shape plan_piece_shape(const Plan *plan, const Param *param, int rank);

/* Whether process `rank` of a job of `ranks` is known to load the file. */
bool file_is_loaded_by(const VirtualFile *file, int rank, int ranks);

/* ---- For the stages of planning, and for writers ---- */

void plan_add(Plan *plan, VirtualFile file);

/* Adds the file of one tensor-parallel rank. The result is valid until the next file is added. */
VirtualFile *plan_add_shard(Plan *plan, const char *path, Build *build, const void *subject, int rank);

void plan_notice(Plan *plan, const char *format, ...) PRINTF_LIKE(2, 3);

/* Refuses, with the code WRONG_SIZE, for a reason that another `mp` may not have. */
enum { WRONG_SIZE = EDOM };
#define plan_refuse_size(...) refuse_code(WRONG_SIZE, __VA_ARGS__)

/* Takes dp= if the source's shards record a data-parallel size, which the view's then get. */
void plan_take_dp(Plan *plan);

/* Gives `padded_vocab` its value, and returns the rows that vocabularies get; 0 to keep those stored. */
int64_t plan_vocabulary(Plan *plan);
