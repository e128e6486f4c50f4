#include "device/ggml/graph_key.h"

enum { F16_MINUS_INFINITY = 0xfc00 };

/* As lines of the cache. */
struct kv_range {
    size_t length, from, to, snapshot;
};

/* Walks a step's ranges. A zeroed one is at the start. */
struct kv_range_iterator {
    size_t run, done;
};

static bool next_range(const struct step *step, struct kv_range_iterator *walk, struct kv_range *range)
{
    if (walk->run == step->chunk_count)
        return false;
    const struct seq_chunk *run = &step->chunks[walk->run];
    size_t from = walk->done      ? run->slot + 1
                  : run->restored ? run->restored + 1
                  : run->position ? run->slot + 1
                                  : 0;
    size_t end = walk->done, snapshot = 0;
    while (end < run->count && !snapshot)
        snapshot = snapshot_after(run, run->position + end++);
    *range = (struct kv_range){end - walk->done, from, run->slot + 1, snapshot ? snapshot + 1 : 0};
    *walk = end < run->count ? (struct kv_range_iterator){walk->run, end}
                             : (struct kv_range_iterator){walk->run + 1, 0};
    return true;
}

/* A range after a snapshot starts a sequence group, since it may go on from there. Gives the lines that are
 * needed.
 */
static size_t draw_seq_groups(struct graph_key *graph_key, const struct step *step)
{
    struct seq_group *last = NULL;
    struct kv_range range;
    size_t lines = 0;
    for (struct kv_range_iterator walk = {0}; next_range(step, &walk, &range);) {
        if (last && last->length == range.length && !last->snapshots && !range.snapshot)
            last->count++;
        else
            *(last = &graph_key->seq_groups[graph_key->seq_group_count++]) =
                (struct seq_group){range.length, 1, range.snapshot > 0};
        lines = larger(lines, larger(larger(range.from, range.to), range.snapshot) + 1);
    }
    return lines;
}

static struct range lines_read(const struct step *step, enum cache_group cache_group, size_t window)
{
    struct range lines = {SIZE_MAX, 0};
    for (const struct seq_chunk *run = step->chunks; run < step->chunks + step->chunk_count; run++) {
        size_t position = window_start(run->position, window) / PAGE_TOKENS * PAGE_TOKENS;
        for (; position < run->position + run->count; position += PAGE_TOKENS) {
            size_t line = line_of(&run->tables[cache_group], position);
            lines = (struct range){smaller(lines.first, line), larger(lines.end, line + PAGE_TOKENS)};
        }
    }
    return (struct range){lines.first / LINE_UNIT * LINE_UNIT, round_up(lines.end, LINE_UNIT)};
}

bool graph_key_draw(struct graph_key *graph_key, struct cache *cache, const struct step *step)
{
    *graph_key = (struct graph_key){.rows = step->rows, .seq_groups = graph_key->seq_groups};
    for (enum cache_group cache_group = 0; cache_group < CACHE_GROUPS; cache_group++) {
        if (cache->most_lines[cache_group])
            graph_key->lines[cache_group] =
                lines_read(step, cache_group, cache_group == CACHE_GROUP_WINDOW ? cache->window : 0);
        if (!cache_reserve(cache, cache_group, graph_key->lines[cache_group].end))
            return false;
    }
    return !cache->most_lines[SORT_RECURRENT] ||
           cache_reserve(cache, SORT_RECURRENT, draw_seq_groups(graph_key, step));
}

bool graph_key_equal(const struct graph_key *a, const struct graph_key *b)
{
    return a->rows == b->rows && a->generation == b->generation && a->seq_group_count == b->seq_group_count &&
           memcmp(a->lines, b->lines, sizeof a->lines) == 0 &&
           memcmp(a->seq_groups, b->seq_groups, a->seq_group_count * sizeof *a->seq_groups) == 0;
}

static void fill_mask(const struct graph_key *graph_key, const struct step *step, size_t window,
                      uint16_t *mask)
{
    enum cache_group cache_group = window ? CACHE_GROUP_WINDOW : CACHE_GROUP_FULL;
    struct range lines = graph_key->lines[cache_group];
    for (size_t i = 0; i < step->rows * range_size(lines); i++)
        mask[i] = F16_MINUS_INFINITY;
    for (const struct seq_chunk *run = step->chunks; run < step->chunks + step->chunk_count; run++)
        for (size_t last = run->position; last < run->position + run->count;
             last++, mask += range_size(lines))
            for (size_t seen = window_start(last, window), count; seen <= last; seen += count) {
                count = smaller(last + 1 - seen, PAGE_TOKENS - seen % PAGE_TOKENS);
                memset(mask + line_of(&run->tables[cache_group], seen) - lines.first, 0,
                       count * sizeof *mask);
            }
}

static void fill_seq_group(const struct graph_key *graph_key, const struct step *step,
                           const struct graph_input *graph_input, int32_t *lines)
{
    struct kv_range_iterator walk = {0};
    struct kv_range range;
    for (size_t seq_group = 0; seq_group <= graph_input->which; seq_group++)
        for (size_t i = 0; i < graph_key->seq_groups[seq_group].count && next_range(step, &walk, &range); i++)
            if (seq_group == graph_input->which)
                lines[i] = (int32_t)(graph_input->kind == GRAPH_INPUT_FROM ? range.from
                                     : graph_input->kind == GRAPH_INPUT_TO ? range.to
                                                                           : range.snapshot);
}

static void fill_rows(const struct step *step, const struct graph_input *graph_input, int32_t *numbers)
{
    for (const struct seq_chunk *run = step->chunks; run < step->chunks + step->chunk_count; run++)
        for (size_t position = run->position; position < run->position + run->count; position++)
            *numbers++ = (int32_t)(graph_input->kind == GRAPH_INPUT_LINES
                                       ? line_of(&run->tables[graph_input->which], position)
                                       : position);
}

void graph_key_fill(const struct graph_key *graph_key, const struct step *step,
                    const struct graph_input *graph_input, void *data)
{
    if (graph_input->kind == GRAPH_INPUT_TOKENS)
        memcpy(data, step->tokens, step->rows * sizeof *step->tokens);
    else if (graph_input->kind == GRAPH_INPUT_MASK)
        fill_mask(graph_key, step, graph_input->which, data);
    else if (graph_input->kind >= GRAPH_INPUT_FROM)
        fill_seq_group(graph_key, step, graph_input, data);
    else
        fill_rows(step, graph_input, data);
}
