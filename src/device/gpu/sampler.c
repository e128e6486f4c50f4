#include "device/gpu/sampler.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "device/gpu/embedded.h"

_Static_assert(SAMPLE_SCORES == 1 + MOST_ALTERNATIVES, "the kernel gives as many scores as the host");

enum { MOST_LOGITS = 1 << 24, USUAL_EDITS = 1024, WORD_BITS = 32 };

struct gpu_sampler {
    struct gpu *gpu;
    size_t width, count;
    struct kernel_entry *kernel;
    struct gpu_buffer *staged, *requests, *results;
    struct buffer words;
    uint32_t *edit_places; /* [width]: 1 + a token's place among the request's edits, while those are made */
};

struct gpu_sampler *gpu_sampler_create(struct gpu *gpu, size_t width)
{
    if (width > MOST_LOGITS) {
        error_set("the GPU kernels sample from at most %d tokens, not %zu", MOST_LOGITS, width);
        return NULL;
    }
    struct gpu_sampler *sampler = allocate(1, sizeof *sampler);
    if (!sampler)
        return NULL;
    /* Usual requests for all rows, and the largest that one can be. */
    size_t usual = sizeof(struct sample_parameters) + divide_up(width, WORD_BITS) * sizeof(uint32_t) +
                   USUAL_EDITS * sizeof(struct logit_edit);
    size_t size = HEAD_ROWS * usual + width * (sizeof(struct logit_edit) + sizeof(uint32_t));
    *sampler = (struct gpu_sampler){
        gpu, width, .kernel = kernel_table_add(&gpu->kernels, "sample", NULL, KERNEL_FILES(sample_h))};
    if (sampler->kernel && (sampler->edit_places = allocate(width, sizeof *sampler->edit_places)) &&
        (sampler->staged = gpu_allocate(gpu, GPU_MEMORY_HOST, size, "sampling")) &&
        (sampler->requests = gpu_allocate(gpu, GPU_MEMORY_DEVICE, size, "sampling")) &&
        (sampler->results =
             gpu_allocate(gpu, GPU_MEMORY_HOST, HEAD_ROWS * sizeof(struct sample_result), "sampling")))
        return sampler;
    gpu_sampler_free(sampler);
    return NULL;
}

void gpu_sampler_free(struct gpu_sampler *sampler)
{
    if (!sampler)
        return;
    gpu_release(sampler->gpu, sampler->staged);
    gpu_release(sampler->gpu, sampler->requests);
    gpu_release(sampler->gpu, sampler->results);
    buffer_free(&sampler->words);
    free(sampler->edit_places);
    free(sampler);
}

static uint32_t next_word(const struct gpu_sampler *sampler)
{
    return sampler->words.size / sizeof(uint32_t);
}

static struct logit_edit *edits_of(const struct gpu_sampler *sampler, const struct sample_parameters *p)
{
    return (struct logit_edit *)(sampler->words.data + p->edits * sizeof(uint32_t));
}

/* NULL for a token that has no logit, and after a failure. */
static struct logit_edit *edit_for(struct gpu_sampler *sampler, struct sample_parameters *p, int32_t token)
{
    if ((uint32_t)token >= p->width)
        return NULL;
    uint32_t *place = &sampler->edit_places[token];
    struct logit_edit fresh = {token, .repetition = 1};
    if (*place == 0 && buffer_append(&sampler->words, &fresh, sizeof fresh))
        *place = ++p->edit_count;
    return *place ? edits_of(sampler, p) + *place - 1 : NULL;
}

static void add_edits(struct gpu_sampler *sampler, const struct sample_request *request,
                      struct sample_parameters *p)
{
    const struct sampling *sampling = request->sampling;
    float repetition = sampling->repetition_penalty ? sampling->repetition_penalty : 1;
    bool active[PENALTIES] = {repetition != 1, sampling->presence_penalty != 0,
                              sampling->frequency_penalty != 0};
    struct logit_edit *edit;
    p->edits = next_word(sampler);
    for (size_t i = 0; i < sampling->bias_count; i++)
        if ((edit = edit_for(sampler, p, sampling->biases[i].token)))
            edit->bias += sampling->biases[i].value;
    for (enum penalty penalty = 0; penalty < PENALTIES; penalty++) {
        size_t recent =
            active[penalty] ? smaller(request->history_count, sampling->penalty_tokens[penalty]) : 0;
        for (size_t i = request->history_count - recent; i < request->history_count; i++) {
            if (!(edit = edit_for(sampler, p, request->history[i])))
                continue;
            if (penalty == PENALTY_REPETITION)
                edit->repetition = repetition;
            else if (penalty == PENALTY_PRESENCE)
                edit->presence = sampling->presence_penalty;
            else
                edit->frequency++;
        }
    }
    for (edit = edits_of(sampler, p); edit < edits_of(sampler, p) + p->edit_count; edit++) {
        edit->frequency *= sampling->frequency_penalty;
        sampler->edit_places[edit->token] = 0;
    }
}

