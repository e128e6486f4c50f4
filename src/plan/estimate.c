#include "plan/estimate.h"

#include <math.h>

#include "device/host_queue.h"

/* A prompt's steps differ in the KV cache behind them. So many stand for all. */
enum { PROMPT_SAMPLES = 8 };

enum { HUGE_PAGES_BYTES = 8 << 20 }; /* one for each of a layer's few large arrays */

/* One half of a step computes while the other's sums travel, and a prompt's experts are fetched while others
 * compute. Neither is smooth, so this much of the shorter still shows. Fitted to Qwen3-0.6B over 1 Gbit/s. */
static const double UNHIDDEN = 1.0 / 3;

static size_t prompt_rows(const struct plan_candidate *candidate, size_t tokens)
{
    return smaller(smaller(plan_chunk(&candidate->plan, tokens), candidate->stage_costs[0]->cost_table->rows),
                   tokens);
}

/* A step of few rows touches only the start of each array, but that is a huge page. */
static size_t touched(size_t scratch, size_t rows, size_t most_rows)
{
    return smaller(scratch / most_rows * rows + HUGE_PAGES_BYTES, scratch);
}

struct memory_use estimate_memory_use(const struct plan_candidate *candidate, size_t rank,
                                      const struct layer_cost *layers, struct load load)
{
    const struct plan *plan = &candidate->plan;
    const struct stage_costs *stage_cost = candidate->stage_costs[rank / plan->tp_size];
    const struct cost_table *cost_table = stage_cost->cost_table;
    const struct layer_cost *head =
        rank < plan->tp_size ? stage_cost_entry(stage_cost, rank, ENTRY_HEAD) : &(struct layer_cost){0};
    const struct footprint *footprint = &layers->footprint;
    size_t window = layers->cost.window, pages = window_pages(window, cost_table->rows, load.context);
    size_t most_pages = window_pages(window, cost_table->rows, cost_table->model->decoder.context);
    size_t scratch =
        touched(footprint->scratch, prompt_rows(candidate, load.sequences * load.context), cost_table->rows) +
        head->footprint.scratch / HEAD_ROWS * smaller(load.sequences, HEAD_ROWS);
    const struct capacity one = {
        .slots = 1,
        .pages = {[CACHE_GROUP_FULL] = divide_up(load.context, PAGE_TOKENS), [CACHE_GROUP_WINDOW] = pages}};
    bool is_gpu = device_kind_info(candidate->cluster->machines[rank].kind)->is_gpu;
    struct tower_memory tower =
        rank == 0 ? cost_table->towers[candidate->cluster->machines->kind] : (struct tower_memory){0};
    size_t padding = footprint->padding + head->footprint.padding + tower.padding;
    if (is_gpu) /* it takes all at once */
        scratch = footprint->scratch + head->footprint.scratch;
    return (struct memory_use){
        .weights = layers->cost.weight_bytes + head->cost.weight_bytes + tower.weights,
        .cache = load.sequences * cache_bytes(footprint, &one),
        .scratch = scratch + (is_gpu ? 0 : padding) + plan_overhead(plan, cost_table->model, rank),
        .added = is_gpu ? padding : 0,
        .unused = footprint->scratch + head->footprint.scratch - scratch + tower.activations +
                  load.sequences * (most_pages - pages) * footprint->page[CACHE_GROUP_WINDOW],
    };
}

static bool is_asynchronous(const struct plan_candidate *candidate, size_t rank)
{
    return device_kind_info(candidate->cluster->machines[rank].kind)->asynchronous;
}

/* The waits that leave a GPU idle while it computes one part. An asynchronous one has them only at the ends
 * of a pipeline's stages: with one stage, the next step is queued before the host waits. */
static size_t stalls_in(const struct plan_candidate *candidate, size_t rank, const struct cost *cost)
{
    if (!device_kind_info(candidate->cluster->machines[rank].kind)->is_gpu || !cost->items)
        return 0;
    return is_asynchronous(candidate, rank) ? candidate->plan.stages > 1 : cost->exchanges + 1;
}

size_t estimate_synchronisations(const struct plan_candidate *candidate, size_t rank)
{
    const struct plan *plan = &candidate->plan;
    size_t stage = rank / plan->tp_size;
    if (is_asynchronous(candidate, rank)) { /* for the states that it sends on, and for the tokens */
        bool sends = stage + 1 < plan->stages || (stage > 0 && rank % plan->tp_size == 0);
        return (size_t)sends + (rank == 0);
    }
    struct layer_cost layers = stage_cost_sum(candidate->stage_costs[stage], rank % plan->tp_size, stage == 0,
                                              plan->bounds[stage], plan->bounds[stage + 1]);
    return stalls_in(candidate, rank, &layers.cost) +
           (stage == 0 ? stalls_in(candidate, rank,
                                   &stage_cost_entry(candidate->stage_costs[0], rank, ENTRY_HEAD)->cost)
                       : 0);
}

