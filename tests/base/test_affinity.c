/* Plans for hwloc's synthetic machines, and their effect on this one. */
#include <poll.h>
#include <stdatomic.h>

#include "base/affinity.h"
#include "base/buffer.h"
#include "base/memory.h"
#include "base/pool.h"
#include "base/system.h"
#include "unit.h"

struct machine {
    const char *shape;
    const char *mask, *slow; /* lists of hardware threads, or NULL */
    size_t quota;            /* 0 for none */
};

static hwloc_topology_t topology_of(struct machine machine)
{
    hwloc_topology_t topology;
    hwloc_bitmap_t set = hwloc_bitmap_alloc();
    assert_false(hwloc_topology_init(&topology) || hwloc_topology_set_synthetic(topology, machine.shape) ||
                 hwloc_topology_load(topology));
    if (machine.mask)
        assert_false(hwloc_bitmap_list_sscanf(set, machine.mask) ||
                     hwloc_topology_restrict(topology, set, 0));
    if (machine.slow)
        assert_false(hwloc_bitmap_list_sscanf(set, machine.slow) ||
                     hwloc_cpukinds_register(topology, set, 0, 0, NULL, 0) ||
                     hwloc_bitmap_andnot(set, hwloc_topology_get_topology_cpuset(topology), set) ||
                     hwloc_cpukinds_register(topology, set, 1, 0, NULL, 0));
    hwloc_bitmap_free(set);
    return topology;
}

static void print_set(struct buffer *text, const char *before, hwloc_const_bitmap_t set)
{
    char list[64];
    hwloc_bitmap_list_snprintf(list, sizeof list, set);
    buffer_print(text, "%s%s", before, list);
}

/* "8 on 0-7/2": the threads use these, in 2 groups that are bound apart. "@1": the weights' nodes. */
static void describe(const struct affinity *affinity, struct buffer *text)
{
    hwloc_bitmap_t all = hwloc_bitmap_alloc();
    size_t groups = 0;
    for (size_t thread = 0; affinity->seats && thread < affinity->threads; thread++) {
        hwloc_const_cpuset_t seat = affinity->seats[thread];
        int sharing = 0, depth = hwloc_get_type_or_below_depth(affinity->topology, HWLOC_OBJ_CORE);
        for (size_t other = 0; other < affinity->threads; other++)
            sharing += hwloc_bitmap_intersects(seat, affinity->seats[other]);
        assert_in_range(sharing, 1, hwloc_get_nbobjs_inside_cpuset_by_depth(affinity->topology, seat, depth));
        groups += !hwloc_bitmap_intersects(all, seat);
        hwloc_bitmap_or(all, all, seat);
    }
    buffer_print(text, "%s%zu", text->size ? "; " : "", affinity->threads);
    if (groups)
        print_set(text, " on ", all);
    if (groups > 1)
        buffer_print(text, "/%zu", groups);
    if (affinity->nodes)
        print_set(text, " @", affinity->nodes);
    hwloc_bitmap_free(all);
}

static void assert_plan(struct machine machine, size_t ranks, size_t threads, const char *expected)
{
    struct buffer text = {0};
    for (size_t rank = 0; rank < ranks; rank++) {
        struct affinity affinity;
        struct affinity_wish wish = {rank, ranks, threads, machine.quota ? machine.quota : SIZE_MAX};
        assert_ok(affinity_plan(&affinity, topology_of(machine), &wish));
        describe(&affinity, &text);
        affinity_free(&affinity);
    }
    assert_string_equal(text.data, expected);
    buffer_free(&text);
}

#define SERVER .shape = "pack:2 numa:2 l3:6 core:8 pu:2"

static void ranks_get_neighbouring_cores_and_whole_nodes(void **state)
{
    (void)state;
    struct machine server = {SERVER};
    assert_plan(server, 1, 0, "192 on 0-383/24 @0-3");
    assert_plan(server, 2, 0, "96 on 0-191/12 @0-1; 96 on 192-383/12 @2-3");
    assert_plan(server, 3, 0, "64 on 0-127/8 @0-1; 64 on 128-255/8 @1-2; 64 on 256-383/8 @2-3");
    assert_plan((struct machine){.shape = "numa:2 core:5 pu:1"}, 4, 0,
                "3 on 0-2 @0; 2 on 3-4 @0; 3 on 5-7 @1; 2 on 8-9 @1");
    assert_plan((struct machine){.shape = "pack:2 [numa] [numa] core:2 pu:1"}, 1, 0, "4 on 0-3/2 @0,2");
    assert_plan((struct machine){.shape = "pu:4"}, 2, 0, "2 on 0-1; 2 on 2-3");
}

