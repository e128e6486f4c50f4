/* Machines that trade their lists in any order. */
#include <stdio.h>

#include "base/random.h"
#include "node/members.h"
#include "unit.h"

enum { MACHINES = 6 };

static json_t *lists[MACHINES];
static char keys[MACHINES][KEY_TEXT];

static void describe(size_t holder, size_t machine)
{
    char name[8];
    json_t *none = json_new_array();
    snprintf(name, sizeof name, "m%zu", machine);
    members_describe(lists[holder], keys[machine], name, none);
    json_decref(none);
}

static void start(void)
{
    for (size_t i = 0; i < MACHINES; i++) {
        snprintf(keys[i], sizeof keys[i], "%064zx", i);
        json_decref(lists[i]);
        lists[i] = json_new_object();
        describe(i, i);
    }
}

static bool knows(size_t holder, size_t machine)
{
    return members_include(lists[holder], keys[machine]);
}

static void tell(size_t from, size_t to)
{
    assert_ok(members_check(lists[from]));
    members_merge(lists[to], keys[to], lists[from], keys[from]);
}

static void trade(size_t caller, size_t other)
{
    if (caller == other || !knows(caller, other) || !knows(other, caller))
        return;
    tell(caller, other);
    if (knows(caller, other))
        tell(other, caller);
}

static void admit(size_t inviter, size_t joiner)
{
    describe(inviter, joiner);
    tell(inviter, joiner);
}

static void gossip(uint64_t seed)
{
    for (size_t turn = 0; turn < 300; turn++)
        trade(random_bits(seed, turn) % MACHINES, random_bits(seed + 1000, turn) % MACHINES);
}

static void pair_first(size_t count, uint64_t seed)
{
    start();
    for (size_t joiner = 1; joiner < count; joiner++)
        admit(random_bits(seed, joiner) % joiner, joiner);
    gossip(seed);
}

static void all_learn_of_each_other_and_of_a_removal(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 30; seed++) {
        pair_first(MACHINES, seed);
        size_t gone = seed % MACHINES, remover = (gone + seed / MACHINES) % MACHINES; /* at first it leaves */
        members_remove(lists[remover], keys[remover], keys[gone]);
        if (remover == gone)
            tell(gone, (gone + 1) % MACHINES);
        gossip(seed + 1);
        for (size_t holder = 0; holder < MACHINES; holder++)
            for (size_t machine = 0; holder != gone && machine < MACHINES; machine++)
                assert_int_equal(knows(holder, machine), machine != gone);
    }
}

static void a_removed_machine_cannot_bring_in_another_through_one_that_was_off(void **state)
{
    (void)state;
    enum { REMOVED = 3, UNAWARE = 2, PUPPET = 4 };
    for (uint64_t seed = 0; seed < 20; seed++) {
        pair_first(PUPPET, seed);
        members_remove(lists[0], keys[0], keys[REMOVED]);
        trade(0, 1);
        admit(REMOVED, PUPPET);
        if (seed % 2)
            members_remove(lists[REMOVED], keys[REMOVED], keys[REMOVED]);
        tell(REMOVED, UNAWARE);
        trade(PUPPET, UNAWARE);
        assert_true(knows(UNAWARE, PUPPET));
        gossip(seed);
        for (size_t holder = 0; holder < REMOVED; holder++)
            for (size_t machine = 0; machine <= PUPPET; machine++)
                assert_int_equal(knows(holder, machine), machine < REMOVED);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_learn_of_each_other_and_of_a_removal),
        cmocka_unit_test(a_removed_machine_cannot_bring_in_another_through_one_that_was_off),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
