/* Files and folders under a temporary name, beside the one that they will get.
 *
 * Their maker holds a lock on them. So those of a process that was killed can be told from those in use, and
 * whoever next writes in that folder deletes them. */
#pragma once

#include <dirent.h>
#include <stdbool.h>

struct temporary {
    char *path;
    int descriptor; /* of the file, for writing, or of the folder's lock */
    DIR *listing;   /* of a folder. It is opened at once, since deleting must work without memory */
};

/* After a failure there is nothing to close. */
bool temporary_file_create(struct temporary *self, const char *target, unsigned mode);
bool temporary_folder_create(struct temporary *self, const char *target);

/* Gives it the target's name, or deletes it if that is NULL. Returns whether it was renamed. */
bool temporary_close(struct temporary *self, const char *target);

/* Deletes the abandoned ones in a folder, as far as it can. */
void temporaries_sweep(const char *folder);
