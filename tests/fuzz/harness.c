#include "fuzz/harness.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/random.h"

struct input input_split(const char *data, size_t size)
{
    struct input input = {.seed = hash_bytes(0, data, size)};
    for (size_t i = 0, start = 0, gap = strlen(SECTION_BREAK); i < MOST_SECTIONS; i++) {
        input.count += start <= size;
        size_t from = smaller(start, size);
        const char *end = i + 1 < MOST_SECTIONS ? memmem(data + from, size - from, SECTION_BREAK, gap) : NULL;
        size_t length = end ? (size_t)(end - data) - from : size - from;
        char *copy = allocate(length + 1, 1);
        require(copy);
        input.sections[i] = (struct span){memcpy(copy, data + from, length), length};
        start += length + gap;
    }
    return input;
}

void input_free(struct input *input)
{
    for (size_t i = 0; i < MOST_SECTIONS; i++)
        free((char *)input->sections[i].data);
}

const struct target *target_named(const char *name)
{
    static const struct target targets[] = {
        {"grammar", fuzz_grammar}, {"hostfile", fuzz_hostfile}, {"jinja", fuzz_jinja},
        {"model", fuzz_model},     {"reply", fuzz_reply},       {"tokenizer", fuzz_tokenizer},
        {"wire", fuzz_wire},       {"image", fuzz_image},       {"gguf", fuzz_gguf},
        {"node", fuzz_node},
    };
    for (size_t i = 0; i < COUNT_OF(targets); i++)
        if (strcmp(name, targets[i].name) == 0)
            return &targets[i];
    return NULL;
}

bool target_run(const struct target *target, const char *data, size_t size)
{
    struct input input = input_split(data, size);
    bool accepted = target->run(&input);
    input_free(&input);
    return accepted;
}

void broken(const char *promise, const char *file, int line)
{
    fprintf(stderr, "%s:%d: broken: %s\nThe latest error was: %s\n", file, line, promise, error_message());
    abort();
}

json_t *section_json(struct span section)
{
    json_t *value;
    return attempt(value = json_parse("the section", section.data, section.size)) ? value : NULL;
}

bool is_utf8(const struct buffer *text)
{
    return !text->size || valid_size((struct span){text->data, text->size}) == text->size;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void remove_scratch(void)
{
    nftw(scratch_folder(), remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_folder(void)
{
    static char folder[32];
    if (!*folder) {
        snprintf(folder, sizeof folder, "%s/yoke-XXXXXX", folder_exists("/dev/shm") ? "/dev/shm" : "/tmp");
        require(mkdtemp(folder) && atexit(remove_scratch) == 0);
    }
    return folder;
}

const char *scratch_put(const char *name, struct span text)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", scratch_folder(), name);
    unlink(path);
    if (text.size) {
        int descriptor = open(path, O_WRONLY | O_CREAT, 0600);
        require(descriptor >= 0 && file_write_all(descriptor, path, text.data, text.size));
        close(descriptor);
    }
    return path;
}
