/* The catalog under random requests, with an owner whose servers take random times to load and to end. */
#include <math.h>

#include "base/memory.h"
#include "base/random.h"
#include "server/catalog.h"
#include "unit.h"

enum { MODELS = 6, CLIENTS = 12, TICKS = 4000, LONGEST_WAIT = 400 };

static size_t draw(uint64_t *seed, size_t count)
{
    return random_mix(++*seed) % count;
}

static struct catalog *make_catalog(const size_t *parts, size_t count, double idle_seconds)
{
    struct catalog *catalog = allocate(1, sizeof *catalog);
    for (; catalog->count < count; catalog->count++)
        catalog->entries[catalog->count] =
            (struct catalog_entry){"model", "generate", parts[catalog->count], .idle_seconds = idle_seconds};
    catalog->max_queue = CLIENTS;
    assert_true(catalog_open(catalog));
    return catalog;
}

static void free_catalog(struct catalog *catalog)
{
    catalog_free(catalog);
    deallocate(catalog);
}

/* Servers come and go at once unless there is a `seed`. */
static void play_owner(struct catalog *catalog, double now, uint64_t *seed)
{
    for (bool changed = true; changed;) {
        for (struct catalog_order order; (order = catalog_next_order(catalog, now)).kind;)
            assert_true(order.kind == CATALOG_LOAD || catalog->entries[order.model].users == 0);
        changed = false;
        for (size_t model = 0; model < catalog->count; model++) {
            enum model_state state = catalog->entries[model].state;
            if ((state != MODEL_LOADING && state != MODEL_UNLOADING) || (seed && draw(seed, 3)))
                continue;
            if (state == MODEL_LOADING)
                catalog_loaded(catalog, model, 1000 + (int)model, now);
            else
                catalog_ended(catalog, model, "");
            changed = !seed;
        }
    }
}

static void test_busy_models_starve_no_other_and_stay_within_memory(void **state)
{
    (void)state;
    for (uint64_t round = 0; round < 20; round++) {
        uint64_t seed = round << 32;
        size_t parts[MODELS], allowances[MODELS], since[CLIENTS] = {0};
        for (size_t model = 0; model < MODELS; model++)
            parts[model] = 1 + draw(&seed, MEMORY_PARTS >> draw(&seed, 3));
        struct catalog *catalog = make_catalog(parts, MODELS, 30);
        for (size_t model = 0; model < MODELS; model++)
            assert_true((allowances[model] = catalog_allowance(catalog, model)) >= parts[model]);
        struct catalog_ticket *tickets = allocate(CLIENTS, sizeof *tickets);
        for (size_t tick = 0; tick < TICKS; tick++) {
            for (size_t client = 0; client < CLIENTS; client++) {
                struct catalog_ticket *ticket = &tickets[client];
                if (ticket->state == TICKET_WAITING)
                    assert_true(tick - since[client] < LONGEST_WAIT);
                if (ticket->state == TICKET_GRANTED)
                    assert_int_equal(catalog->entries[ticket->model].state, MODEL_LOADED);
                if (draw(&seed, ticket->state == TICKET_WAITING ? 4000 : 6))
                    continue;
                catalog_release(catalog, ticket, (double)tick);
                *ticket = (struct catalog_ticket){draw(&seed, client < 2 ? MODELS : 2), .keep_alive = NAN};
                assert_true(catalog_request(catalog, ticket, (double)(since[client] = tick)));
            }
            if (draw(&seed, 100) == 0)
                catalog_dismiss(catalog, draw(&seed, MODELS));
            play_owner(catalog, (double)tick, &seed);
            size_t held = 0;
            for (size_t model = 0; model < MODELS; model++)
                held += catalog->entries[model].state == MODEL_UNLOADED ? 0 : allowances[model];
            assert_true(held <= MEMORY_PARTS);
        }
        deallocate(tickets);
        free_catalog(catalog);
    }
}

/* Gives a bit for each model that is loaded afterwards. */
static unsigned use(struct catalog *catalog, size_t model, double now)
{
    struct catalog_ticket ticket = {model, .keep_alive = NAN};
    assert_true(catalog_request(catalog, &ticket, now));
    play_owner(catalog, now, NULL);
    assert_int_equal(ticket.port, 1000 + model);
    catalog_release(catalog, &ticket, now);
    unsigned loaded = 0;
    for (size_t i = 0; i < catalog->count; i++)
        loaded |= (unsigned)(catalog->entries[i].state == MODEL_LOADED) << i;
    return loaded;
}

static void test_only_the_least_recently_used_that_must_leave_does(void **state)
{
    (void)state;
    const size_t large = MEMORY_PARTS * 2 / 5;
    struct catalog *catalog = make_catalog((size_t[]){large, large, large, 10}, 4, 100);
    assert_int_equal(use(catalog, 3, 1), 0x8);
    assert_int_equal(use(catalog, 0, 2), 0x9);
    assert_int_equal(use(catalog, 1, 3), 0xb);
    assert_int_equal(use(catalog, 0, 4), 0xb);
    assert_int_equal(use(catalog, 2, 5), 0xd);
    assert_int_equal(use(catalog, 2, 102), 0x5);
    assert_int_equal(use(catalog, 2, 200), 0x4);
    free_catalog(catalog);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_busy_models_starve_no_other_and_stay_within_memory),
        cmocka_unit_test(test_only_the_least_recently_used_that_must_leave_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
