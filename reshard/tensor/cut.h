/* How one tensor is divided among tensor-parallel ranks.
 *
 * A whole tensor is what a job with one rank would hold. With sections, say Q, K and V, each is cut on its
 * own:
 *
 *     whole     Q0 Q1 | K0 K1 | V0 V1
 *     rank 0    Q0 | K0 | V0
 *     rank 1    Q1 | K1 | V1
 *
 * Optimizer state is joined and cut with its parameter's Cut.
 */
#pragma once

#include "reshard/tensor/logical.h"

/* What the ranks hold of a tensor that is not cut. */
typedef enum {
    COPIES_EQUAL,   /* the same values */
    COPIES_SUM,     /* terms of a sum */
    COPIES_OWN,     /* private state, never compared */
    COPIES_UNKNOWN, /* no rule says; the pieces can only be served as they are */
} Copies;

enum { MAX_SECTIONS = 8 };

/* What to do with copies that should be equal and are not. */
typedef enum { REPLICAS_CHECK, REPLICAS_FIRST, REPLICAS_MEAN } Replicas;

enum { NOT_CUT = -1 };

typedef struct {
    int64_t axis; /* or NOT_CUT */
    Copies copies;
    int64_t sections[MAX_SECTIONS]; /* relative sizes, in lowest terms */
    int64_t section_count;          /* at least 1 if there is an axis */
    const char *unit;               /* the fact that counts what may not be cut, or NULL */
    int64_t units;                  /* its value; 0 if unknown */
    bool is_vocab;
    int64_t vocab_axis;
    int64_t resize; /* the size that the vocabulary is given before cutting; 0 to keep it */

    /* Pieces are equal, unless these list them for the number of ranks at hand. */
    const int64_t *widths; /* [section][rank], along the axis; or NULL */
    int ranks;
} Cut;

extern const Cut cut_replicated, cut_private, cut_unknown;

/* The cut into pieces of these `widths`, which it keeps. */
const Cut *cut_listed(Arena *arena, int64_t axis, const int64_t *widths, int64_t sections, int ranks);

/* The size of one section of such a cut, over all ranks. */
int64_t cut_section_size(const Cut *cut, int64_t section);

/* Whether both give every rank the same piece. */
bool cut_equal(const Cut *a, const Cut *b);

/* For people: "axis 0 in sections 1:1:1", "equal copies". */
const char *cut_text(Arena *arena, const Cut *cut);

/* "attention heads" for the fact `heads`, and so on. */
const char *cut_unit_text(const Cut *cut);

/* The whole tensor, from one piece a rank, all of one type and of the shapes that the cut gives. */
const Logical *cut_join(Arena *arena, const Cut *cut, const Logical *const *pieces, int ranks,
                        Replicas replicas, const char *label);

/* Whether the whole tensor's axis can be divided so. Units are the caller's to check. */
bool cut_divides(const Cut *cut, const Shape *whole, int ranks);

/* The shape of one rank's piece, if cut_divides(). */
Shape cut_piece_shape(const Cut *cut, const Shape *whole, int rank, int ranks);

/* One rank's piece. Of a sum, rank 0 takes all and the others zeros. */
const Logical *cut_piece(Arena *arena, const Cut *cut, const Logical *whole, int rank, int ranks);

/* One tensor from copies that should be equal. Refuses now if their CRCs differ; else reads will compare. */
const Logical *replicas_join(Arena *arena, const Logical *const *copies, int count, Replicas replicas,
                             const char *label);

/* The source rank in whose data a target rank's data starts. */
static inline int source_rank(int rank, int ranks, int source_ranks)
{
    return rank * source_ranks / ranks;
}

int64_t greatest_common_divisor(int64_t a, int64_t b);
