/* The commands, one a file. main.c has their table. */
#pragma once

#include "fs/cli/command.h"

extern const Command mount_command;
extern const Command export_command;
