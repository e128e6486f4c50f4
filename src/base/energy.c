#include "base/energy.h"

#include <glob.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"

enum { LONGEST_LINE = 64 };

/* A kind of counter. They count microjoules. */
struct energy_source {
    const char *pattern, *ending; /* of a counter's file, under /sys. The ending gives way to the next two */
    const char *label, *range;
    const char *wanted[2]; /* how the labels start */
};

/* In order of preference. Only the first kind that is there counts, as the others measure the same parts
 * again; so do the counters of single cores. */
static const struct energy_source SOURCES[] = {
    {"class/powercap/intel-rapl:*/", "energy_uj", "name", "max_energy_range_uj", {"package", "dram"}},
    {"class/powercap/intel-rapl:*/", "energy_uj", "name", "max_energy_range_uj", {"psys"}},
    {"class/hwmon/hwmon*/energy*_", "input", "label", NULL, {"Esocket"}},
    {"class/hwmon/hwmon*/energy*_", "input", "label", NULL, {""}},
};

struct counter {
    char *path;
    char label[LONGEST_LINE];
    uint64_t last, range; /* without a range, a counter that falls has started again from 0 */
};

struct energy {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t closed;
    bool started, closing;
    struct counter *counters;
    size_t count, capacity;
    uint64_t microjoules;
    char absence[ERROR_CAPACITY];
};

static bool read_number(const char *path, uint64_t *number)
{
    char line[LONGEST_LINE], *end;
    if (!system_read_line(line, sizeof line, "%s", path))
        return false;
    *number = strtoull(line, &end, 10);
    return end > line || failure("%s holds no number", path);
}

/* Fails only for want of memory. */
static bool consider(struct energy *energy, const struct energy_source *source, const char *path)
{
    struct counter counter = {0};
    int stem = (int)(strlen(path) - strlen(source->ending));
    if (!system_read_line(counter.label, sizeof counter.label, "%.*s%s", stem, path, source->label))
        snprintf(counter.label, sizeof counter.label, "%s", strrchr(path, '/') + 1);
    bool wanted = false;
    for (size_t i = 0; i < COUNT_OF(source->wanted) && source->wanted[i]; i++)
        wanted |= text_starts_with(counter.label, source->wanted[i]);
    if (!wanted)
        return true;
    if (!read_number(path, &counter.last)) {
        error_copy(energy->absence);
        return true;
    }
    char range[LONGEST_LINE];
    if (source->range && system_read_line(range, sizeof range, "%.*s%s", stem, path, source->range))
        counter.range = strtoull(range, NULL, 10);
    if (!reserve(&energy->counters, &energy->capacity, energy->count + 1, sizeof counter) ||
        !(counter.path = format_text("%s", path)))
        return false;
    energy->counters[energy->count++] = counter;
    return true;
}

static bool find_counters(struct energy *energy, const char *root, const struct energy_source *source)
{
    char *pattern = format_text("%s/%s%s", root, source->pattern, source->ending);
    glob_t found = {0};
    bool ok = pattern;
    if (ok && glob(pattern, 0, NULL, &found) == 0)
        for (size_t i = 0; ok && i < found.gl_pathc; i++)
            ok = consider(energy, source, found.gl_pathv[i]);
    globfree(&found);
    free(pattern);
    return ok;
}

/* A reading that fails is made up for by the next. */
static void catch_up(struct energy *energy)
{
    for (struct counter *counter = energy->counters; counter < energy->counters + energy->count; counter++) {
        uint64_t now;
        if (!read_number(counter->path, &now))
            continue;
        energy->microjoules += now >= counter->last
                                   ? now - counter->last
                                   : larger(counter->range, counter->last) - counter->last + now;
        counter->last = now;
    }
}

static void *watch(void *argument)
{
    struct energy *energy = argument;
    pthread_mutex_lock(&energy->lock);
    while (!energy->closing) {
        clock_await(&energy->closed, &energy->lock, clock_now() + 1);
        catch_up(energy);
    }
    pthread_mutex_unlock(&energy->lock);
    return NULL;
}

struct energy *energy_open(void)
{
    struct energy *energy = allocate(1, sizeof *energy);
    if (!energy)
        return NULL;
    pthread_mutex_init(&energy->lock, NULL);
    pthread_cond_init(&energy->closed, NULL);
    snprintf(energy->absence, sizeof energy->absence, "the system shows no energy counter");
    const char *root = getenv("YOKE_SYSFS");
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(SOURCES) && energy->count == 0; i++)
        ok = find_counters(energy, root ? root : "/sys", &SOURCES[i]);
    if (ok && (energy->count == 0 || (energy->started = system_start_thread(&energy->thread, watch, energy))))
        return energy;
    energy_close(energy);
    return NULL;
}

void energy_close(struct energy *energy)
{
    if (!energy)
        return;
    pthread_mutex_lock(&energy->lock);
    energy->closing = true;
    pthread_cond_signal(&energy->closed);
    pthread_mutex_unlock(&energy->lock);
    if (energy->started)
        pthread_join(energy->thread, NULL);
    pthread_cond_destroy(&energy->closed);
    pthread_mutex_destroy(&energy->lock);
    for (size_t i = 0; i < energy->count; i++)
        free(energy->counters[i].path);
    free(energy->counters);
    free(energy);
}

json_t *energy_read(struct energy *energy)
{
    if (energy->count == 0)
        return json_pack("{s:s}", "absent", energy->absence);
    pthread_mutex_lock(&energy->lock);
    catch_up(energy);
    double joules = (double)energy->microjoules / 1e6;
    pthread_mutex_unlock(&energy->lock);
    json_t *labels = json_new_array();
    for (size_t i = 0; i < energy->count; i++)
        json_array_append_new(labels, json_of_text(energy->counters[i].label));
    return json_pack("{s:f, s:o}", "joules", joules, "counters", labels);
}
