#pragma once

#include <sys/types.h>

/* Lets every thread of the daemon also run on this process's cores, as far as the system allows. Launchers
 * bind each rank to a few cores, and a daemon starts with those of one rank. */
void cores_lend(pid_t daemon);
