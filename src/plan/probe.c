#include "plan/probe.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "comm/link_benchmark.h"
#include "graph/cost.h"
#include "graph/operations.h"
#include "weights/block_types.h"

/* A prompt's step, and how many tokens it has behind it. */
enum { PROMPT_ROWS = 128, DEPTH = 512, PAGES = (DEPTH + PROMPT_ROWS) / PAGE_TOKENS };
enum { WIDTH_UNIT = 512, MOST_WIDTH = 4096, HEAD_DIM = 128, MOST_LAYERS = 256, MATRICES = 3, EXPANSION = 2 };

static const double STEP_SECONDS = 240;

enum probe_workload { WORK_MATRICES, WORK_ATTENTION, WORK_ITEMS, WORKS };

/* What one run of a part did, and its mean seconds: for each kind of work, and in all. */
struct timing {
    struct cost cost;
    struct work work;
    double seconds[WORKS], whole;
};

static bool is_gpu(const struct device *device)
{
    return device_kind_info(device_info(device)->traits.kind)->is_gpu;
}

static bool is_quantized(const struct format *format)
{
    return format->bits <= 8;
}

void probe_resemble(struct probe *probe, const struct model *model)
{
    const struct weight *largest[2] = {0};
    size_t most[2] = {0}, sums[2] = {0};
    for (size_t i = 0; i < model->graph->count; i++) {
        const yoke_array *array = model->graph->arrays[i];
        if (array->operation != OP_MATMUL || array->weight->sensitive)
            continue;
        size_t bytes = subgraphs_cost(&(struct subgraph){.arrays = &array, .count = 1}, 1).read_bytes,
               kind = is_quantized(&array->weight->format);
        sums[kind] += bytes;
        if (array->index < model->states[model->decoder.layers]->index ? bytes > most[kind]
                                                                       : !largest[kind]) {
            most[kind] = bytes;
            largest[kind] = array->weight;
        }
    }
    for (size_t i = 0, kind = sums[1] > sums[0]; i < 2; i++, kind = !kind)
        snprintf(probe->formats[i], sizeof probe->formats[i], "%s",
                 largest[kind] ? format_name(&largest[kind]->format) : "");
    probe->width = model->decoder.hidden;
}

static bool format_named(const char *name, struct format *format)
{
    static const enum dtype floats[] = {DTYPE_F32, DTYPE_F16, DTYPE_BF16};
    for (size_t i = 0; i < COUNT_OF(floats); i++) {
        *format = format_of_floats(floats[i]);
        if (strcmp(name, format_name(format)) == 0)
            return true;
    }
    *format = (struct format){.code = CODE_E4M3, .bits = 8, .factored = true};
    if (strcmp(name, "fp8") == 0)
        return true;
    if (block_type_named(name)) {
        *format = block_type_named(name)->format;
        return true;
    }
    char like[32]; /* the formats that yoke only reads run as fast as these */
    snprintf(like, sizeof like, "affine%c", name[strcspn(name, "234568")]);
    if (!format_parse(name, format) && !format_parse(like, format))
        return false;
    format->scale = format->code == CODE_UNSIGNED ? DTYPE_BF16 : format->scale;
    return true;
}

/* Every matrix is another, with random codes. */
static yoke_array *multiply(yoke_array *x, size_t rows, const struct format *format)
{
    struct weight *weight = arena_allocate(&x->graph->arena, 1, sizeof *weight);
    if (!weight)
        return graph_fail(x->graph);
    *weight = (struct weight){.name = "probe",
                              .rows = rows,
                              .stored_rows = rows,
                              .columns = shape_back(&x->shape, 1),
                              .format = *format};
    return yoke_matmul(x, weight);
}

static yoke_array *mlp(yoke_array *x, const struct format *format)
{
    size_t width = shape_back(&x->shape, 1);
    yoke_array *h = yoke_rms_norm(x, NULL, 1e-6f), *gate = multiply(h, EXPANSION * width, format);
    return yoke_add(x, multiply(yoke_swiglu(gate, multiply(h, EXPANSION * width, format)), width, format));
}

static yoke_array *attend(yoke_array *x)
{
    size_t heads = shape_back(&x->shape, 1) / HEAD_DIM, shared = heads / 4;
    yoke_array *q = yoke_reshape(yoke_rms_norm(x, NULL, 1e-6f), SHAPE(DIM_TOKENS, heads, HEAD_DIM));
    yoke_array *k = yoke_reshape(yoke_slice(x, 0, shared * HEAD_DIM), SHAPE(DIM_TOKENS, shared, HEAD_DIM));
    return yoke_add(x, yoke_flatten(yoke_attention(q, k, k, 1.f / HEAD_DIM, (struct kv_cache){0})));
}

