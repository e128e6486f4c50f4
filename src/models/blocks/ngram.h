/* N-gram embeddings, which a layer adds to the residual streams as far as each stream matches their key. */
#pragma once

#include "models/family.h"

/* A table without its multipliers and weights. Its heads' sizes are the primes from `least_rows` on, after
 * those of so many earlier tables. NULL after a failure. */
struct ngram_table *ngram_table_make(const struct scope *s, const struct decoder *decoder, size_t length,
                                     size_t heads_each, size_t least_rows, size_t earlier_tables);

/* Replaces the multipliers if the config lists them. */
void ngram_read_multipliers(const struct scope *s, struct ngram_table *table);

/* Finds the table's weight, or its parts `name`.shards.0 and on, and gives the tokens' embeddings. `rows` is
 * that of a whole weight. */
yoke_array *ngram_embed(const struct scope *s, const char *name, struct ngram_table *table, size_t rows,
                        size_t width, yoke_array *token_ids);

/* [tokens, streams], from keys and queries [tokens, streams, hidden] that are normalised. */
yoke_array *ngram_gates(yoke_array *keys, yoke_array *queries);
