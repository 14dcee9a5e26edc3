/* A step of a verl run has a subfolder for each model. search.c takes one of them for the newest. */
#pragma once

#include "reshard/store/folder.h"

/* For those who need the one model of `folder`: refuses, naming them all, if `newest` is one of several. */
void step_require_one_model(Arena *arena, const Folder *folder, const char *newest);
