/* Any name may be defined as a fact, so a misspelled one shows only in that nothing reads it. */
#pragma once

#include "reshard/rules/lineage.h"

/* Fills in `users_facts` and `unused_facts`, once the family has been read from these files. */
void family_note_users_facts(Arena *arena, Family *family, const RulesFiles *lineage,
                             const RulesFiles *architecture);
