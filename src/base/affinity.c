#include "base/affinity.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/system.h"

struct core {
    hwloc_obj_t object, node, cache; /* the last is its L3, or NULL */
    bool slow;
};

/* Neighbours in the machine are neighbours here. */
struct cores {
    struct core *items;
    size_t count;
};

/* The first of the nearest, which is ordinary memory where there are several kinds. */
static hwloc_obj_t node_of(hwloc_obj_t object)
{
    while (!object->memory_first_child && object->parent)
        object = object->parent;
    while (object->memory_first_child)
        object = object->memory_first_child;
    return object;
}

/* Kinds are ranked from the slowest, and some differ only in their top frequency. */
static bool is_slow(hwloc_topology_t topology, hwloc_obj_t core)
{
    int kind = hwloc_cpukinds_get_by_cpuset(topology, core->cpuset, 0);
    return kind >= 0 && kind < hwloc_cpukinds_get_nr(topology, 0) / 2;
}

/* How many cores from `first` on have the same node. */
static size_t node_size(struct cores cores, size_t first)
{
    size_t end = first;
    while (end < cores.count && cores.items[end].node == cores.items[first].node)
        end++;
    return end - first;
}

/* How many nodes there are, or 1 if they are too unlike to stand for equal shares. */
static size_t count_like_nodes(struct cores cores)
{
    size_t nodes = 0, least = cores.count, most = 0;
    for (size_t first = 0, size; first < cores.count; first += size, nodes++) {
        size = node_size(cores, first);
        least = smaller(least, size);
        most = larger(most, size);
    }
    return nodes > 1 && 4 * least >= 3 * most ? nodes : 1;
}

static struct cores cores_of_nodes(struct cores cores, size_t first_node, size_t nodes)
{
    size_t first = 0, end = 0;
    for (size_t node = 0; node < first_node + nodes; node++) {
        end += node_size(cores, end);
        first = node < first_node ? end : first;
    }
    return (struct cores){cores.items + first, end - first};
}

/* Adds one of `parts` runs of the fast or the slow cores. The two kinds' remainders go to different parts. */
static void deal(struct cores cores, bool slow, size_t part, size_t parts, struct cores *share)
{
    size_t count = 0, rounding = slow ? 0 : parts - 1;
    for (size_t i = 0; i < cores.count; i++)
        count += cores.items[i].slow == slow;
    size_t first = (count * part + rounding) / parts, end = (count * (part + 1) + rounding) / parts;
    for (size_t i = 0, place = 0; place < end; i++)
        if (cores.items[i].slow == slow && place++ >= first)
            share->items[share->count++] = cores.items[i];
}

static void find_share(struct cores cores, size_t rank, size_t ranks, struct cores *share)
{
    size_t nodes = count_like_nodes(cores), parts = ranks;
    if (nodes > 1 && (nodes % ranks == 0 || ranks % nodes == 0)) {
        cores = cores_of_nodes(cores, rank * nodes / ranks, divide_up(nodes, ranks));
        parts = divide_up(ranks, nodes);
    }
    deal(cores, false, rank % parts, parts, share);
    deal(cores, true, rank % parts, parts, share);
}

static bool are_close(struct core a, struct core b)
{
    return a.node == b.node && a.cache == b.cache;
}

/* If threads fill the share, each has a core, but may use any that is close to it: a thread that is tied to a
 * core which another program takes holds up all the others. Fewer threads have the run of the whole share. As
 * a job's shares cover the machine, two jobs never crowd some cores while others are idle. */
static bool assign(struct affinity *affinity, struct cores share)
{
    bool ok = (affinity->seats = allocate(affinity->threads, sizeof *affinity->seats));
    for (size_t thread = 0; ok && thread < affinity->threads; thread++) {
        hwloc_cpuset_t seat = affinity->seats[thread] = hwloc_bitmap_alloc();
        ok = seat;
        for (size_t i = 0; ok && i < share.count; i++)
            if (affinity->threads < share.count || are_close(share.items[i], share.items[thread]))
                ok = hwloc_bitmap_or(seat, seat, share.items[i].object->cpuset) == 0;
    }
    if (ok && hwloc_get_nbobjs_by_type(affinity->topology, HWLOC_OBJ_NUMANODE) > 1)
        ok = (affinity->nodes = hwloc_bitmap_alloc());
    for (size_t i = 0; ok && affinity->nodes && i < share.count; i++)
        ok = hwloc_bitmap_or(affinity->nodes, affinity->nodes, share.items[i].node->nodeset) == 0;
    return ok || failure("out of memory for the places of %zu threads", affinity->threads);
}