double delay_seconds(const struct delay *delay)
{
    double seconds = 0;
    for (enum cause cause = 0; cause < CAUSES; cause++)
        seconds += delay->of[cause];
    return seconds;
}

enum cause delay_cause(const struct delay *delay)
{
    enum cause largest = 0;
    for (enum cause cause = 0; cause < CAUSES; cause++)
        largest = delay->of[cause] > delay->of[largest] ? cause : largest;
    return largest;
}

static void add_delay(struct delay *delay, struct delay more, double times)
{
    for (enum cause cause = 0; cause < CAUSES; cause++)
        delay->of[cause] += times * more.of[cause];
}

static struct delay longer(struct delay a, struct delay b)
{
    return delay_seconds(&a) < delay_seconds(&b) ? b : a;
}

static struct delay computing(const struct plan_candidate *candidate, size_t rank,
                              const struct layer_cost *layer_cost, struct seq_chunk chunk)
{
    const struct machine_info *machine = &candidate->cluster->machines[rank];
    const struct speeds *speeds = &machine->speeds;
    const struct cost *cost = &layer_cost->cost;
    struct work work = {0};
    work_add(&work, cost, &(struct step){chunk.count, NULL, 1, .chunks = &chunk}, layer_cost->footprint.page,
             layer_cost->footprint.slot);
    if (chunk.count == 1) /* its experts may all be on one rank */
        work.read_bytes += (double)(cost->read_bytes - cost->common_bytes) -
                           cost->expert_chance * (double)cost->expert_bytes;
    struct delay delay = {{
        [CAUSE_BANDWIDTH] = work.read_bytes / speeds->bandwidth,
        [CAUSE_ARITHMETIC] = work.quantized_products / speeds->quantized_products +
                             (work.float_products - work.cache_products) / speeds->float_products +
                             work.cache_products / speeds->cache_products +
                             (double)(chunk.count * cost->items) / speeds->items,
        [CAUSE_OPERATIONS] = (double)cost->operations * machine->operation_seconds,
        [CAUSE_SYNCHRONISATIONS] =
            (double)stalls_in(candidate, rank, cost) * machine->synchronisation_seconds,
    }};
    double further = 1 - pow(1 - cost->expert_chance, (double)chunk.count) - cost->expert_chance;
    delay.of[CAUSE_BANDWIDTH] -=
        (1 - UNHIDDEN) *
        fmin(further * (double)cost->expert_bytes / speeds->bandwidth, delay.of[CAUSE_ARITHMETIC]);
    return delay;
}

static struct delay sending(const struct link_info *link, double messages, double bytes)
{
    return (struct delay){
        {[CAUSE_LATENCY] = messages * link->latency, [CAUSE_LINK_SPEED] = bytes / link->speed}};
}

/* A small sum goes from all to all, and a large one in two rounds that move less. Without a cable to each
 * peer it passes along the ranks and back. A round waits for the last of its messages, which Apple's table
 * puts at the root of their count times as long as one. */
static struct delay exchanging(const struct link_info *link, size_t width, const struct cost *cost,
                               size_t rows)
{
    double peers = (double)width - 1, count = (double)cost->exchanges,
           bytes = (double)(rows * cost->exchanged_bytes) / 2;
    if (link->ports > 1 && peers > link->ports)
        return sending(link, count * peers, 2 * bytes);
    double shared = link->ports > 1 ? 1 : peers; /* how many peers' bytes pass one port */
    struct delay direct = sending(link, count * sqrt(peers), bytes * shared),
                 rounds = sending(link, 2 * count * sqrt(peers), 2 * bytes * shared / (double)width);
    return delay_seconds(&direct) < delay_seconds(&rounds) ? direct : rounds;
}

/* A stage waits for its slowest rank. */
static struct delay stage_delay(const struct plan_candidate *candidate, size_t stage,
                                const struct layer_cost *layer_costs, struct seq_chunk chunk)
{
    size_t width = candidate->plan.tp_size, first = stage * width,
           halves = width > 1 && chunk.count >= 2 * HALF_UNIT && !is_asynchronous(candidate, first) ? 2 : 1;
    struct delay slowest = {0}, delay = {0};
    chunk.position += (chunk.count - chunk.count / halves) / 2;
    chunk.count /= halves;
    for (size_t rank = first; rank < first + width; rank++)
        slowest = longer(slowest, computing(candidate, rank, &layer_costs[rank], chunk));
    if (width == 1)
        return slowest;
    struct link_info link = cluster_link_among(candidate->cluster, first, width);
    struct delay exchanges = exchanging(&link, width, &layer_costs[first].cost, chunk.count);
    bool link_is_slower = delay_seconds(&exchanges) > delay_seconds(&slowest);
    add_delay(&delay, link_is_slower ? exchanges : slowest, (double)halves);
    add_delay(&delay, link_is_slower ? slowest : exchanges, halves > 1 ? 2 * UNHIDDEN : 1);
    return delay;
}

