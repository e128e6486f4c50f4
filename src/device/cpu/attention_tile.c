#include "device/cpu/attention_tile.h"

#include <float.h>
#include <math.h>
#include <stdalign.h>

/* Stands for the log of an empty sum, and stays finite when others are taken from it. */
static const float NO_LSE = -1e30f;

struct geometry geometry_of(const struct cpu_context *machine, const yoke_array *cache, float scale)
{
    struct geometry geometry = {machine->kernels, scale, cache->kv_cache.value_dim,
                                .page = page_layout_of(cache, machine->cache_bits)};
    geometry.form = machine->precise ? FORM_FLOATS : form_for(&geometry.page.keys.format);
    return geometry;
}

static size_t float_bytes(const struct geometry *geometry)
{
    return round_up(geometry->page.width * sizeof(float), LINE);
}

size_t query_bytes(const struct geometry *geometry)
{
    return float_bytes(geometry) + form_bytes(geometry->form, geometry->page.width);
}

/* Scales some numbers, and transforms them as the page's are. Transforming twice multiplies by the size. */
static void match_page(const struct geometry *geometry, const float *x, size_t count, float scale, float *out)
{
    scale /= (float)larger(geometry->page.scrambled, 1);
    geometry->kernels->combine(OP_MULTIPLY, x, true, &scale, false, count, out);
    if (geometry->page.scrambled)
        geometry->kernels->scramble(out, count, geometry->page.scrambled);
}

void queries_add(struct attention_tile *queries, const float *query, struct range visible)
{
    const struct geometry *geometry = queries->geometry;
    uint8_t *own = queries->scratch + queries->count * query_bytes(geometry);
    match_page(geometry, query, geometry->page.width, geometry->scale, (float *)own);
    queries->lines[queries->count] = in_form(geometry->kernels, geometry->form, (float *)own,
                                             geometry->page.width, own + float_bytes(geometry));
    queries->visible[queries->count++] = visible;
}

static size_t sum_bytes(const struct geometry *geometry, size_t count)
{
    return count * round_up(geometry->value_dim, PANEL) * sizeof(float);
}

size_t partial_attention_bytes(const struct geometry *geometry, size_t count)
{
    return sum_bytes(geometry, count) + round_up(count * sizeof(struct running_softmax), LINE);
}

struct partial_attention partial_attention_at(const struct geometry *geometry, size_t count, void *memory)
{
    return (struct partial_attention){
        count, divide_up(geometry->value_dim, PANEL), memory,
        (struct running_softmax *)((uint8_t *)memory + sum_bytes(geometry, count))};
}

static float *sums_of(const struct partial_attention *outcome, size_t panel, size_t query)
{
    return outcome->sums + (panel * outcome->count + query) * PANEL;
}

void partial_attention_clear(const struct partial_attention *outcome)
{
    memset(outcome->sums, 0, outcome->panels * outcome->count * PANEL * sizeof(float));
    for (size_t i = 0; i < outcome->count; i++)
        outcome->softmaxes[i] = (struct running_softmax){.largest = -FLT_MAX};
}

/* How many of a page's tokens come before `position`. */
static size_t tokens_before(size_t position, size_t start)
{
    return smaller(larger(position, start) - start, PAGE_TOKENS);
}

static void mask_scores(const struct range *visible, size_t start, float scores[PAGE_TOKENS])
{
    for (size_t slot = tokens_before(visible->first, start); slot-- > 0;)
        scores[slot] = -INFINITY;
    for (size_t slot = tokens_before(visible->end, start); slot < PAGE_TOKENS; slot++)
        scores[slot] = -INFINITY;
}

static void weigh_scores(const struct partial_attention *outcome, const struct attention_tile *queries,
                         size_t start, float scores[][PAGE_TOKENS])
{
    const struct geometry *geometry = queries->geometry;
    for (size_t i = 0; i < queries->count; i++) {
        mask_scores(&queries->visible[i], start, scores[i]);
        float factor = geometry->kernels->weigh(scores[i], &outcome->softmaxes[i]);
        for (size_t panel = 0; factor != 1 && panel < outcome->panels; panel++) {
            float *sums = sums_of(outcome, panel, i);
            geometry->kernels->combine(OP_MULTIPLY, sums, true, &factor, false, PANEL, sums);
        }
    }
}

