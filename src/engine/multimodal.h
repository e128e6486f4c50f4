/* Inside the scheduler: has images encoded when a prefill reaches them, and gives steps their embeddings and
 * position ids. So an image whose tokens the prefix cache has is never encoded. */
#pragma once

#include "engine/scheduler.h"

/* Runs a part of the vision tower, if a sequence awaits an image. */
bool multimodal_encode(struct scheduler *scheduler);

/* Where a prefill chunk that should end at `end`, and may end at `furthest`, has to. That is before an image
 * that is not encoded, which the sequence then awaits, and not within one whose tokens see each other. */
size_t multimodal_chunk_end(struct scheduler *scheduler, struct sequence *sequence, size_t end,
                            size_t furthest);

/* Fills in a whole step's rows, if any of its sequences has images, or with an encoder's token types. */
bool multimodal_fill(struct scheduler *scheduler, struct step *step);