/* Each rank passes the states on to the one in its place in the next stage. The last returns only a row. */
static struct delay passing(const struct plan_candidate *candidate, size_t stage, size_t rows)
{
    const struct plan *plan = &candidate->plan;
    if (plan->stages == 1)
        return (struct delay){0};
    size_t hidden = candidate->stage_costs[0]->cost_table->model->decoder.state_width;
    return sending(&candidate->cluster->links[(stage + 1) * plan->tp_size - 1], 1,
                   (double)((stage + 1 < plan->stages ? rows : 1) * hidden * sizeof(float)));
}

/* The leader sends the step and later its result, and gathers the logits. */
static struct delay head_delay(const struct plan_candidate *candidate)
{
    size_t width = candidate->plan.tp_size,
           vocabulary = candidate->stage_costs[0]->cost_table->model->decoder.output_width;
    struct layer_cost layer_costs[GROUP_MOST_RANKS] = {0};
    for (size_t rank = 0; rank < width; rank++)
        layer_costs[rank] = *stage_cost_entry(candidate->stage_costs[0], rank, ENTRY_HEAD);
    struct delay delay = stage_delay(candidate, 0, layer_costs, (struct seq_chunk){.count = 1});
    struct link_info link = cluster_link_among(candidate->cluster, 0, width);
    double range = (double)(vocabulary * sizeof(float)) / (double)width;
    if (width > 1)
        add_delay(&delay, sending(&link, 3, link.ports > 1 ? range : range * (double)(width - 1)), 1);
    return delay;
}

static void layer_cost_ranks(const struct plan_candidate *candidate, struct layer_cost *layer_costs)
{
    const struct plan *plan = &candidate->plan;
    for (size_t stage = 0; stage < plan->stages; stage++)
        for (size_t member = 0; member < plan->tp_size; member++)
            layer_costs[stage * plan->tp_size + member] =
                stage_cost_sum(candidate->stage_costs[stage], member, stage == 0, plan->bounds[stage],
                               plan->bounds[stage + 1]);
}

/* A step's way through all stages. `pace` gets the time between steps that follow each other. */
static struct delay round_trip(const struct plan_candidate *candidate, const struct layer_cost *layer_costs,
                               struct seq_chunk chunk, struct delay *pace)
{
    struct delay trip = {0}, slowest = {0}, in_flight = {0};
    for (size_t stage = 0; stage < candidate->plan.stages; stage++) {
        struct delay own = stage_delay(candidate, stage, layer_costs, chunk),
                     onward = passing(candidate, stage, chunk.count);
        add_delay(&trip, own, 1);
        add_delay(&trip, onward, 1);
        onward.of[CAUSE_LATENCY] = 0;
        slowest = longer(slowest, longer(own, onward));
    }
    add_delay(&in_flight, trip, 1 / (double)plan_depth(&candidate->plan));
    *pace = longer(slowest, in_flight);
    return trip;
}

struct delay estimate_token(const struct plan_candidate *candidate, size_t context)
{
    struct layer_cost layer_costs[GROUP_MOST_RANKS] = {0};
    layer_cost_ranks(candidate, layer_costs);
    struct delay pace, delay = head_delay(candidate);
    add_delay(
        &delay,
        round_trip(candidate, layer_costs, (struct seq_chunk){.position = context - 1, .count = 1}, &pace),
        1);
    return delay;
}

struct delay estimate_prompt(const struct plan_candidate *candidate, size_t tokens)
{
    struct layer_cost layer_costs[GROUP_MOST_RANKS] = {0};
    layer_cost_ranks(candidate, layer_costs);
    size_t rows = prompt_rows(candidate, tokens);
    size_t before = tokens - rows, samples = smaller(divide_up(before, rows), PROMPT_SAMPLES);
    struct delay pace, delay = head_delay(candidate);
    add_delay(
        &delay,
        round_trip(candidate, layer_costs, (struct seq_chunk){.position = before, .count = rows}, &pace), 1);
    for (size_t i = 0; i < samples; i++) {
        size_t middle = before * (2 * i + 1) / (2 * samples);
        round_trip(candidate, layer_costs,
                   (struct seq_chunk){.position = middle - smaller(rows / 2, middle), .count = rows}, &pace);
        add_delay(&delay, pace, (double)before / (double)(rows * samples));
    }
    return delay;
}
