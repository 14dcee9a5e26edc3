/* Looking at a source that may be damaged. Unlike a scan, a survey keeps what was understood up to a refusal,
 * and belongs to its caller's arena and thread. */
#pragma once

#include "reshard/model/checkpoint.h"
#include "reshard/tree/engine.h"

typedef struct {
    /* After a problem its checkpoints are unfinished: one may lack a family, and a param its `whole`. */
    Folder *folder;
    const char *problem; /* why a mount would refuse it, or NULL */
} Survey;

const Site *survey_site(const Engine *engine);

/* The folders that hold shards, relative to the root and in natural order. Refuses if there is none. */
Strings survey_tags(Arena *arena, const Site *site);

/* The names in a folder, by its path from the root. */
Folder *survey_list(Arena *arena, const Site *site, const char *relative);

/* The tag that a job would load, or NULL if there is none. Refuses a bad tracker. */
const char *survey_newest(Arena *arena, const Site *site);

/* Whether that tag is only a part, such as the draft model, of a model that no family reads. */
bool survey_is_inner_model(Arena *arena, const Site *site, const char *newest);

Survey survey_tag(Arena *arena, const Site *site, const char *tag, bool with_optimizer);

/* The size of all the files that it has opened. */
uint64_t survey_bytes(const Survey *survey);

/* Parses a safetensors file, if it is named so, or else a file of torch.save. */
Object *survey_file(Arena *arena, Source *source);

/* Whether it is a name that tensors are saved under: not hidden, and not as of a download or a save that is
 * under way. */
bool survey_is_final_name(const char *name);

/* As torch_records(). But if they cannot be found in a file whose name is not final, it warns and has none.
 */
TorchRecords survey_records(Arena *arena, Source *source);

/* Refuses a safetensors file under a final name that is cut off. It has no CRCs to check. */
void survey_check_length(Arena *arena, Source *source);

/* Whether a source of this name is one such file rather than a folder or a descriptor. */
bool survey_is_file(const char *path);
