#include "engine/multimodal.h"

#include "engine/sequences.h"
#include "engine/steps.h"

/* The first that ends after the position, or NULL. */
static const struct image_span *span_from(const struct sequence *sequence, size_t position)
{
    size_t i = 0;
    while (i < sequence->images.count && sequence->images.items[i].end <= position)
        i++;
    return i < sequence->images.count ? &sequence->images.items[i] : NULL;
}

/* The image that its next token belongs to, or NULL. */
static const struct image *current_image(const struct sequence *sequence)
{
    const struct image_span *span = waiting_in(sequence) ? span_from(sequence, sequence->sent) : NULL;
    return span && span->first <= sequence->sent ? &span->image : NULL;
}

static const float *embeddings_of(struct scheduler *scheduler, const struct image *image)
{
    const struct encoded_image *entry = encoder_cache_find(&scheduler->encoder_cache, image);
    return entry && image_is_encoded(&entry->encoding, image) ? entry->encoding.embeddings : NULL;
}

/* Marks the entries that prefills are at, and drops an unfinished one that none is. Gives the sequence whose
 * image comes next: one that is under way, or else the one that has waited longest. */
static struct sequence *take_stock(struct scheduler *scheduler)
{
    struct encoder_cache *cache = &scheduler->encoder_cache;
    struct sequence *chosen = NULL, *under_way = NULL;
    for (struct encoded_image *entry = cache->first; entry; entry = entry->next)
        entry->needed = false;
    for (size_t i = 0; i < scheduler->sequence_count; i++) {
        struct sequence *sequence = &scheduler->sequences[i];
        const struct image *image = current_image(sequence);
        struct encoded_image *entry = image ? encoder_cache_find(cache, image) : NULL;
        if (entry)
            entry->needed = true;
        if (!image || (entry && image_is_encoded(&entry->encoding, image)))
            sequence->awaits_image = 0;
        if (sequence->awaits_image && entry)
            under_way = sequence;
        if (sequence->awaits_image && (!chosen || sequence->awaits_image < chosen->awaits_image))
            chosen = sequence;
    }
    for (struct encoded_image *entry = cache->first, *next; entry; entry = next) {
        next = entry->next;
        if (!entry->needed && !image_is_encoded(&entry->encoding, &entry->image))
            encoder_cache_remove(cache, entry);
    }
    return under_way ? under_way : chosen;
}

/* It does nothing while the cache is full of images that prefills are at. */
static bool advance_image(struct scheduler *scheduler, const struct image *image)
{
    const struct model *model = scheduler->info->model;
    struct encoder_cache *cache = &scheduler->encoder_cache;
    struct encoded_image *entry = encoder_cache_find(cache, image);
    size_t bytes = image_tokens(image) * model->tower->embedding_width * sizeof(float);
    if (!image->pixels)
        return failure("an image of the saved prompt must be computed again, but its pixels are not at hand");
    if (!entry &&
        !encoder_cache_make_room(cache, bytes, encoder_cache_bytes(model->tower, model->most_image_tokens)))
        return true;
    if (!entry && !(entry = encoder_cache_add(cache, image, bytes)))
        return false;
    for (size_t age = 0; age < scheduler->in_flight; age++)
        inflight_at(scheduler, age)->delayed = true;
    if (!scheduler->executor->backend->encode_image(scheduler->executor, image, &entry->encoding)) {
        encoder_cache_remove(cache, entry);
        return false;
    }
    scheduler->encoded_images += image_is_encoded(&entry->encoding, image);
    return true;
}

bool multimodal_encode(struct scheduler *scheduler)
{
    struct sequence *sequence = scheduler->image_turn ? take_stock(scheduler) : NULL;
    return !sequence || advance_image(scheduler, current_image(sequence)) ||
           sequence_fail(scheduler, sequence, false);
}

size_t multimodal_chunk_end(struct scheduler *scheduler, struct sequence *sequence, size_t end,
                            size_t furthest)
{
    size_t position = sequence->sent;
    for (const struct image_span *span = span_from(sequence, position); span && span->first < end;
         span = span_from(sequence, span->end)) {
        size_t start = larger(span->first, position);
        if (!embeddings_of(scheduler, &span->image)) {
            if (start == position && !sequence->awaits_image)
                sequence->awaits_image = ++scheduler->image_turn;
            return start;
        }
        if (span->end > end && scheduler->info->model->tower->bidirectional)
            return span->end <= furthest ? span->end : start;
    }
    return end;
}