static void a_mask_and_a_quota_are_respected(void **state)
{
    (void)state;
    assert_plan((struct machine){SERVER, .mask = "8-191"}, 2, 0, "44 on 8-95/6 @0; 48 on 96-191/6 @1");
    assert_plan((struct machine){SERVER, .mask = "0-99"}, 2, 0, "25 on 0-49/4 @0; 25 on 50-99/4 @0-1");
    assert_plan((struct machine){SERVER, .mask = "96,98"}, 1, 0, "2 on 96,98 @1");
    assert_plan((struct machine){SERVER, .quota = 9}, 2, 0, "5 on 0-191 @0-1; 4 on 192-383 @2-3");
    assert_plan((struct machine){SERVER, .quota = 1}, 2, 0, "1; 1");
}

static void threads_are_grouped_only_if_they_fill_the_cores(void **state)
{
    (void)state;
    struct machine server = {SERVER};
    assert_plan(server, 1, 8, "8 on 0-383 @0-3");
    assert_plan(server, 1, 193, "193");
    assert_plan(server, 2, 192, "192; 192");
    assert_plan((struct machine){.shape = "core:2 pu:1"}, 3, 0, "1; 1; 1");
}

static void ranks_share_fast_and_slow_cores_alike(void **state)
{
    (void)state;
    struct machine clusters = {.shape = "l3:2 core:10 pu:1", .slow = "0-4,10-14"};
    assert_plan(clusters, 2, 0, "10 on 0-9; 10 on 10-19");
    struct machine laptop = {.shape = "core:10 pu:1", .slow = "0-2"};
    assert_plan(laptop, 2, 0, "5 on 0,3-6; 5 on 1-2,7-9");
}

struct roll_call {
    struct affinity affinity;
    atomic_size_t arrived;
};

static bool is_seated(void *context, size_t item, size_t thread)
{
    (void)item;
    struct roll_call *call = context;
    const struct affinity *affinity = &call->affinity;
    call->arrived++;
    for (double deadline = clock_now() + 60; call->arrived < affinity->threads; poll(NULL, 0, 1))
        if (clock_now() > deadline)
            return failure("thread %zu waited in vain", thread);
    hwloc_bitmap_t set = hwloc_bitmap_alloc();
    hwloc_get_cpubind(affinity->topology, set, HWLOC_CPUBIND_THREAD);
    bool seated = hwloc_bitmap_isequal(set, thread ? affinity->seats[thread]
                                                   : hwloc_topology_get_topology_cpuset(affinity->topology));
    hwloc_bitmap_free(set);
    return seated || failure("thread %zu is elsewhere", thread);
}

static void workers_and_weights_are_bound_but_not_the_caller(void **state)
{
    (void)state;
    struct roll_call call = {0};
    struct affinity *affinity = &call.affinity;
    assert_ok(affinity_plan(affinity, system_topology(), &(struct affinity_wish){0, 1, 0, SIZE_MAX}));
    bool binds =
        affinity->seats && hwloc_topology_get_support(affinity->topology)->cpubind->set_thisthread_cpubind;
    hwloc_const_cpuset_t everywhere = hwloc_topology_get_topology_cpuset(affinity->topology);
    if (binds) { /* as if no two cores were close */
        hwloc_bitmap_only(affinity->seats[0], hwloc_bitmap_first(everywhere));
        hwloc_bitmap_only(affinity->seats[1], hwloc_bitmap_last(everywhere));
    }
    struct pool *pool = pool_create_pinned(affinity->threads, affinity);
    if (binds) {
        affinity_apply(affinity, 1);
        assert_true(affinity_strayed(affinity));
        hwloc_set_cpubind(affinity->topology, everywhere, HWLOC_CPUBIND_THREAD);
        assert_ok(pool_try(pool, affinity->threads, is_seated, &call));
    }

    struct region region;
    hwloc_membind_policy_t policy;
    hwloc_bitmap_free(affinity->nodes);
    affinity->nodes =
        hwloc_bitmap_dup(hwloc_get_obj_by_type(affinity->topology, HWLOC_OBJ_NUMANODE, 0)->nodeset);
    assert_ok(pool_map(pool, &region, 1 << 20));
    if (hwloc_get_area_membind(affinity->topology, region.data, region.size, affinity->nodes, &policy,
                               HWLOC_MEMBIND_BYNODESET) == 0)
        assert_int_equal(policy, HWLOC_MEMBIND_BIND);
    region_unmap(&region);
    pool_free(pool);
    affinity_free(affinity);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_get_neighbouring_cores_and_whole_nodes),
        cmocka_unit_test(a_mask_and_a_quota_are_respected),
        cmocka_unit_test(threads_are_grouped_only_if_they_fill_the_cores),
        cmocka_unit_test(ranks_share_fast_and_slow_cores_alike),
        cmocka_unit_test(workers_and_weights_are_bound_but_not_the_caller),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
