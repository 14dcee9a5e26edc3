#include "reshard/optimizer/verdict.h"

#include "reshard/format/words.h"

typedef enum {
    KEY_IS_ELEMENTWISE,
    KEY_IS_COUNT, /* or a scalar that the optimizer works out anew before it uses it */
    KEY_IS_OF_PIECE,
} KeyKind;

typedef struct {
    KeyKind kind;
    const char *keys;  /* each between spaces */
    const char *cause; /* for the last kind */
} KnownKeys;

static const KnownKeys known[] = {
    /* torch.optim, whose names DeepSpeed, Apex and Megatron-LM follow */
    {KEY_IS_ELEMENTWISE, " exp_avg exp_avg_sq max_exp_avg_sq exp_inf momentum_buffer square_avg grad_avg ",
     NULL},
    {KEY_IS_ELEMENTWISE, " acc_delta sum ax prev step_size variance ", NULL},
    {KEY_IS_COUNT, " step eta mu mu_product ", NULL},
    /* Transformer Engine, SwissArmyTransformer, bitsandbytes at 32 bits */
    {KEY_IS_ELEMENTWISE, " master_param shadow state1 state2 ", NULL},
    /* bitsandbytes, the usual LAMB in Python, transformers' Adafactor, 1-bit Adam */
    {KEY_IS_COUNT, " unorm_vec weight_norm adam_norm trust_ratio ", NULL},
    {KEY_IS_COUNT, " RMS tensor_size corrected_tensor_size server_chunk_size ", NULL},

    {KEY_IS_OF_PIECE, " row_var col_var exp_avg_sq_row exp_avg_sq_col ", "a factored moment"},
    {KEY_IS_OF_PIECE, " GG Q L R Q_L Q_R ", "a preconditioner"},
    {KEY_IS_OF_PIECE, " absmax1 absmax2 max1 max2 ", "the scale of an 8-bit moment"},
    {KEY_IS_OF_PIECE, " worker_error server_error ", "the error of 1-bit compression"},
    {KEY_IS_OF_PIECE, " lamb_coeff_freeze last_factor scaling_coeff ", "a coefficient of 1-bit LAMB"},
};

/* NULL if no list has it. */
static const KnownKeys *find_key(const char *key)
{
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (is_among(key, known[i].keys))
            return &known[i];
    return NULL;
}

bool is_state_key(const char *key)
{
    return find_key(key) != NULL;
}

/* Why the value is known not to be elementwise, or NULL. */
static const char *cause_of_refusal(const StateValue *value, const KnownKeys *row)
{
    if (row && row->kind == KEY_IS_OF_PIECE)
        return row->cause;
    if (value->form == FORM_SHAPED)
        return value->dtype->floating && value->dtype->size > 1 ? NULL : "a quantized moment with scales";
    if (row)
        return row->kind == KEY_IS_ELEMENTWISE ? "one number for a whole tensor" : NULL;
    return value->form == FORM_OWN_SCALAR ? "a number that differs between ranks" : NULL;
}

void verdict_add(Arena *arena, Verdict *verdict, const StateValue *value)
{
    const KnownKeys *row = find_key(value->key);
    const char *cause = cause_of_refusal(value, row);
    KeyKind expected = value->form == FORM_SHAPED ? KEY_IS_ELEMENTWISE : KEY_IS_COUNT;
    if (cause && !verdict->refusal)
        verdict->refusal = arena_printf(arena, "%s: the optimizer's %s of %s is %s, so it cannot be cut",
                                        value->file, value->key, value->param, cause);
    if (!cause && !verdict->doubt && (!row || row->kind != expected))
        verdict->doubt = arena_printf(
            arena, "%s: the optimizer's state %s is not known, and is %s", value->file, value->key,
            value->form == FORM_SHAPED
                ? "cut like its parameter, which is right only if it is elementwise"
                : "copied, which is right only if it does not describe a rank's piece");
}

void optimizer_check(const char *problem)
{
    if (problem)
        optimizer_refuse("%s", problem);
}

void verdict_apply(Plan *plan, const Verdict *verdict)
{
    if (verdict->refusal)
        refuse("%s; keep the source's sizes, or give optimizer=drop", verdict->refusal);
    if (verdict->doubt)
        doubts_add(plan->arena, &plan->doubts, "%s; optimizer=drop leaves it out", verdict->doubt);
}
