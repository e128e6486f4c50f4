#include "plan/cost_table.h"

/* Layers with the same fingerprint cost the same. */
static bool sort_layers(struct ledger *ledger)
{
    const struct model *model = ledger->model;
    uint64_t *prints =
        arena_allocate(&ledger->arena, ENTRY_FIRST_KIND + model->decoder.layers, sizeof *prints);
    ledger->entries = ENTRY_FIRST_KIND;
    for (size_t layer = 0; prints && layer < model->decoder.layers; layer++) {
        struct subgraph part;
        if (!part_trace(&part, model->states[layer], model->states[layer + 1]))
            return false;
        uint64_t print = 0;
        for (size_t i = 0; i < part.count; i++)
            print += part.arrays[i] == part.input ? 0 : array_fingerprint(0, part.arrays[i]);
        part_free(&part);
        size_t entry = ENTRY_FIRST_KIND;
        while (entry < ledger->entries && prints[entry] != print)
            entry++;
        if (entry == ledger->entries) {
            prints[ledger->entries++] = print;
            ledger->examples[entry] = layer;
        }
        ledger->entry_of[layer] = entry;
    }
    return prints;
}

bool ledger_open(struct ledger *ledger, const struct model *model, const struct device *device, size_t rows)
{
    size_t layers = model->decoder.layers;
    *ledger = (struct ledger){model, device_facts(device)->traits, .rows = rows};
    const struct stage_costs *alone;
    if (!(ledger->entry_of = arena_allocate(&ledger->arena, layers, sizeof(size_t))) ||
        !(ledger->examples = arena_allocate(&ledger->arena, ENTRY_FIRST_KIND + layers, sizeof(size_t))) ||
        !sort_layers(ledger) ||
        !(alone = ledger_sheet(ledger, &(struct machine_facts){.kind = DEVICE_CPU}, 1, NULL, false)))
        return false;
    ledger->whole = sheet_sum(alone, 0, true, 0, layers);
    tally_add(&ledger->whole, sheet_entry(alone, 0, ENTRY_HEAD));
    return true;
}

void ledger_close(struct ledger *ledger)
{
    arena_free(&ledger->arena);
}

/* A GPU reads its weights in the types that it holds them in. A tied head's holder is the embedding. */
static void widen(struct layer_cost *tally, const struct layer_cost *holder)
{
    struct cost *cost = &tally->cost;
    double growth = 1 + (double)holder->footprint.padding / (double)larger(holder->cost.weight_bytes, 1);
    size_t *figures[] = {&cost->read_bytes, &cost->common_bytes, &cost->expert_bytes};
    for (size_t i = 0; i < COUNT_OF(figures); i++)
        *figures[i] = (size_t)((double)*figures[i] * growth);
}

/* The first stage's portion with no layers is the embedding and the head. */
static bool tally_member(const struct ledger *ledger, const struct shard_spec *share, enum device_kind kind,
                         struct layer_cost *tallies)
{
    struct device_traits traits = ledger->traits;
    traits.kind = kind;
    bool ok = true;
    for (size_t entry = ENTRY_HEAD; ok && entry < ledger->entries; entry++) {
        bool ends = entry == ENTRY_HEAD;
        size_t first = ends ? 0 : ledger->examples[entry];
        struct layer_cost *layers = &tallies[ends ? ENTRY_EMBEDDING : entry];
        struct portion portion;
        struct footprint head;
        ok = portion_make(&portion, ledger->model, share, ends, first, first + !ends) &&
             portion_footprint(&portion, &traits, ledger->rows, &layers->footprint, &head);
        layers->cost = parts_cost(&portion.parts[PART_LAYERS], 1);
        if (ok && ends) {
            tallies[entry] = (struct layer_cost){parts_cost(&portion.parts[PART_HEAD], 1), head};
            tallies[entry].cost.weight_bytes = /* none for a matrix that the embedding has */
                parts_cost(portion.parts, COUNT_OF(portion.parts)).weight_bytes - layers->cost.weight_bytes;
        }
        portion_free(&portion);
    }
    if (ok && device_kind_info(kind)->is_gpu) {
        for (size_t entry = ENTRY_FIRST_KIND; entry < ledger->entries; entry++)
            widen(&tallies[entry], &tallies[entry]);
        widen(&tallies[ENTRY_HEAD],
              &tallies[tallies[ENTRY_HEAD].footprint.padding ? ENTRY_HEAD : ENTRY_EMBEDDING]);
    }
    return ok;
}

static bool is_sheet_for(const struct stage_costs *sheet, const struct machine_facts *machines, size_t width,
                         const double *shares, bool whole_experts)
{
    bool same = sheet->width == width && sheet->whole_experts == whole_experts;
    for (size_t member = 0; same && member < width; member++)
        same = sheet->shares[member] == shares[member] && sheet->kinds[member] == machines[member].kind;
    return same;
}

const struct stage_costs *ledger_sheet(struct ledger *ledger, const struct machine_facts *machines, size_t width,
                                 const double *shares, bool whole_experts)
{
    static const double ALONE[] = {1};
    shares = width == 1 ? ALONE : shares;
    struct stage_costs *sheet = ledger->sheets;
    while (sheet && !is_sheet_for(sheet, machines, width, shares, whole_experts))
        sheet = sheet->next;
    if (sheet || !(sheet = arena_allocate(&ledger->arena, 1,
                                          sizeof *sheet + width * ledger->entries * sizeof *sheet->tallies)))
        return sheet;
    *sheet = (struct stage_costs){ledger, width, .whole_experts = whole_experts, .next = ledger->sheets};
    memcpy(sheet->shares, shares, width * sizeof *shares);
    for (size_t member = 0; member < width; member++)
        if (!tally_member(ledger, &(struct shard_spec){member, width, shares, whole_experts},
                          sheet->kinds[member] = machines[member].kind,
                          sheet->tallies + member * ledger->entries)) {
            error_add_context("rank %zu", member);
            return NULL;
        }
    return ledger->sheets = sheet;
}

void tally_add(struct layer_cost *tally, const struct layer_cost *more)
{
    cost_add(&tally->cost, &more->cost);
    for (size_t reach = 0; reach < REACHES; reach++)
        tally->footprint.page[reach] += more->footprint.page[reach];
    tally->footprint.padding += more->footprint.padding;
    tally->footprint.slot += more->footprint.slot;
    tally->footprint.scratch = larger(tally->footprint.scratch, more->footprint.scratch);
}

struct layer_cost sheet_sum(const struct stage_costs *sheet, size_t member, bool embeds, size_t first, size_t end)
{
    struct layer_cost sum = embeds ? *sheet_entry(sheet, member, ENTRY_EMBEDDING) : (struct layer_cost){0};
    for (size_t layer = first; layer < end; layer++)
        tally_add(&sum, sheet_entry(sheet, member, sheet->ledger->entry_of[layer]));
    return sum;
}