static void add_mask(struct gpu_sampler *sampler, const uint8_t *allowed, struct sample_parameters *p)
{
    p->mask = next_word(sampler);
    uint32_t *words = buffer_extend(&sampler->words, divide_up(p->width, WORD_BITS) * sizeof *words);
    for (size_t first = 0; words && first < p->width; first += WORD_BITS) {
        uint32_t word = 0;
        for (size_t i = 0; i < smaller(WORD_BITS, p->width - first); i++)
            word |= (uint32_t)(allowed[first + i] != 0) << i;
        words[first / WORD_BITS] = word;
    }
}

static struct sample_parameters add_request(struct gpu_sampler *sampler, const struct sample_request *request)
{
    const struct sampling *sampling = request->sampling;
    uint64_t seed = random_bits(sampling->seed, request->history_count);
    struct sample_parameters p = {
        .row = request->row,
        .width = smaller(sampler->width, request->vocabulary),
        .forces = request->mode == SAMPLE_FORCE,
        .draws = request->mode != SAMPLE_SCORE,
        .token = request->token,
        .scored = request->scored,
        .alternatives = smaller(request->alternatives, MOST_ALTERNATIVES),
        .seed = {(uint32_t)seed, seed >> 32},
        .top_k = smaller(sampling->top_k, MOST_LOGITS),
        .excludes = random_unit(~seed, 0) < sampling->xtc_probability,
        .temperature = sampling->temperature,
        .top_p = sampling->top_p,
        .log_min_p = logf(sampling->min_p),
        .xtc_threshold = sampling->xtc_threshold,
    };
    if (!p.draws)
        return p;
    if (request->allowed)
        add_mask(sampler, request->allowed, &p);
    add_edits(sampler, request, &p);
    p.spared = next_word(sampler);
    p.spared_count = p.excludes ? smaller(sampling->spared.count, p.width) : 0;
    if (p.spared_count)
        buffer_append(&sampler->words, sampling->spared.ids, p.spared_count * sizeof *sampling->spared.ids);
    return p;
}

bool gpu_sampler_encode(struct gpu_sampler *sampler, struct gpu_view logits,
                        const struct sample_request *requests, size_t *count, struct command_list *list)
{
    struct buffer *words = &sampler->words;
    size_t size = *count * sizeof(struct sample_parameters);
    buffer_truncate(words, 0);
    if (!buffer_extend(words, size))
        return false;
    memset(words->data, 0, size);
    for (sampler->count = 0; sampler->count < *count; sampler->count++, size = words->size) {
        struct sample_parameters p = add_request(sampler, &requests[sampler->count]);
        if (words->failed)
            return false;
        if (words->size > sampler->staged->size)
            break;
        memcpy(words->data + sampler->count * sizeof p, &p, sizeof p);
    }
    *count = sampler->count;
    memcpy(sampler->staged->host, words->data, size);
    struct gpu_view on_device = view_within(view_of(sampler->requests), 0, size);
    struct copy upload = copy_of(on_device, view_within(view_of(sampler->staged), 0, size), BLAME_NONE);
    command_list_copy(list, sampler->gpu, &upload);
    size_t threads = smaller(round_up(divide_up(sampler->width, 16), WARP_LANES), SAMPLE_THREADS);
    command_list_add(list,
                     &(struct gpu_command){.launch = {sampler->kernel->kernel,
                                                      {*count, 1, 1},
                                                      threads,
                                                      .outputs = 3,
                                                      .buffers = {logits, view_of(sampler->results),
                                                                  view_of(sampler->gpu->sampled), on_device},
                                                      .arguments = {sampler->width}}});
    return true;
}

void gpu_sampler_read(const struct gpu_sampler *sampler, struct sample *samples)
{
    const struct sample_result *result = sampler->results->host;
    for (struct sample *sample = samples; sample < samples + sampler->count; sample++, result++) {
        sample->status = result->nonfinite  ? SAMPLE_NONFINITE
                         : result->no_token ? SAMPLE_NO_TOKEN
                                            : SAMPLE_OK;
        sample->token = (int32_t)result->tokens[0];
        sample->score_count = result->score_count;
        for (size_t i = 0; i < sample->score_count; i++)
            sample->scores[i] = (struct score){(int32_t)result->tokens[i], result->logprobs[i]};
    }
}
