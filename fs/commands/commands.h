/* The commands, one a file. main.c has their table. */
#pragma once

#include "fs/cli/command.h"

extern const Command mount_command;
extern const Command export_command;
extern const Command run_command;
extern const Command inspect_command;
extern const Command verify_command;
extern const Command warm_command;
extern const Command cache_command;
