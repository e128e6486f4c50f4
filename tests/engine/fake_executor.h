/* An executor without ranks. Its KV cache holds token ids, and its "model" reads a sequence back through the
 * page tables and hashes it. So a wrong page, position or order shows as a wrong token. */
#pragma once

#include "base/random.h"
#include "engine/executor.h"
#include "unit.h"

enum { FAKE_VOCABULARY = 50, FAKE_CONTEXT = 512, FAKE_PAGES = 64, FAKE_ROWS = 96, FAKE_DEPTH = 8 };

struct fake_executor {
    struct executor executor;
    struct model model;
    bool repeats; /* the next token depends only on the last, so that n-gram lookup finds it */
    int32_t cache[FAKE_PAGES][PAGE_TOKENS];

    /* A hidden state is one float: the token that follows. */
    float states[FAKE_ROWS], results[FAKE_DEPTH][FAKE_ROWS], head[HEAD_ROWS];
    struct sample samples[HEAD_ROWS];
    size_t submitted, received;
    int32_t *written[FAKE_DEPTH][FAKE_ROWS + 1]; /* by each step in flight, up to a NULL */

    size_t failing_step; /* counted from 1, or 0 */
    bool always_fails;
    size_t rows, most_chunks, most_in_flight, recoveries; /* so far */
};

static inline int32_t fake_next_token(const struct fake_executor *self, const int32_t *tokens, size_t count)
{
    uint64_t hash = 0;
    for (size_t i = self->repeats && count % 23 ? count - 1 : 0; i < count; i++)
        hash = random_mix(hash + tokens[i] + 1);
    return (int32_t)(hash % (self->repeats ? 7 : FAKE_VOCABULARY));
}

static inline void fake_compute(struct fake_executor *self, const struct seq_chunk *chunk,
                                const int32_t *tokens, float *states)
{
    int32_t sequence[FAKE_CONTEXT];
    for (size_t position = 0; position < chunk->position + chunk->count; position++) {
        uint32_t page = page_of(&chunk->tables[CACHE_GROUP_FULL], position);
        assert_true(page < self->executor.info.budget.capacity.pages[CACHE_GROUP_FULL]);
        int32_t *entry = &self->cache[page][position % PAGE_TOKENS];
        if (position >= chunk->position)
            *entry = tokens[position - chunk->position];
        sequence[position] = *entry;
        if (position >= chunk->position)
            states[position - chunk->position] = (float)fake_next_token(self, sequence, position + 1);
    }
}

static inline bool fake_submit(struct executor *executor, const struct step *step, bool downloads)
{
    (void)downloads;
    struct fake_executor *self = (struct fake_executor *)executor;
    if (self->always_fails || (self->failing_step && --self->failing_step == 0))
        return failure("lost rank 1");
    assert_true(step->rows > 0 && step->rows <= FAKE_ROWS);
    int32_t **written = self->written[self->submitted % FAKE_DEPTH];
    float *result = self->results[self->submitted++ % FAKE_DEPTH];
    for (size_t i = 0, row = 0; i < step->chunk_count; i++) {
        const struct seq_chunk *chunk = &step->chunks[i];
        fake_compute(self, chunk, step->tokens + row, self->states + row);
        for (size_t k = chunk->position; k < chunk->position + chunk->count; k++)
            *written++ = &self->cache[page_of(&chunk->tables[CACHE_GROUP_FULL], k)][k % PAGE_TOKENS];
        *written = NULL;
        row += chunk->count;
        memcpy(result, self->states + row - chunk->wanted, chunk->wanted * sizeof *result);
        result += chunk->wanted;
    }
    self->rows += step->rows;
    self->most_chunks = larger(self->most_chunks, step->chunk_count);
    self->most_in_flight = larger(self->most_in_flight, self->submitted - self->received);
    self->received += executor->info.plan.stages == 1;
    return true;
}

/* A result never comes before it is waited for. */
static inline bool fake_receive(struct executor *executor, size_t rows, bool wait, const float **states)
{
    (void)rows;
    struct fake_executor *self = (struct fake_executor *)executor;
    assert_true(self->received < self->submitted);
    *states = wait ? self->results[self->received++ % FAKE_DEPTH] : NULL;
    return true;
}

static inline bool fake_submit_head(struct executor *executor, enum part_kind head, const float *states,
                                    const uint32_t *rows, size_t count, bool downloads)
{
    (void)head, (void)downloads;
    struct fake_executor *self = (struct fake_executor *)executor;
    for (size_t i = 0; i < count; i++)
        self->head[i] = states ? states[i] : self->states[rows[i]];
    return true;
}

/* It takes no more than three requests at once. */
static inline bool fake_sample(struct executor *executor, enum part_kind head,
                               const struct sample_request *requests, size_t *count)
{
    (void)head;
    struct fake_executor *self = (struct fake_executor *)executor;
    *count = smaller(*count, 3);
    for (size_t i = 0; i < *count; i++)
        self->samples[i] = (struct sample){.token = (int32_t)self->head[requests[i].row]};
    return true;
}

static inline bool fake_wait(struct executor *executor, enum part_kind part)
{
    (void)executor, (void)part;
    return true;
}

static inline const struct sample *fake_samples(struct executor *executor, enum part_kind head)
{
    (void)head;
    return ((struct fake_executor *)executor)->samples;
}

static inline bool fake_recovery_due(struct executor *executor, bool idle)
{
    (void)executor, (void)idle;
    return false;
}

static inline bool fake_recover(struct executor *executor, bool failed, const atomic_bool *interrupted)
{
    (void)failed, (void)interrupted;
    struct fake_executor *self = (struct fake_executor *)executor;
    for (; self->received < self->submitted; self->received++)
        for (int32_t **entry = self->written[self->received % FAKE_DEPTH]; *entry; entry++)
            **entry = -1;
    if (!executor->info.kv_epoch ||
        self->recoveries % 4 == 3) { /* with an epoch, a rank is lost only now and then */
        memset(self->cache, 0xff, sizeof self->cache);
        executor->info.kv_epoch += executor->info.kv_epoch > 0;
    }
    self->recoveries++;
    return true;
}

static inline const char *fake_last_fault(const struct executor *executor)
{
    (void)executor;
    return "lost rank 1";
}

static inline void fake_executor_open(struct fake_executor *self, size_t stages, size_t sequences,
                                      size_t cached_pages)
{
    static const struct executor_backend backend = {.submit = fake_submit,
                                                    .receive = fake_receive,
                                                    .submit_head = fake_submit_head,
                                                    .sample = fake_sample,
                                                    .wait = fake_wait,
                                                    .samples = fake_samples,
                                                    .recovery_due = fake_recovery_due,
                                                    .recover = fake_recover,
                                                    .last_fault = fake_last_fault};
    *self = (struct fake_executor){.model.family = &LLAMA,
                                   .model.decoder = {.hidden = 1,
                                                     .state_width = 1,
                                                     .output_width = FAKE_VOCABULARY,
                                                     .vocabulary = FAKE_VOCABULARY,
                                                     .context = FAKE_CONTEXT}};
    self->executor = (struct executor){
        &backend,
        {&self->model, sequences, .max_restarts = 2, .plan = {.stages = stages, .tp_size = 1},
         .budget = {{FAKE_ROWS, sequences, .pages[CACHE_GROUP_FULL] = FAKE_PAGES},
                    sequences,
                    FAKE_CONTEXT,
                    .kept[CACHE_GROUP_FULL] = cached_pages},
         .cache_spec.sees_all = true}};
}