bool affinity_plan(struct affinity *affinity, hwloc_topology_t topology, const struct affinity_wish *wish)
{
    *affinity = (struct affinity){.topology = topology};
    if (!topology)
        return false;
    int depth = hwloc_get_type_or_below_depth(topology, HWLOC_OBJ_CORE);
    size_t count = hwloc_get_nbobjs_by_depth(topology, depth);
    struct core *items = allocate(2 * count, sizeof *items);
    if (!items)
        return false;
    for (size_t i = 0; i < count; i++) {
        hwloc_obj_t core = hwloc_get_obj_by_depth(topology, depth, i);
        items[i] = (struct core){core, node_of(core),
                                 hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_L3CACHE, core),
                                 is_slow(topology, core)};
    }
    struct cores share = {items + count, 0};
    find_share((struct cores){items, count}, wish->rank, wish->ranks, &share);
    size_t allowed = wish->quota / wish->ranks + (wish->rank < wish->quota % wish->ranks);
    size_t usual = wish->quota < count ? smaller(share.count, allowed) : share.count;
    affinity->threads = wish->threads ? wish->threads : larger(usual, 1);
    bool ok = affinity->threads == 1 || affinity->threads > share.count || assign(affinity, share);
    free(items);
    return ok;
}

void affinity_free(struct affinity *affinity)
{
    for (size_t thread = 0; affinity->seats && thread < affinity->threads; thread++)
        hwloc_bitmap_free(affinity->seats[thread]);
    free(affinity->seats);
    hwloc_bitmap_free(affinity->nodes);
    if (affinity->topology)
        hwloc_topology_destroy(affinity->topology);
    *affinity = (struct affinity){0};
}

void affinity_apply(const struct affinity *affinity, size_t thread)
{
    if (affinity->seats)
        hwloc_set_cpubind(affinity->topology, affinity->seats[thread], HWLOC_CPUBIND_THREAD);
}

bool affinity_strayed(const struct affinity *affinity)
{
    int core = affinity->seats ? system_current_core() : -1;
    return core >= 0 && !hwloc_bitmap_isset(affinity->seats[0], core);
}

void affinity_return(const struct affinity *affinity)
{
    hwloc_cpuset_t allowed = hwloc_bitmap_alloc();
    if (allowed && hwloc_get_cpubind(affinity->topology, allowed, HWLOC_CPUBIND_THREAD) == 0 &&
        hwloc_bitmap_isincluded(affinity->seats[0], allowed)) {
        affinity_apply(affinity, 0);
        hwloc_set_cpubind(affinity->topology, allowed, HWLOC_CPUBIND_THREAD);
    }
    hwloc_bitmap_free(allowed);
}

/* Such as numactl sets. */
static bool has_memory_policy(hwloc_topology_t topology)
{
    hwloc_membind_policy_t policy;
    hwloc_nodeset_t nodes = hwloc_bitmap_alloc();
    bool has =
        nodes &&
        hwloc_get_membind(topology, nodes, &policy, HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET) == 0 &&
        policy != HWLOC_MEMBIND_DEFAULT && policy != HWLOC_MEMBIND_FIRSTTOUCH;
    hwloc_bitmap_free(nodes);
    return has;
}

/* Neither policy is strict: a node that is full spills over to the others. */
void affinity_place(const struct affinity *affinity, void *memory, size_t size)
{
    if (affinity->nodes && !has_memory_policy(affinity->topology))
        hwloc_set_area_membind(affinity->topology, memory, size, affinity->nodes,
                               hwloc_bitmap_weight(affinity->nodes) > 1 ? HWLOC_MEMBIND_INTERLEAVE
                                                                        : HWLOC_MEMBIND_BIND,
                               HWLOC_MEMBIND_BYNODESET);
}
