/* How one tensor is divided among tensor-parallel ranks: a rule with its expressions worked out.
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

#include "reshard/family/family.h"
#include "reshard/model/logical.h"
#include "reshard/view/options.h"

enum { NOT_CUT = -1 };

typedef struct {
    int64_t axis; /* or NOT_CUT */
    Copies copies;
    int64_t sections[MAX_SECTIONS]; /* relative sizes, in lowest terms */
    int64_t section_count;          /* at least 1 if there is an axis */
    const char *unit;               /* the fact that counts what may not be cut, or NULL */
    int64_t units;                  /* its value; 0 if unknown */
    bool is_vocab;
    int64_t resize; /* the size that the axis is given before cutting; 0 to keep it */
} Cut;

/* `shape` is a piece's or the whole tensor's. A NULL rule means equal copies. */
Cut cut_from_rule(const Rule *rule, Facts *facts, const char *tensor, const Shape *shape);

/* Whether both give every rank the same piece. */
bool cut_equal(const Cut *a, const Cut *b);

/* For people: "axis 0 in sections 1:1:1", "equal copies". */
const char *cut_text(Arena *arena, const Cut *cut);

/* "attention heads" for the fact `heads`, and so on. */
const char *cut_unit_text(const Cut *cut);

/* The whole tensor, from one piece a rank, all of one shape and type. */
const Logical *cut_join(Arena *arena, const Cut *cut, const Logical *const *pieces, int ranks,
                        Replicas replicas, const char *label);

/* Whether the whole tensor's axis can be divided so. Units are the caller's to check. */
bool cut_divides(const Cut *cut, const Shape *whole, int ranks);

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
