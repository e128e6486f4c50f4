#include "models/blocks/ngram.h"

#include <math.h>
#include <stdio.h>

#include "base/json.h"

enum { MOST_PARTS = 1 << 16, MOST_TABLES = 16 };

static size_t prime_from(size_t number)
{
    number = larger(number, 2);
    for (size_t divisor = 2; divisor * divisor <= number;) {
        bool divides = number % divisor == 0;
        number += divides;
        divisor = divides ? 2 : divisor + 1;
    }
    return number;
}

struct ngram_table *ngram_table_make(const struct scope *s, const struct decoder *decoder, size_t length,
                                     size_t heads_each, size_t least_rows, size_t earlier_tables)
{
    size_t heads = (length - 1) * heads_each;
    config_require(s,
                   length >= 2 && length <= LONGEST_NGRAM && heads <= MOST_NGRAM_HEADS &&
                       earlier_tables < MOST_TABLES,
                   "the limits are n-grams of 2 to %d tokens, %d heads and %d tables", LONGEST_NGRAM,
                   MOST_NGRAM_HEADS, MOST_TABLES);
    struct ngram_table *table =
        graph_failed(s->graph) ? NULL : arena_allocate(&s->graph->arena, 1, sizeof *table);
    if (!table) {
        graph_fail(s->graph);
        return NULL;
    }
    *table = (struct ngram_table){length, heads, .vocabulary = decoder->vocabulary};
    for (size_t i = 0; i < (earlier_tables + 1) * heads; i++) {
        size_t rows = prime_from(least_rows);
        table->head_starts[i % heads + 1] = table->head_starts[i % heads] + rows;
        least_rows = rows + 1;
    }
    return table;
}

struct part_name {
    char text[LONGEST_PATH];
};

static struct part_name part_name(const char *name, size_t index)
{
    struct part_name part;
    snprintf(part.text, sizeof part.text, "%s.shards.%zu", name, index);
    return part;
}

void ngram_read_multipliers(const struct scope *s, struct ngram_table *table)
{
    const json_t *given = json_member(s->config, "ngram_multipliers");
    config_require(s, !given || json_array_size(given) == table->length,
                   "ngram_multipliers must have %zu numbers", table->length);
    for (size_t i = 0; given && i < table->length; i++)
        table->multipliers[i] = (uint64_t)json_integer_value(json_array_get(given, i));
}

yoke_array *ngram_embed(const struct scope *s, const char *name, struct ngram_table *table, size_t rows,
                        size_t width, yoke_array *token_ids)
{
    size_t parts = 0, total = 0;
    while (parts < MOST_PARTS && has(s, part_name(name, parts).text))
        parts++;
    table->width = width;
    table->part_count = larger(parts, 1);
    if (!(table->parts = arena_allocate(&s->graph->arena, table->part_count, sizeof *table->parts)))
        return graph_fail(s->graph);
    for (size_t i = 0; i < table->part_count; total += table->parts[i++]->rows) {
        struct part_name own = part_name(name, i);
        struct weight wanted = {parts ? own.text : name, .rows = parts ? stored_rows(s, own.text) : rows,
                                width, .sensitive = true};
        const struct weight *part = table->parts[i] = find_weight(s, wanted);
        if (!part)
            return graph_fail(s->graph);
        if (!format_equal(&part->format, &table->parts[0]->format) ||
            (part->sources && part->sources->layout != LAYOUT_ROWS))
            return graph_refuse(s->graph,
                                "%s must be stored row by row, in the format of the table's other parts",
                                part->name);
    }
    config_require(s, total >= table->head_starts[table->heads], "%s%s has %zu rows, but its heads need %zu",
                   s->path, name, total, table->head_starts[table->heads]);
    config_require(s, table->padding < table->vocabulary,
                   "the token that pads n-grams is outside the vocabulary");
    return yoke_ngram_lookup(token_ids, table);
}

/* The sigmoid of each product's signed square root. */
yoke_array *ngram_gates(yoke_array *keys, yoke_array *queries)
{
    yoke_array *products = yoke_flatten(yoke_sum(yoke_multiply(keys, queries), 1));
    products = yoke_scale(products, 1 / sqrtf((float)width_of(keys)));
    yoke_array *sizes = yoke_clamp(yoke_maximum(products, yoke_scale(products, -1)), 1e-6f, INFINITY);
    return yoke_apply(OP_SIGMOID, yoke_divide(products, yoke_apply(OP_SQRT, sizes)));
}
