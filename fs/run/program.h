/* Running a user's program in such a way that whoever started ckptfs need not know the difference. */
#pragma once

/* Runs `words`, passes signals on, and returns the status from waitpid(). As in a shell, a program that is
 * not found exits with 127, and one that cannot be run with 126. It is killed if this process is. The signals
 * that are passed on stay blocked afterwards, so that cleaning up is not cut short. */
int program_run(char *const *words);
void program_release_signals(void);

/* Returns the program's exit status, or dies of the signal that it died of. */
int program_mimic(int status);
