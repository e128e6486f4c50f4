/* A part refuses steps and requests that would lead its device outside a page table. */
#include "graph/operations.h"
#include "graph/validate.h"
#include "unit.h"

static struct graph *attend(size_t window, struct subgraph *part)
{
    struct graph *graph = graph_create();
    yoke_array *x = yoke_reshape(yoke_positions(graph), SHAPE(DIM_TOKENS, 1, 1));
    yoke_array *y = yoke_attention(x, x, x, 1, (struct kv_cache){.window = window});
    assert_ok(graph_check(graph) && subgraph_trace(part, NULL, y));
    return graph;
}

/* For one token in the fourth page, which is listed with those from `first` on. */
static struct seq_chunk run_with(enum cache_group cache_group, size_t first)
{
    static const uint32_t pages[4];
    struct seq_chunk chunk = {3 * PAGE_TOKENS, .count = 1};
    chunk.tables[cache_group] = (struct page_table){first, 4 - first, pages};
    return chunk;
}

static bool admits(size_t window, struct seq_chunk chunk)
{
    struct subgraph part = {0};
    struct graph *graph = attend(window, &part);
    bool admitted = subgraph_check_step(&part, &(struct step){1, NULL, 1, .chunks = &chunk});
    subgraph_free(&part);
    graph_free(graph);
    return admitted;
}

static void a_step_lists_every_page_that_is_seen(void **state)
{
    (void)state;
    assert_ok(admits(0, run_with(CACHE_GROUP_FULL, 0)));
    assert_refused(admits(0, run_with(CACHE_GROUP_FULL, 1)), "without the pages");
    assert_ok(admits(PAGE_TOKENS + 1, run_with(CACHE_GROUP_WINDOW, 2)));
    assert_refused(admits(PAGE_TOKENS + 2, run_with(CACHE_GROUP_WINDOW, 2)), "without the pages");
    assert_refused(admits(2, run_with(CACHE_GROUP_FULL, 0)), "without the pages");
}

static void a_request_names_a_cache_and_its_pages(void **state)
{
    (void)state;
    struct subgraph part = {0};
    struct graph *graph = attend(0, &part);
    struct seq_chunk own = run_with(CACHE_GROUP_FULL, 3), none = run_with(CACHE_GROUP_FULL, 4);
    assert_ok(subgraph_check_cache(&part, part.count - 2, &own));
    assert_refused(subgraph_check_cache(&part, part.count - 2, &none), "not here");
    assert_refused(subgraph_check_cache(&part, 0, &own), "not here");
    assert_refused(subgraph_check_cache(&part, part.count, &own), "not here");
    subgraph_free(&part);
    graph_free(graph);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_step_lists_every_page_that_is_seen),
                                       cmocka_unit_test(a_request_names_a_cache_and_its_pages)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
