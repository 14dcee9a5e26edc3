/* The input is a user's rules file: it is loaded, then its facts and rules are worked out over a small model.
 */
#include "reshard/format/text/json.h"
#include "reshard/rules/catalog.h"
#include "reshard/tensor/cut.h"
#include "tests/fuzz/harness.h"

static const char DOCUMENT[] =
    "{\"iteration\": 7, \"mp_world_size\": 2, \"args\": {\"num_attention_heads\": 4}}";

static const NamedTensor tensors[] = {
    {"word_embeddings.weight", &(Logical){NULL, FLOAT16, {2, {16, 8}}}},
    {"transformer.layers.0.attention.query_key_value.weight", &(Logical){NULL, FLOAT16, {2, {12, 8}}}},
    {"transformer.layers.0.attention.dense.weight", &(Logical){NULL, FLOAT16, {2, {8, 4}}}},
    {"transformer.layers.10.adapter.up.weight", &(Logical){NULL, FLOAT32, {2, {6, 8}}}},
    {"gain", &(Logical){NULL, FLOAT32, {0, {0}}}},
};

/* Every run reads all the built-in files again, so these stand in for them. */
const struct EmbeddedRules embedded_rules[] = {
    {"files.json", "{\"family\": \"deepspeed-files\", \"layout\": \"ranks\", \"facts\": {\"heads\": 4}}"},
    {"model.json",
     "{\"family\": \"deepspeed\", \"extends\": \"deepspeed-files\", \"detect\": \"heads > 0\","
     " \"tensors\": [{\"match\": \"*.dense.weight\", \"axis\": 1}],"
     " \"architecture\": \"transformer\", \"framework\":"
     " {\"name\": \"hf\", \"configuration\": \"config.json\", \"layer_prefix\": \"*.{layer}.\"}}"},
    {"base.json", "{\"architecture\": \"transformer\","
                  " \"layer_tensors\": {\"up.weight\": {\"shape\": \"[6, 8]\", \"axis\": 0}}}"},
    {0},
};

void fuzz(Arena *arena, const char *bytes, size_t size)
{
    const Catalog *catalog = catalog_parse(arena, "input", bytes, size, NULL);
    const Family *family = catalog->own ? catalog->own : catalog_find(catalog, "deepspeed");
    family =
        family->variants.count ? variant_family(&family->variants.items[family->variants.count - 1]) : family;
    Evidence evidence = {.root = json_read(arena, DOCUMENT, strlen(DOCUMENT), "document")};
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        PUSH(arena, evidence.tensors, tensors[i]);
    Facts facts = {.arena = arena, .definitions = &family->facts, .evidence = &evidence};
    facts_give_count(&facts, "mp", 2);
    facts_give_count(&facts, "source_mp", 2);

    facts_evaluate(&facts, family->detect);
    checks_failure(&family->require, &facts);
    checks_failure(&family->limits, &facts);
    FOR_EACH(rewrite, family->rewrites)
        facts_evaluate(&facts, rewrite->value);
    FOR_EACH(seen, evidence.tensors) {
        const Shape *shape = &seen->tensor->shape;
        const Rule *rule = family_rule(family, &facts, seen->name);
        const Cut *cut = rule ? rule_cut(rule, &facts, seen->name, shape) : &cut_replicated;
        const Logical *piece = logical_zeros(arena, seen->tensor->dtype, shape);
        const Logical *whole =
            cut_join(arena, cut, (const Logical *[]){piece, piece}, 2, REPLICAS_FIRST, seen->name);
        require(shape_equal(&cut_piece(arena, cut, whole, 1, 2)->shape, shape), "a piece changed its shape");
    }
}
