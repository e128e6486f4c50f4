/* The examples of one JSONL file, as tokens. */
#pragma once

#include "engine/text_processor.h"
#include "text/jsonl_dataset.h"
#include "yoke/comm.h"

struct example {
    size_t first, count; /* among the data set's tokens */
    size_t first_target; /* the first that is to be predicted: at least 1, and below the count */
};

/* A zeroed one is empty. */
struct dataset {
    struct tokens tokens;
    struct example *examples;
    size_t count, capacity;
    size_t cut, dropped; /* rows that were too long, and that had nothing to predict */
};

struct dataset_settings {
    struct sample_columns columns;
    size_t longest;
    bool mask_prompt; /* only the last message is predicted */
};

bool dataset_read(struct dataset *dataset, const char *path, const struct model *model,
                  const struct text_processor *text_processor, struct dataset_settings settings);
void dataset_free(struct dataset *dataset);

/* A collective, which gives rank 0's to the others. */
bool dataset_share(struct dataset *dataset, yoke_group *group);

size_t dataset_longest(const struct dataset *dataset);
uint64_t dataset_hash(const struct dataset *dataset);

/* The examples in the order of an epoch. `order` is [count]. */
void dataset_shuffle(const struct dataset *dataset, uint64_t seed, size_t epoch, size_t *order);