static void observe(void *context, const struct program_event *event)
{
    struct timing *timing = context;
    const yoke_array *array = event->array;
    if (array)
        timing->seconds[is_rowwise(array)               ? WORK_ITEMS
                        : array->operation == OP_MATMUL ? WORK_MATRICES
                                                        : WORK_ATTENTION] += event->end - event->start;
}

static bool run_once(struct program *program, const struct submission *submission)
{
    bool done;
    return program_submit(program, submission) && program_wait(program, clock_now() + STEP_SECONDS, &done) &&
           (done || failure("the device has not finished a trial step in %g s", STEP_SECONDS));
}

/* The first run touches memory for the first time, and does not count. */
static bool time_part(struct device *device, const yoke_array *input, const yoke_array *output, size_t rows,
                      double seconds, struct timing *timing)
{
    uint32_t pages[PAGES];
    for (uint32_t i = 0; i < PAGES; i++)
        pages[i] = i;
    const struct seq_chunk chunk = {
        .position = DEPTH, .count = rows, .tables[CACHE_GROUP_FULL] = {0, PAGES, pages}};
    const struct step step = {.rows = rows, .chunk_count = 1, .chunks = &chunk};
    struct subgraph part;
    struct program *program = NULL;
    size_t count = rows * shape_items(&input->shape);
    float *floats = allocate(count, sizeof *floats);
    for (size_t i = 0; floats && i < count; i++)
        floats[i] = (float)(i % 61) - 30;
    const struct submission submission = {&step, .input = floats};
    if (subgraph_trace(&part, input, output) && floats && device_load(device, &part))
        program = program_create(
            device, &part, &(struct program_settings){.capacity = {rows, 1, {[CACHE_GROUP_FULL] = PAGES}}});
    *timing = (struct timing){.cost = subgraphs_cost(&part, 1)};
    work_add(&timing->work, &timing->cost, &step, (size_t[CACHE_GROUPS]){0}, 0);
    bool ok = program && run_once(program, &submission);
    if (ok) {
        if (!is_gpu(device))
            program_observe(program, observe, timing);
        size_t chunks = 0;
        double start = clock_now();
        for (; ok && (chunks == 0 || clock_now() < start + seconds); chunks++)
            ok = run_once(program, &submission);
        timing->whole = (clock_now() - start) / (double)chunks;
        for (size_t workload = 0; workload < WORKS; workload++)
            timing->seconds[workload] /= (double)chunks;
    }
    program_free(program);
    free(floats);
    subgraph_free(&part);
    return ok;
}

/* Timing a GPU's operations apart would slow them. So a part counts as its matrices, or as its attention if
 * it has none, less what a part with next to no work takes. */
static bool time_work(struct device *device, const yoke_array *input, const yoke_array *output, size_t rows,
                      double seconds, double idle, struct timing *timing)
{
    if (!time_part(device, input, output, rows, seconds, timing))
        return false;
    if (is_gpu(device))
        timing->seconds[timing->cost.weight_bytes ? WORK_MATRICES : WORK_ATTENTION] =
            fmax(timing->whole - idle, timing->whole / 4);
    return true;
}

static size_t layer_bytes(const struct format *format, size_t width)
{
    const struct weight matrix = {.rows = EXPANSION * width, .columns = width, .format = *format};
    return MATRICES * weight_matrix_bytes(&matrix);
}

static double products_of(const struct timing *timing)
{
    return timing->work.quantized_products + timing->work.float_products - timing->work.cache_products;
}

/* A matrix takes a time for its bytes and one for its matmuls. One token and many give two equations. */
static void solve(const struct timing *one, const struct timing *many, const struct timing *attending,
                  struct speeds *speeds)
{
    double alone = one->seconds[WORK_MATRICES] / products_of(one),
           together = many->seconds[WORK_MATRICES] / products_of(many);
    double product = (together * PROMPT_ROWS - alone) / (PROMPT_ROWS - 1);
    product = product < together / 2 ? together / 2 : product > alone * 0.9 ? alone * 0.9 : product;
    speeds->quantized_products = speeds->float_products = 1 / product;
    speeds->bandwidth = one->work.read_bytes / ((alone - product) * products_of(one));
    speeds->cache_products = attending->work.cache_products / attending->seconds[WORK_ATTENTION];
    speeds->items = many->seconds[WORK_ITEMS]
                        ? (double)(PROMPT_ROWS * many->cost.items) / many->seconds[WORK_ITEMS]
                        : speeds_from(speeds->bandwidth, 0).items;
}

