/* Cutting a tensor whose files list the widths of its pieces, as DeepSpeed's AutoTP would for other ranks.
 *
 * Each section is divided in units, and the first ranks get one more: 67 rows make 17, 17, 17 and 16. A unit
 * is a key-value head if their number divides the section and the name matches no pattern of the fact
 * `$cut_by_rows`. Else it is `$cut_grain` rows, and the last rank gets the rows that fill no unit.
 */
#pragma once

#include "reshard/plan/plan.h"

/* The fact under which a reader gives the number of key-value heads. kv_heads= overrides it. */
#define CUT_HEADS "$cut_heads"

/* Refuses if that would not give the source's own pieces at its own size, or leaves a rank nothing. */
const Cut *plan_uneven_cut(Plan *plan, const Param *param);
