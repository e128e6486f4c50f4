/* Runs every seed of every target, and then mutants of them that are the same each time. */
#include <signal.h>
#include <unistd.h>

#include "base/random.h"
#include "fuzz/mutate.h"
#include "unit.h"

struct pass {
    const char *target;
    size_t mutants; /* of each seed */
};

static struct buffer current;

static void show_input(int number)
{
    (void)!write(STDERR_FILENO, current.data, current.size);
    signal(number, SIG_DFL);
}

static size_t run_seed(const struct pass *pass, struct mutator *mutator, const char *name, const json_t *seed)
{
    size_t accepted = 0;
    for (size_t i = 0; i <= pass->mutants; i++) {
        buffer_truncate(&current, 0);
        assert_ok(buffer_append(&current, json_string_value(seed), json_string_length(seed)));
        for (size_t change = 0; i > 0 && change <= i % 3; change++)
            mutate(mutator, random_bits(hash_bytes(i, name, strlen(name)), change), &current);
        bool passed = target_run(target_named(pass->target), current.data, current.size);
        if (i == 0 && passed == (strncmp(name, "bad_", 4) == 0))
            fail_msg("the seed %s is %s: %s", name, passed ? "accepted" : "refused", error_message());
        accepted += i > 0 && passed;
    }
    return accepted;
}

static void run_pass(void **state)
{
    const struct pass *pass = *state;
    struct mutator mutator;
    mutator_open(&mutator, pass->target);
    signal(SIGABRT, show_input);
    size_t accepted = 0, all = json_object_size(mutator.seeds) * pass->mutants;
    const char *name;
    json_t *seed;
    json_object_foreach(mutator.seeds, name, seed) accepted += run_seed(pass, &mutator, name, seed);
    print_message("%zu of %zu mutants got past the parser\n", accepted, all);
    assert_true(accepted > all / 20);
    mutator_close(&mutator);
    buffer_free(&current);
}

#define pass_of(target, mutants)                                                                             \
    {                                                                                                        \
#target, run_pass, NULL, NULL, &(struct pass)                                                        \
        {                                                                                                    \
#target, mutants                                                                                 \
        }                                                                                                    \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {
        pass_of(grammar, 40), pass_of(hostfile, 200), pass_of(node, 500),      pass_of(jinja, 100),
        pass_of(model, 120),  pass_of(reply, 100),    pass_of(tokenizer, 100), pass_of(wire, 100),
        pass_of(image, 100),  pass_of(gguf, 100),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
