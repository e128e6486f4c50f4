#include "worker/image_encoder.h"

#include <stdlib.h>

#include "models/vision/image_processor.h"
#include "plan/tower_memory.h"
#include "worker/runner.h"

static const double STALL_SECONDS = 300;

struct image_encoder {
    const struct tower *tower;
    struct device *device;
    double layer_products; /* of a patch with one layer's weights */
    struct arena vectors;
};

/* Programs read their vectors when they are made, and by then the files may have changed. */
static bool hold_vectors(struct image_encoder *encoder)
{
    for (struct vector *vector = encoder->tower->vectors; vector; vector = vector->next) {
        struct parameter *held = arena_allocate(&encoder->vectors, 1, sizeof *held);
        if (!held ||
            !(held->values = arena_allocate(&encoder->vectors, shape_items(&vector->shape), sizeof(float))) ||
            !vector_read(vector, held->values))
            return false;
        vector->parameter = held;
    }
    return true;
}

struct image_encoder *image_encoder_create(const struct tower *tower, const struct subgraph *parts,
                                           const struct device_settings *settings)
{
    struct image_encoder *encoder = allocate(1, sizeof *encoder);
    if (!encoder)
        return NULL;
    struct cost cost = subgraphs_cost(&parts[TOWER_ENCODER], 1);
    encoder->tower = tower;
    encoder->layer_products = (cost.float_products + cost.quantized_products) / (double)tower->layers;
    if ((encoder->device = device_create(settings)) && hold_vectors(encoder) &&
        device_load(encoder->device, &parts[TOWER_ENCODER]) &&
        device_load(encoder->device, &parts[TOWER_PROJECTOR]))
        return encoder;
    image_encoder_free(encoder);
    error_add_context("the vision tower");
    return NULL;
}

void image_encoder_free(struct image_encoder *encoder)
{
    if (!encoder)
        return;
    device_free(encoder->device);
    for (struct vector *vector = encoder->tower->vectors; vector; vector = vector->next)
        vector->parameter = NULL;
    arena_free(&encoder->vectors);
    free(encoder);
}

void image_encoding_free(struct image_encoding *encoding)
{
    free(encoding->states);
    free(encoding->embeddings);
    *encoding = (struct image_encoding){0};
}

/* A part with its program, which holds the output. */
struct tower_run {
    struct subgraph part;
    struct runner *runner;
};

static const float *run_part(const struct image_encoder *encoder, const yoke_array *input,
                             const yoke_array *output, const struct submission *submission,
                             struct tower_run *run)
{
    const struct runner_settings settings = {.program.capacity = {submission->step->rows, .slots = 1},
                                             .stall_seconds = STALL_SECONDS};
    bool ok = subgraph_trace(&run->part, input, output) &&
              (run->runner = runner_create(encoder->device, &run->part, &settings)) &&
              runner_submit(run->runner, submission);
    return ok ? runner_output(run->runner) : NULL;
}

static void end_run(struct tower_run *run)
{
    runner_free(run->runner);
    subgraph_free(&run->part);
}

/* The layers of one run attend within the same chunks. */
static size_t last_layer(const struct image_encoder *encoder, const struct step *windows, size_t first,
                         double products)
{
    const struct tower *tower = encoder->tower;
    size_t seen = tower->windowed[first] ? windows->chunks->count : windows->rows, last = first;
    double each = (double)windows->rows * (encoder->layer_products + 2 * (double)(seen * tower->hidden));
    while (last + 1 < tower->layers && (double)(last + 2 - first) * each <= products &&
           (windows->chunk_count == 1 || tower->windowed[last + 1] == tower->windowed[first]))
        last++;
    return last;
}

static bool run_layers(const struct image_encoder *encoder, const struct image *image,
                       const struct step *windows, double products, struct image_encoding *encoding)
{
    const struct tower *tower = encoder->tower;
    size_t first = encoding->layer, end = last_layer(encoder, windows, first, products) + 1;
    const struct seq_chunk all = {.count = windows->rows};
    const struct step whole = {windows->rows, .chunk_count = 1, .chunks = &all,
                               .multimodal = windows->multimodal};
    if (first == 0)
        image_write_patches(tower, image, encoding->frame, windows->multimodal, encoding->states);
    struct tower_run run = {0};
    const float *states = run_part(
        encoder, tower->states[first], tower->states[end],
        &(struct submission){tower->windowed[first] ? windows : &whole, encoding->states, .downloads = true},
        &run);
    if (states && end < tower->layers)
        memcpy(encoding->states, states, windows->rows * tower->hidden * sizeof *states);
    else if (states)
        image_merge_patches(tower, image, windows->multimodal, states, encoding->states);
    end_run(&run);
    encoding->layer = end;
    return states;
}

static bool project(const struct image_encoder *encoder, const struct image *image,
                    struct image_encoding *encoding)
{
    const struct tower *tower = encoder->tower;
    const struct seq_chunk all = {.count = image->rows * image->columns};
    const struct step step = {all.count, .chunk_count = 1, .chunks = &all};
    size_t count = step.rows * tower->embedding_width;
    struct tower_run run = {0};
    const float *embeddings =
        run_part(encoder, tower->merged, tower->embeddings,
                 &(struct submission){&step, encoding->states, .downloads = true}, &run);
    bool ok = embeddings && (all_finite(embeddings, count) || failure("it gives NaN or Inf for an image"));
    if (ok)
        memcpy(encoding->embeddings + encoding->frame++ * count, embeddings, count * sizeof *embeddings);
    end_run(&run);
    free(encoding->states);
    encoding->states = NULL;
    encoding->layer = 0;
    return ok;
}

static bool reserve_buffers(const struct tower *tower, const struct image *image, size_t patches,
                            struct image_encoding *encoding)
{
    if (!encoding->embeddings)
        encoding->embeddings = allocate(image_tokens(image), tower->embedding_width * sizeof(float));
    if (!encoding->states)
        encoding->states =
            allocate(patches, larger(width_of(tower->states[0]), tower->hidden) * sizeof(float));
    return encoding->embeddings && encoding->states;
}

bool image_encoder_advance(struct image_encoder *encoder, const struct image *image, double products,
                           struct image_encoding *encoding)
{
    const struct tower *tower = encoder->tower;
    struct patch_grid grid = patch_grid_of(tower, image);
    size_t patches = grid.rows * grid.columns;
    struct multimodal_row *places = allocate(patches, sizeof *places);
    struct seq_chunk *chunks =
        allocate(divide_up(grid.rows, grid.window) * divide_up(grid.columns, grid.window), sizeof *chunks);
    bool ok = places && chunks && reserve_buffers(tower, image, patches, encoding);
    if (ok) {
        const struct step windows = {patches, .chunk_count = patch_grid_order(grid, places, chunks),
                                     .chunks = chunks, .multimodal = places};
        ok = run_layers(encoder, image, &windows, products, encoding) &&
             (encoding->layer < tower->layers || project(encoder, image, encoding));
    }
    free(places);
    free(chunks);
    return ok || failure_within("the vision tower");
}
