/* How many rows a view's vocabulary has. A job pads the true size to a multiple of vocab_multiple x mp, so
 * the whole tensor changes with mp. Stored padding rows are kept where they fit; new ones are zero. */
#include <inttypes.h>
#include <sys/param.h>

#include "reshard/plan/taken.h"

/* The job's size, or 0 if it cannot be determined. */
static int64_t derive_rows(Plan *plan, int64_t stored)
{
    Facts *facts = &plan->facts;
    int64_t vocab = facts_count(facts, "vocab");
    int64_t multiple = facts_count(facts, "vocab_multiple");
    /* Whole tensors keep the padding of the job that saved them. */
    int64_t source_mp = facts_count(facts, "padded_for_mp");
    source_mp = source_mp ? source_mp : plan->model->sizes.mp;
    bool user_knows = plan->model->options->vocab && multiple;
    if (facts_count(facts, "padded_vocab"))
        return facts_count(facts, "padded_vocab");
    if (!user_knows && (plan->sizes.mp == source_mp || value_is_true(facts_get(facts, "vocab_fixed"))))
        return stored;
    if (!multiple || vocab)
        return multiple ? roundup(vocab, multiple * plan->sizes.mp) : 0;

    /* The stored size bounds the true one, and both bounds may lead to the same size. */
    int64_t step = multiple * source_mp;
    int64_t rows = roundup(stored, multiple * plan->sizes.mp);
    return stored % step == 0 && rows == roundup(stored - step + 1, multiple * plan->sizes.mp) ? rows : 0;
}

static int64_t stored_rows(const Plan *plan, const Param *table)
{
    return table->value.whole->shape.size[plan->cuts[table->index]->vocab_axis];
}

static void check_rows(Plan *plan, const Param *param, const Param *first, int64_t rows)
{
    int64_t stored = stored_rows(plan, param);
    if (rows && stored != stored_rows(plan, first))
        refuse("%s and %s of %s differ in their number of rows, so they cannot be padded as one vocabulary; "
               "give one of them a rule without \"vocab\" in rules=FILE",
               first->name, param->name, plan->model->label);
    int64_t vocab = facts_count(&plan->facts, "vocab");
    if (stored < vocab)
        refuse("%s of %s has %" PRId64 " rows, too few for a vocabulary of %" PRId64
               "; give the true vocab=, or "
               "restore the missing shards",
               param->name, plan->model->label, stored, vocab);
    if (rows && rows < (vocab ? vocab : stored))
        refuse("%s of %s would lose rows that may be in use; give the true vocab=", param->name,
               plan->model->label);
}

int64_t plan_vocabulary(Plan *plan)
{
    Params tables = {0};
    FOR_EACH(param, plan->model->params)
        if (plan->cuts[(*param)->index]->is_vocab)
            PUSH(plan->arena, tables, *param);
    if (!tables.count)
        return 0;

    const Param *first = tables.items[0];
    int64_t stored = stored_rows(plan, first);
    int64_t rows = derive_rows(plan, stored);
    if (!rows)
        plan_notice(plan,
                    "%s does not record how its vocabulary is padded, so the %" PRId64 " stored rows are cut "
                    "evenly; if the job expects another number, give vocab= and vocab_multiple=",
                    plan->model->label, stored);
    int64_t resize = rows == stored ? 0 : rows;
    FOR_EACH(table, tables)
        check_rows(plan, *table, first, resize);
    option_take(plan, KEY_VOCAB);
    int64_t multiple = facts_count(&plan->facts, "vocab_multiple");
    if (multiple && (rows ? rows : stored) % (multiple * plan->sizes.mp) == 0)
        option_take(plan, KEY_VOCAB_MULTIPLE);
    facts_give_count(&plan->facts, "padded_vocab", rows ? rows : stored);
    return resize;
}
