/* libFuzzer's calls, for the target that YOKE_FUZZ names. */
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "fuzz/mutate.h"

int LLVMFuzzerInitialize(const int *count, char ***arguments);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

static const struct target *target;
static struct mutator mutator;

int LLVMFuzzerInitialize(const int *count, char ***arguments)
{
    (void)count, (void)arguments;
    const char *name = getenv("YOKE_FUZZ");
    require(name && (target = target_named(name)));
    mutator_open(&mutator, name);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    target_run(target, (const char *)data, size);
    return 0;
}

/* libFuzzer's own changes know what the code compares bytes with. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed)
{
    if (random_mix(seed) % 5 == 0)
        return LLVMFuzzerMutate(data, size, most);
    struct buffer text = {0};
    require(buffer_append(&text, data, size));
    mutate(&mutator, seed, &text);
    size = smaller(text.size, most);
    memcpy(data, text.data, size);
    buffer_free(&text);
    return size;
}
