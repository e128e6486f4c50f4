#include "device/ggml/graph_key.h"

enum { F16_MINUS_INFINITY = 0xfc00 };

/* As lines of the cache. */
struct kv_range {
    size_t length, from, to, snapshot;
};

/* Walks a step's stretches. A zeroed one is at the start. */
struct kv_range_iterator {
    size_t run, done;
};

static bool next_stretch(const struct step *step, struct kv_range_iterator *walk, struct kv_range *stretch)
{
    if (walk->run == step->run_count)
        return false;
    const struct seq_chunk *run = &step->runs[walk->run];
    size_t from = walk->done      ? run->slot + 1
                  : run->restored ? run->restored + 1
                  : run->position ? run->slot + 1
                                  : 0;
    size_t end = walk->done, snapshot = 0;
    while (end < run->count && !snapshot)
        snapshot = snapshot_after(run, run->position + end++);
    *stretch = (struct kv_range){end - walk->done, from, run->slot + 1, snapshot ? snapshot + 1 : 0};
    *walk = end < run->count ? (struct kv_range_iterator){walk->run, end} : (struct kv_range_iterator){walk->run + 1, 0};
    return true;
}

/* A stretch after a snapshot starts a bundle, since it may go on from there. Gives the lines that are needed.
 */
static size_t draw_bundles(struct outline *outline, const struct step *step)
{
    struct bundle *last = NULL;
    struct kv_range stretch;
    size_t lines = 0;
    for (struct kv_range_iterator walk = {0}; next_stretch(step, &walk, &stretch);) {
        if (last && last->length == stretch.length && !last->snapshots && !stretch.snapshot)
            last->count++;
        else
            *(last = &outline->bundles[outline->bundle_count++]) =
                (struct bundle){stretch.length, 1, stretch.snapshot > 0};
        lines = larger(lines, larger(larger(stretch.from, stretch.to), stretch.snapshot) + 1);
    }
    return lines;
}

static struct range lines_read(const struct step *step, enum reach reach, size_t window)
{
    struct range lines = {SIZE_MAX, 0};
    for (const struct seq_chunk *run = step->runs; run < step->runs + step->run_count; run++) {
        size_t position = window_start(run->position, window) / PAGE_TOKENS * PAGE_TOKENS;
        for (; position < run->position + run->count; position += PAGE_TOKENS) {
            size_t line = line_of(&run->tables[reach], position);
            lines = (struct range){smaller(lines.first, line), larger(lines.end, line + PAGE_TOKENS)};
        }
    }
    return (struct range){lines.first / LINE_UNIT * LINE_UNIT, round_up(lines.end, LINE_UNIT)};
}

bool outline_draw(struct outline *outline, struct cache *cache, const struct step *step)
{
    *outline = (struct outline){.rows = step->rows, .bundles = outline->bundles};
    for (enum reach reach = 0; reach < REACHES; reach++) {
        if (cache->most_lines[reach])
            outline->lines[reach] = lines_read(step, reach, reach == REACH_WINDOW ? cache->window : 0);
        if (!cache_reserve(cache, reach, outline->lines[reach].end))
            return false;
    }
    return !cache->most_lines[SORT_RECURRENT] ||
           cache_reserve(cache, SORT_RECURRENT, draw_bundles(outline, step));
}

bool outline_equal(const struct outline *a, const struct outline *b)
{
    return a->rows == b->rows && a->generation == b->generation && a->bundle_count == b->bundle_count &&
           memcmp(a->lines, b->lines, sizeof a->lines) == 0 &&
           memcmp(a->bundles, b->bundles, a->bundle_count * sizeof *a->bundles) == 0;
}

static void fill_mask(const struct outline *outline, const struct step *step, size_t window, uint16_t *mask)
{
    enum reach reach = window ? REACH_WINDOW : REACH_ALL;
    struct range lines = outline->lines[reach];
    for (size_t i = 0; i < step->rows * range_size(lines); i++)
        mask[i] = F16_MINUS_INFINITY;
    for (const struct seq_chunk *run = step->runs; run < step->runs + step->run_count; run++)
        for (size_t last = run->position; last < run->position + run->count;
             last++, mask += range_size(lines))
            for (size_t seen = window_start(last, window), count; seen <= last; seen += count) {
                count = smaller(last + 1 - seen, PAGE_TOKENS - seen % PAGE_TOKENS);
                memset(mask + line_of(&run->tables[reach], seen) - lines.first, 0, count * sizeof *mask);
            }
}

static void fill_bundle(const struct outline *outline, const struct step *step, const struct graph_input *feed,
                        int32_t *lines)
{
    struct kv_range_iterator walk = {0};
    struct kv_range stretch;
    for (size_t bundle = 0; bundle <= feed->which; bundle++)
        for (size_t i = 0; i < outline->bundles[bundle].count && next_stretch(step, &walk, &stretch); i++)
            if (bundle == feed->which)
                lines[i] = (int32_t)(feed->kind == FEED_FROM ? stretch.from
                                     : feed->kind == FEED_TO ? stretch.to
                                                             : stretch.snapshot);
}

static void fill_rows(const struct step *step, const struct graph_input *feed, int32_t *numbers)
{
    for (const struct seq_chunk *run = step->runs; run < step->runs + step->run_count; run++)
        for (size_t position = run->position; position < run->position + run->count; position++)
            *numbers++ =
                (int32_t)(feed->kind == FEED_LINES ? line_of(&run->tables[feed->which], position) : position);
}

void outline_fill(const struct outline *outline, const struct step *step, const struct graph_input *feed, void *data)
{
    if (feed->kind == FEED_TOKENS)
        memcpy(data, step->tokens, step->rows * sizeof *step->tokens);
    else if (feed->kind == FEED_MASK)
        fill_mask(outline, step, feed->which, data);
    else if (feed->kind >= FEED_FROM)
        fill_bundle(outline, step, feed, data);
    else
        fill_rows(step, feed, data);
}