/* With M-RoPE, an image takes only as many positions as its longer side has tokens. */
static size_t position_id(const struct tower *tower, const struct sequence *sequence, size_t position)
{
    size_t id = position;
    for (size_t i = 0;
         tower->mrope && i < sequence->images.count && sequence->images.items[i].end <= position; i++) {
        const struct image *image = &sequence->images.items[i].image;
        id -= image_tokens(image) - larger(image->rows, image->columns);
    }
    return id;
}

/* For the image's tokens at these positions, which start at `row` of the step. */
static bool fill_image(struct scheduler *scheduler, const struct sequence *sequence,
                       const struct image_span *span, struct range positions, size_t row)
{
    const struct tower *tower = scheduler->info->model->tower;
    const float *embeddings = embeddings_of(scheduler, &span->image);
    size_t bytes = tower->embedding_width * sizeof(float), origin = position_id(tower, sequence, span->first);
    for (size_t position = span->first, index = 0; position < positions.end; position++) {
        if (sequence->tokens.ids[position] != tower->placeholder)
            continue;
        size_t own = index++;
        if (position < positions.first)
            continue;
        if (!buffer_append(&scheduler->embeddings, embeddings + own * tower->embedding_width, bytes))
            return false;
        struct multimodal_row *out = &scheduler->multimodal[row + position - positions.first];
        scheduler->tokens[row + position - positions.first] = tower->embedded;
        out->embedding = scheduler->embeddings.size / bytes;
        out->lookahead = tower->bidirectional ? span->end - 1 - position : 0;
        if (tower->mrope)
            memcpy(
                out->position_ids,
                (uint32_t[]){origin, origin + own / span->image.columns, origin + own % span->image.columns},
                sizeof out->position_ids);
    }
    return true;
}

static bool fill_chunk(struct scheduler *scheduler, const struct seq_chunk *chunk, size_t row)
{
    const struct sequence *sequence = &scheduler->sequences[chunk->slot];
    size_t end = chunk->position + chunk->count;
    for (size_t i = 0; i < chunk->count; i++) {
        uint32_t id = position_id(scheduler->info->model->tower, sequence, chunk->position + i);
        scheduler->multimodal[row + i] = (struct multimodal_row){.position_ids = {id, id, id}};
    }
    for (const struct image_span *span = span_from(sequence, chunk->position); span && span->first < end;
         span = span_from(sequence, span->end)) {
        struct range positions = {larger(span->first, chunk->position), smaller(span->end, end)};
        if (!fill_image(scheduler, sequence, span, positions, row + positions.first - chunk->position))
            return false;
    }
    return true;
}

static void fill_token_types(struct scheduler *scheduler, struct step *step)
{
    struct multimodal_row *row = scheduler->multimodal;
    for (const struct seq_chunk *chunk = step->chunks; chunk < step->chunks + step->chunk_count; chunk++) {
        size_t second = scheduler->sequences[chunk->slot].second_segment;
        for (size_t position = 0; position < chunk->count; position++)
            *row++ = (struct multimodal_row){
                .position_ids = {[AXIS_TIME] = position, [AXIS_TOKEN_TYPE] = second && position >= second}};
    }
    step->multimodal = scheduler->multimodal;
}

bool multimodal_fill(struct scheduler *scheduler, struct step *step)
{
    if (scheduler->info->model->family->is_encoder)
        fill_token_types(scheduler, step);
    bool any = false;
    for (size_t i = 0; i < step->chunk_count; i++)
        any |= scheduler->sequences[step->chunks[i].slot].images.count > 0;
    if (!any)
        return true;
    buffer_truncate(&scheduler->embeddings, 0);
    for (size_t i = 0, row = 0; i < step->chunk_count; row += step->chunks[i++].count)
        if (!fill_chunk(scheduler, &step->chunks[i], row))
            return false;
    size_t width = scheduler->info->model->tower->embedding_width;
    step->multimodal = scheduler->multimodal;
    step->embeddings = (struct input_embeddings){scheduler->embeddings.size / sizeof(float) / width, width,
                                                 (const float *)scheduler->embeddings.data};
    return true;
}
