/* What the fuzz targets share. A target takes any bytes, and aborts if yoke breaks a promise on them. */
#pragma once

#include "base/json.h"
#include "base/memory.h"
#include "text/tokenizer.h"
#include "text/tokenizer/characters.h"

/* An input is sections, with this between them. Those that it lacks are empty. */
#define SECTION_BREAK "\n--\n"

enum { MOST_SECTIONS = 8, LARGEST_INPUT = 8192 };

struct input {
    struct span sections[MOST_SECTIONS]; /* each in an allocation of its own, and followed by a NUL */
    size_t count;
    uint64_t seed; /* for the target's own choices */
};

struct input input_split(const char *data, size_t size);
void input_free(struct input *input);

/* Each returns whether the input got past its parser. */
bool fuzz_gguf(const struct input *input);
bool fuzz_grammar(const struct input *input);
bool fuzz_hostfile(const struct input *input);
bool fuzz_image(const struct input *input);
bool fuzz_jinja(const struct input *input);
bool fuzz_model(const struct input *input);
bool fuzz_node(const struct input *input);
bool fuzz_reply(const struct input *input);
bool fuzz_tokenizer(const struct input *input);
bool fuzz_wire(const struct input *input);

struct target {
    const char *name;
    bool (*run)(const struct input *input);
};

const struct target *target_named(const char *name); /* or NULL */
bool target_run(const struct target *target, const char *data, size_t size);

_Noreturn void broken(const char *promise, const char *file, int line);

#define require(promise) ((promise) ? (void)0 : broken(#promise, __FILE__, __LINE__))

/* A call that may fail, but only with a message. */
#define attempt(call) (error_set("%s", ""), explained((call), __FILE__, __LINE__))

static inline bool explained(bool ok, const char *file, int line)
{
    if (!ok && !*error_message())
        broken("a failure leaves a message", file, line);
    return ok;
}

json_t *section_json(struct span section); /* or NULL */
bool is_utf8(const struct buffer *text);

/* A folder that lasts as long as the process. An empty `text` removes the file. */
const char *scratch_folder(void);
const char *scratch_put(const char *name, struct span text); /* its path, until the next call */
