/* The tarball is compiled with the headers of glibc 2.28 and Linux 4.18, but mostly runs on newer kernels.
 * This is included before every file, and adds what those headers lack. */
#pragma once

#define SYS_close_range 436
#define MADV_POPULATE_READ 22

#define STATX_MNT_ID 0x1000U
#define stx_mnt_id __spare2[0]

#define gettid() ((int)syscall(186))
