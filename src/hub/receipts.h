/* Which files in the Hugging Face cache yoke downloaded, since it deletes no others. Each has a receipt: an
 * empty file beside the model's slices. */
#pragma once

#include "hub/repository.h"

/* For a whole file, the receipt holds only while the file stays as it is. Without one, the file is kept. */
void receipt_write(const struct repository *repository, const char *path);

/* Deletes the model's files that have receipts, and the links and folders that are then of no use. */
bool receipts_remove_files(const struct repository *repository);