static bool time_layers(struct device *device, struct graph *graph, const struct probe *probe,
                        const struct format formats[2], struct machine_info *machine)
{
    struct speeds *speeds = &machine->speeds;
    size_t width = smaller(round_up(larger(probe->width, 1), WIDTH_UNIT), MOST_WIDTH);
    size_t kinds = *probe->formats[1] ? 2 : 1;
    while (width > WIDTH_UNIT &&
           kinds * layer_bytes(&formats[0], width) + layer_bytes(&formats[kinds - 1], width) > probe->bytes)
        width -= WIDTH_UNIT;
    yoke_array *input =
        graph_record(graph, &(yoke_array){.operation = OP_ZEROS, .shape = SHAPE(DIM_TOKENS, width)});
    yoke_array *first = mlp(input, &formats[0]), *last = first, *attended = attend(first);
    yoke_array *other = kinds > 1 ? mlp(input, &formats[1]) : NULL;
    size_t left = probe->bytes - smaller(other ? layer_bytes(&formats[1], width) : 0, probe->bytes);
    for (size_t i = smaller(left / layer_bytes(&formats[0], width), MOST_LAYERS); i > 1; i--)
        last = mlp(last, &formats[0]);
    yoke_array *trifle = yoke_scale(input, 2);
    bool on_gpu = is_gpu(device);
    struct timing one, many, apart = {0};
    if (!graph_check(graph) || (on_gpu && !time_part(device, input, trifle, 1, probe->seconds / 4, &apart)))
        return false;
    double idle = machine->synchronisation_seconds = apart.whole;
    machine->operation_seconds = 0; /* the matrices bear that */
    if (!time_work(device, input, last, 1, probe->seconds, idle, &one) ||
        !time_work(device, input, on_gpu ? first : attended, PROMPT_ROWS, probe->seconds, idle, &many) ||
        (on_gpu && !time_work(device, first, attended, PROMPT_ROWS, probe->seconds, idle, &apart)))
        return false;
    solve(&one, &many, on_gpu ? &apart : &many, speeds);
    if (other && !time_work(device, input, other, PROMPT_ROWS, probe->seconds, idle, &many))
        return false;
    if (other)
        *(is_quantized(&formats[1]) ? &speeds->quantized_products : &speeds->float_products) =
            products_of(&many) / many.seconds[WORK_MATRICES];
    return true;
}

bool probe_run(const struct probe *probe, const struct device_settings *settings,
               struct machine_info *machine)
{
    struct format formats[2];
    struct graph *graph = graph_create();
    struct device *device = graph ? device_create(settings) : NULL;
    bool ok = device && format_named(probe->formats[0], &formats[0]) &&
              (!*probe->formats[1] || format_named(probe->formats[1], &formats[1])) &&
              time_layers(device, graph, probe, formats, machine);
    device_free(device);
    graph_free(graph);
    return ok;
}

/* A group's messages with one peer, as a link. It takes messages of one part, as the gauge's are. */
struct pairing {
    struct link link;
    yoke_group *group;
    int peer;
};

static bool send_to_peer(struct link *link, const struct iovec *parts, int count)
{
    const struct pairing *pairing = (struct pairing *)link;
    return count == 1 && group_send(pairing->group, pairing->peer, parts->iov_base, parts->iov_len);
}

static enum arrival receive_from_peer(struct link *link, struct buffer *message, double deadline)
{
    const struct pairing *pairing = (struct pairing *)link;
    return group_receive(pairing->group, pairing->peer, message, fmax(deadline - clock_now(), 0)) ? ARRIVED
                                                                                                  : LOST;
}

bool probe_link(yoke_group *group, int peer, bool leads, double deadline, struct link_info *link)
{
    struct pairing pairing = {{.send = send_to_peer, .receive = receive_from_peer}, group, peer};
    struct link_benchmark gauge;
    if (!link_benchmark_run(&pairing.link, leads, &gauge, deadline))
        return false;
    /* RDMA comes over cables between two machines, which work side by side. */
    int cabled = 0;
    for (int other = 0; other < yoke_group_size(group); other++)
        cabled += strncmp(yoke_group_link(group, other), "RDMA", 4) == 0;
    *link = (struct link_info){gauge.round_trip / 2, gauge.speed, cabled ? cabled : 1};
    return true;
}
