/* A plan is one view of one checkpoint: the sizes, how every tensor is cut, and the list of virtual files.
 * Making it finds every reason to refuse the view, but lays out no file. Immutable once made.
 */
#pragma once

#include "reshard/scan/checkpoint.h"

typedef struct VirtualFile VirtualFile;

struct VirtualFile {
    const char *path; /* relative to the checkpoint's folder; "../name" stands in for a file above it */

    /* Lays it out. Runs on any thread, so it only reads the plan. */
    const Recipe *(*build)(Arena *arena, const VirtualFile *file);
    const void *subject; /* for `build` */
    Grid place;          /* likewise: the rank it is for */

    const char *rank;   /* that place, for people; NULL unless it is a shard */
    Strings sources;    /* names of the files it is made from; if empty, all the checkpoint's */
    const char *origin; /* for a rewritten file, the neighbour whose owner and mode it has */
    bool is_tracker;
    const Plan *plan;
};

typedef struct {
    const char *path;
    Object *value;
} Setting;

typedef VECTOR(Setting) Settings;

struct Plan {
    Arena *arena;
    const Checkpoint *checkpoint;
    View view;
    const char *location; /* the absolute path of the folder in this view */

    Grid sizes;
    Facts facts;       /* of the view; only while the plan is being made */
    Cut *cuts;         /* by the index of a param */
    Settings rewrites; /* for every shard that has these paths */
    void *state;       /* the layout's own */

    VECTOR(VirtualFile) files;
    Strings notices; /* what a user of this view should be told */
};

/* A refusal that is about `mp` lists the sizes that would do. */
const Plan *plan_make(Arena *arena, const Checkpoint *checkpoint, const View *view, const char *location);

/* The values of `mp` with which the rest of the view can be presented, smallest first. */
size_t plan_valid_sizes(Arena *arena, const Checkpoint *checkpoint, const View *view, int sizes[MAX_RANKS]);

/* One rank's piece of a model tensor, in the view's type. */
const Logical *plan_piece(Arena *arena, const Plan *plan, const Param *param, int rank);

/* ---- For the stages of planning, and for layouts ---- */

void plan_add(Plan *plan, VirtualFile file);
void plan_notice(Plan *plan, const char *format, ...) PRINTF_LIKE(2, 3);

/* Refuses for a reason that another `mp` may not have. */
_Noreturn void plan_refuse_size(const char *format, ...) PRINTF_LIKE(1, 2);

/* Refuses if the view changes a size that is not among `changeable`, such as "pp ep". */
void plan_allow_only(const Plan *plan, const char *changeable);

/* Gives `padded_vocab` its value, and returns the rows that vocabularies get; 0 to keep those stored. */
int64_t plan_vocabulary(Plan *plan);
