/* Ends the program in good order when there is no memory for a piece of JSON. */
#pragma once

void exhaustion_watch(void);

/* `undo`, which must not allocate, is called first. NULL takes that back. */
void oom_set_cleanup(void (*undo)(void *context), void *context);