static void add_quantised_values(const struct geometry *geometry, const struct panel *values,
                                 const void *const *weights, size_t count, float *sums)
{
    alignas(LINE) float scales[PAGE_TOKENS], scaled[MOST_QUERIES][PAGE_TOKENS];
    alignas(LINE) struct activation_block blocks[MOST_QUERIES][PAGE_TOKENS / BLOCK];
    const void *lines[MOST_QUERIES];
    page_value_scales(&geometry->page, values->data, scales);
    __builtin_prefetch(values->data + geometry->page.value_panel_bytes + values->ahead - LINE);
    __builtin_prefetch(values->data + geometry->page.value_panel_bytes + values->ahead - 2 * LINE);
    for (size_t i = 0; i < count; i++) {
        geometry->kernels->combine(OP_MULTIPLY, weights[i], true, scales, true, PAGE_TOKENS, scaled[i]);
        lines[i] = in_form(geometry->kernels, geometry->form, scaled[i], PAGE_TOKENS, blocks[i]);
    }
    geometry->kernels->multiply[geometry->form](values, lines, count, sums);
}

/* A page of floats asks for the two halves of the next at once. */
static struct panel panel_at(const struct page_layout *layout, const uint8_t *page, size_t offset,
                             size_t columns, const uint8_t *next)
{
    struct panel panel = {offset ? &layout->values : &layout->keys, page + offset, columns,
                          .ahead = next - page};
    if (!layout->scrambled) {
        panel.ahead -= (ptrdiff_t)offset / 2;
        panel.apart = (ptrdiff_t)layout->bytes / 2;
    }
    return panel;
}

void queries_score(const struct attention_tile *queries, const uint8_t *page, const uint8_t *next,
                   float scores[][PAGE_TOKENS])
{
    const struct geometry *geometry = queries->geometry;
    struct panel keys = panel_at(&geometry->page, page, 0, geometry->page.width, next);
    memset(scores, 0, queries->count * sizeof *scores);
    geometry->kernels->multiply[geometry->form](&keys, queries->lines, queries->count, scores[0]);
}

void partial_attention_add_page(const struct partial_attention *outcome, const struct attention_tile *queries,
                                const uint8_t *page, size_t start, const uint8_t *next)
{
    const struct geometry *geometry = queries->geometry;
    const struct page_layout *layout = &geometry->page;
    size_t count = queries->count, seen = tokens_before(queries->visible[count - 1].end, start);
    alignas(LINE) float scores[MOST_QUERIES][PAGE_TOKENS];
    const void *weights[MOST_QUERIES];
    for (size_t i = 0; i < count; i++)
        weights[i] = scores[i];
    queries_score(queries, page, next, scores);
    weigh_scores(outcome, queries, start, scores);
    if (!layout->value_dim) {
        struct panel keys = panel_at(layout, page, 0, geometry->value_dim, next);
        geometry->kernels->multiply_transposed(&keys, weights, count, outcome->sums);
        return;
    }
    for (size_t panel = 0; panel < outcome->panels; panel++) {
        struct panel values =
            panel_at(layout, page, layout->key_bytes + panel * layout->value_panel_bytes, seen, next);
        values.unused_rows = PANEL - smaller(PANEL, geometry->value_dim - panel * PANEL);
        if (layout->scrambled)
            add_quantised_values(geometry, &values, weights, count, sums_of(outcome, panel, 0));
        else
            geometry->kernels->multiply[FORM_FLOATS](&values, weights, count, sums_of(outcome, panel, 0));
    }
}

static void blend(float *restrict a, const float *restrict b, const float factors[2], size_t count)
{
    float first = factors[0], second = factors[1];
    for (size_t i = 0; i < count; i++)
        a[i] = a[i] * first + b[i] * second;
}

void partial_attention_merge(const struct geometry *geometry, const struct partial_attention *outcome,
                             const struct partial_attention *later)
{
    for (size_t i = 0; i < outcome->count; i++) {
        struct running_softmax *a = &outcome->softmaxes[i], *b = &later->softmaxes[i];
        float largest = a->largest > b->largest ? a->largest : b->largest;
        float factors[PARTS] = {a->largest - largest, b->largest - largest};
        geometry->kernels->apply(OP_EXP, factors, PARTS, factors);
        a->largest = largest;
        blend(a->totals, b->totals, factors, PARTS);
        for (size_t panel = 0; panel < outcome->panels; panel++)
            blend(sums_of(outcome, panel, i), sums_of(later, panel, i), factors, PANEL);
    }
}

void partial_attention_write(const struct geometry *geometry, const struct partial_attention *outcome,
                             size_t query, const float *sink, float *out)
{
    size_t width = geometry->value_dim;
    float total = 0;
    for (size_t part = 0; part < PARTS; part++)
        total += outcome->softmaxes[query].totals[part];
    if (sink)
        total += expf(*sink - outcome->softmaxes[query].largest);
    for (size_t first = 0; first < width; first += PANEL)
        match_page(geometry, sums_of(outcome, first / PANEL, query), smaller(PANEL, width - first),
                   total == 0 ? 0 : 1 / total, out + first);
    if (geometry->with_lse) {
        geometry->kernels->apply(OP_LOG, &total, 1, &out[width]);
        out[width] = total == 0 ? NO_LSE : out[width] + outcome->softmaxes[query].largest;
    }
}
