/* libfuse 3.18.0 to 3.18.2 never answer FUSE_STATX if they were built with a glibc that lacks statx(), as
 * conda-forge's are. Whoever asks for a birth time, as stat(1) and Rust programs do, then hangs for good. */
#pragma once

#include <fuse_lowlevel.h>
#include <stdbool.h>

/* Makes a session answer FUSE_STATX with ENOSYS, after which Linux sends FUSE_GETATTR instead. Call it
 * between mounting and serving. False if memory ran out. */
bool statx_decline(struct fuse_session *fuse);
