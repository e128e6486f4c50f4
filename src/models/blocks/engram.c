#include "models/blocks/engram.h"

#include "base/json.h"
#include "models/blocks/hyper_connections.h"
#include "models/blocks/ngram.h"
#include "models/numpy_random.h"
#include "text/folded_vocabulary.h"

static const char MAP_KEY[] = "engram_token_map";

bool engram_add_token_map(const char *folder, const json_t *text_config, json_t *config)
{
    const json_t *layers = json_member(text_config, "engram_layer_ids");
    if (json_member(config, MAP_KEY) || (layers && json_array_size(layers) == 0))
        return true;
    struct tokenizer *tokenizer = tokenizer_load(folder);
    json_t *map = tokenizer ? folded_vocabulary(tokenizer) : NULL;
    tokenizer_free(tokenizer);
    return map ? json_object_set_new(config, MAP_KEY, map) == 0
               : failure_within("the engram layers need the tokenizer");
}

/* Random weights have no tokenizer, and get any map. So do ids that the tokenizer lacks. */
static const uint32_t *read_map(const struct scope *s, size_t vocabulary, size_t folded)
{
    const json_t *given = json_member(s->outer, MAP_KEY);
    uint32_t *map = arena_allocate(&s->graph->arena, vocabulary, sizeof *map);
    size_t found = 0;
    for (size_t i = 0; map && i < vocabulary; i++) {
        map[i] = (uint32_t)(given ? (size_t)json_integer_value(json_array_get(given, i)) : i % folded);
        found = larger(found, (size_t)map[i] + 1);
    }
    if (!map)
        graph_fail(s->graph);
    config_require(s, !given || found == folded,
                   "engram_compressed_vocab_size is %zu, but the tokenizer gives %zu", folded, found);
    return map;
}

/* A size of 0 stands for the map's own. */
static size_t folded_size(const struct scope *s)
{
    const json_t *map = json_member(s->outer, MAP_KEY);
    size_t given = config_count(s, "engram_compressed_vocab_size", 99092), found = 1;
    for (size_t i = 0; i < json_array_size(map); i++)
        found = larger(found, (size_t)json_integer_value(json_array_get(map, i)) + 1);
    return given ? given : found;
}

static yoke_array *embed(const struct scope *s, const struct decoder *decoder, size_t layer, size_t index,
                         yoke_array *token_ids)
{
    size_t folded = folded_size(s);
    struct ngram_table *table =
        ngram_table_make(s, decoder, config_size(s, "engram_max_ngram_size", 4),
                         config_size(s, "engram_n_heads", 8), config_large(s, "engram_vocab_size", 0), index);
    if (!table)
        return graph_fail(s->graph);
    numpy_integers((uint32_t)(10007 * layer), INT64_MAX / folded / 2, table->length, table->multipliers);
    for (size_t i = 0; i < table->length; i++)
        table->multipliers[i] = 2 * table->multipliers[i] + 1;
    table->id_map = read_map(s, decoder->vocabulary, folded);
    table->padding = config_count(s, "engram_pad_token_id", 2);
    return ngram_embed(s, "embed", table, larger(config_large(s, "engram_num_embeddings", index), 1),
                       config_size(s, "engram_head_dim", 256), token_ids);
}

yoke_array *engram(const struct scope *s, const struct decoder *decoder, size_t layer, yoke_array *token_ids,
                   yoke_array *streams)
{
    size_t place = config_place(s, "engram_layer_ids", layer), hidden = decoder->hidden,
           count = larger(width_of(streams) / hidden, 1);
    if (!place)
        return streams;
    struct scope in = enter(s, "engram");
    yoke_array *kv =
        linear(&in, "wkv", embed(&in, decoder, layer, place - 1, token_ids), (count + 1) * hidden);
    bool multiplied = has(&in, "qk_weight");
    yoke_array *gains = parameter(&in, multiplied ? "qk_weight" : "q_weight", SHAPE(count, hidden), 1);
    gains = multiplied ? gains : yoke_multiply(gains, parameter(&in, "k_weight", SHAPE(count, hidden), 1));
    yoke_array *keys = yoke_multiply(
        yoke_rms_norm(split_heads(yoke_slice(kv, 0, count * hidden), count), NULL, decoder->epsilon), gains);
    yoke_array *gates = ngram_gates(keys, yoke_rms_norm(split_heads(streams, count), NULL, decoder->epsilon));
    return yoke_add(streams, spread_to_streams(yoke_slice(kv, count * hidden, hidden), gates));
}
