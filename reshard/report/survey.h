/* Looking at a source that may be damaged. Unlike a scan, a survey keeps what was understood up to a refusal,
 * and belongs to its caller's arena and thread. */
#pragma once

#include "reshard/engine.h"
#include "reshard/scan/checkpoint.h"

typedef struct {
    /* After a problem its checkpoints are unfinished: one may lack a family, and a param its `whole`. */
    Folder *folder;
    const char *problem; /* why a mount would refuse it, or NULL */
} Survey;

const Site *survey_site(const Engine *engine);

/* The folders that hold shards, relative to the root and in natural order. Refuses if there is none. */
Strings survey_tags(Arena *arena, const Site *site);

/* The tag that a job would load, or NULL if there is none. Refuses a bad tracker. */
const char *survey_newest(Arena *arena, const Site *site);

Survey survey_tag(Arena *arena, const Site *site, const char *tag, bool with_optimizer);

/* Runs `work`, and returns its refusal, or NULL. Lack of memory is no finding, and is passed on. */
const char *survey_attempt(Arena *arena, void (*work)(void *), void *argument);

/* Parses a safetensors file, if it is named so, or else a file of torch.save. */
Object *survey_file(Arena *arena, Source *source);

/* Whether a source of this name is one such file rather than a folder or a descriptor. */
bool survey_is_file(const char *path);
