#include "weights/ngram_table.h"

#include <math.h>

#include "weights/random.h"

/* What these heads have of one of the table's parts, which starts at row `start`. It may have no rows. */
static struct weight own_rows(const struct ngram_lookup *lookup, const struct weight *part, size_t start)
{
    const size_t *starts = lookup->table->head_starts;
    size_t first = smaller(larger(starts[lookup->heads.first], start) - start, part->rows);
    size_t end = smaller(larger(starts[lookup->heads.end], start) - start, part->rows);
    return weight_slice(part, WEIGHT_ROWS, (struct range){first, end});
}

size_t ngram_lookup_bytes(const struct ngram_lookup *lookup)
{
    size_t bytes = 0;
    for (size_t i = 0, start = 0; i < lookup->table->part_count; start += lookup->table->parts[i++]->rows) {
        struct weight own = own_rows(lookup, lookup->table->parts[i], start);
        bytes += weight_matrix_bytes(&own);
    }
    return bytes;
}

bool ngram_lookup_want(const struct ngram_lookup *lookup, struct byte_regions *wanted)
{
    for (size_t i = 0, start = 0; i < lookup->table->part_count; start += lookup->table->parts[i++]->rows) {
        struct weight own = own_rows(lookup, lookup->table->parts[i], start);
        if (own.rows && !weight_want(&own, wanted))
            return false;
    }
    return true;
}

/* The ids may have come from another rank, so any number gives one in the vocabulary. */
static size_t hashed_row(const struct ngram_table *table, const float *ids, size_t head)
{
    size_t length = 2 + head / (table->heads / (table->length - 1));
    uint64_t hash = 0;
    bool blocked = false;
    for (size_t i = 0; i < length; i++) {
        size_t id = (size_t)fminf(fmaxf(ids[i], 0), (float)table->vocabulary);
        blocked |= id == 0 || (i > 0 && table->restarts && id - 1 == table->padding);
        id = blocked ? table->padding : id - 1;
        hash ^= (table->id_map ? table->id_map[id] : id) * table->multipliers[i];
    }
    return table->head_starts[head] + hash % (table->head_starts[head + 1] - table->head_starts[head]);
}

/* Changes `row` from the table's into the part's. */
static const struct weight *find_part(const struct ngram_table *table, size_t *row)
{
    const struct weight **part = table->parts;
    for (; *row >= (*part)->rows; part++)
        *row -= (*part)->rows;
    return *part;
}

/* The disk is asked for all rows at once, which it serves side by side. */
static void read_ahead(const struct ngram_table *table, size_t row)
{
    const struct weight *part = find_part(table, &row);
    struct byte_region regions[SOURCE_TENSORS];
    if (part->source_count == 0)
        return;
    source_locate(part->sources, (struct extent){row, row + 1}, (struct extent){0, part->columns}, regions);
    for (size_t i = 0; i < SOURCE_FACTORS; i++)
        if (source_tensor(part->sources, i))
            shard_read_ahead(source_tensor(part->sources, i)->shard, &regions[i]);
}

bool ngram_lookup_read(const struct ngram_lookup *lookup, const float *ids, size_t tokens, float *out)
{
    const struct ngram_table *table = lookup->table;
    size_t heads = range_size(lookup->heads);
    struct arena arena = {0};
    struct rows stored;
    size_t *rows = arena_allocate(&arena, tokens * heads + 1, sizeof *rows);
    bool ok = rows && rows_allocate(&stored, &arena, &table->parts[0]->format, table->width);
    for (size_t i = 0; ok && i < tokens * heads; i++) {
        rows[i] = hashed_row(table, ids + i / heads * table->length, lookup->heads.first + i % heads);
        read_ahead(table, rows[i]);
    }
    memset(out, 0, tokens * table->heads * table->width * sizeof *out);
    for (size_t i = 0; ok && i < tokens * heads; i++) {
        const struct weight *part = find_part(table, &rows[i]);
        ok = weight_read_row(part, rows[i], &stored,
                             out +
                                 (i / heads * table->heads + lookup->heads.first + i % heads) * table->width);
    }
    arena_free(&arena);
    return ok;
}
