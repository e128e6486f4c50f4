#include "doctor/probe_agent.h"

#include <math.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/system.h"
#include "comm/connector.h"
#include "comm/link_benchmark.h"
#include "comm/rdma.h"
#include "comm/shm.h"
#include "doctor/discovery.h"
#include "doctor/inventory.h"
#include "launch/channel.h"

enum { DIALLER, LISTENER }; /* the ranks of a pair test, which is a job of two */

struct probe_agent {
    int requests, discoveries;
    double deadline; /* of the present request */

    struct job_env job_env;
    struct connector *connector;
    struct connections connections[2];
};

static void end_pair_test(struct probe_agent *self)
{
    connector_close(self->connector);
    self->connector = NULL;
    connections_close(&self->connections[DIALLER]);
    connections_close(&self->connections[LISTENER]);
}

static bool begin_pair_test(struct probe_agent *self, const json_t *request, int rank)
{
    end_pair_test(self);
    struct job_env *job_env = &self->job_env;
    job_env->rank = rank;
    job_env->size = 2;
    job_env->timeout = USUAL_TIMEOUT;
    job_env->ranks[LISTENER].address_count = 0;
    const json_t *addresses = json_member(request, "addresses");
    const char *key = json_text(request, "key");
    bool ok = (key && sodium_init() >= 0 &&
               sodium_hex2bin(job_env->key, sizeof job_env->key, key, strlen(key), NULL, NULL, NULL) == 0) ||
              failure("cannot read the key");
    for (size_t i = 0; ok && i < json_array_size(addresses); i++) {
        const char *text = json_string_value(json_array_get(addresses, i));
        ok = job_env_add_address(job_env, LISTENER, text ? text : "");
    }
    return ok && (self->connector = connector_open(job_env, self->connections));
}

static json_t *do_describe(struct probe_agent *self, const json_t *request)
{
    (void)request;
    json_t *info = inventory_take(self->deadline);
    int port;
    if (self->discoveries < 0 && (self->discoveries = discovery_open(&port)) >= 0)
        json_object_set_new(info, "beacon", json_integer(port));
    return info;
}

static json_t *do_discovery(struct probe_agent *self, const json_t *request)
{
    json_t *answer = json_pack("{s:o}", "heard", discovery_exchange(self->discoveries, request));
    descriptor_close(&self->discoveries);
    return answer;
}

static json_t *do_listen(struct probe_agent *self, const json_t *request)
{
    if (!begin_pair_test(self, request, LISTENER))
        return NULL;
    json_t *addresses = json_new_array();
    for (int i = 0; i < self->job_env.ranks[LISTENER].address_count; i++)
        json_array_append_new(addresses, json_of_text(self->job_env.ranks[LISTENER].addresses[i].text));
    return json_pack("{s:o}", "addresses", addresses);
}

static json_t *do_dial(struct probe_agent *self, const json_t *request)
{
    bool ok = begin_pair_test(self, request, DIALLER) && connector_canvass(self->connector, LISTENER);
    while (ok && connector_dialling(self->connector) && clock_now() < self->deadline)
        ok = connector_advance(self->connector, (struct pollfd){.fd = -1}, self->deadline);
    if (!ok)
        return NULL;
    json_t *sources = json_new_array();
    for (int i = 0; i < self->job_env.ranks[LISTENER].address_count; i++) {
        const struct connection *line = &self->connections[LISTENER].at[i];
        struct address ours;
        bool connected = line->link && address_of_socket(line->socket, &ours);
        json_array_append_new(sources, connected ? json_of_text(ours.ip) : json_null());
    }
    return json_pack("{s:o}", "from", sources);
}

static struct link **find_line(struct probe_agent *self, size_t index)
{
    if (index >= JOB_ENV_MOST_ADDRESSES)
        return NULL;
    struct connection *line =
        &self->connections[self->job_env.rank == DIALLER ? LISTENER : DIALLER].at[index];
    return line->link ? &line->link : NULL;
}

static bool measure_cable(const struct probe_agent *self, const json_t *request, struct link *side,
                          struct link_benchmark *link_benchmark)
{
    const char *device = json_text(request, "device");
    struct rdma_cable end = rdma_cable(device ? device : "", USUAL_TIMEOUT);
    end.trial = json_is_true(json_member(request, "guess")) ? RDMA_BRIEF_TRIAL : end.trial;
    struct link *cable = rdma_open(&end, side, self->deadline);
    /* Neither end closes it before the other has the figures. */
    bool ok = cable && link_agree(side,
                                  link_benchmark_run(cable, self->job_env.rank == DIALLER, link_benchmark,
                                                     self->deadline),
                                  self->deadline);
    links_close(&cable, 1);
    return ok;
}

static json_t *do_measure(struct probe_agent *self, const json_t *request)
{
    json_int_t kind = json_integer_value(json_member(request, "kind"));
    bool leader = self->job_env.rank == DIALLER;
    struct link **line = find_line(self, json_integer_value(json_member(request, "line")));
    bool ok = line || failure("the connection is gone");
    if (ok && kind == LINK_SHARED_MEMORY) {
        struct link *shared = shm_link(*line, leader, 1, self->deadline);
        ok = shared;
        *line = ok ? shared : *line;
    }
    struct link_benchmark link_benchmark;
    ok = ok && (kind == LINK_RDMA ? measure_cable(self, request, *line, &link_benchmark)
                                  : link_benchmark_run(*line, leader, &link_benchmark, self->deadline));
    return ok ? json_pack("{s:f, s:f}", "round_trip", link_benchmark.round_trip, "speed",
                          link_benchmark.speed)
              : NULL;
}

static json_t *obey(struct probe_agent *self, const json_t *request)
{
    static const struct {
        const char *name;
        json_t *(*run)(struct probe_agent *self, const json_t *request);
    } kinds[] = {{"describe", do_describe},
                 {"beacon", do_discovery},
                 {"listen", do_listen},
                 {"dial", do_dial},
                 {"measure", do_measure}};
    connector_close(self->connector);
    self->connector = NULL;
    self->deadline = clock_now() + json_number_value(json_member(request, "seconds"));
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (json_text_is(request, "do", kinds[i].name))
            return kinds[i].run(self, request);
    error_set("it does not know the request; install one build of yoke everywhere");
    return NULL;
}

static bool answer_line(struct probe_agent *self, const char *line, size_t size)
{
    json_t *request = json_parse("the request", line, size), *answer = request ? obey(self, request) : NULL;
    answer = answer ? answer : json_pack("{s:o}", "error", json_of_text(error_message()));
    struct buffer text = {0};
    bool ok = json_append(&text, answer) && buffer_append_text(&text, "\n") &&
              file_write_all(STDOUT_FILENO, "standard output", text.data, text.size);
    buffer_free(&text);
    json_decref(answer);
    json_decref(request);
    return ok;
}

/* The wait needs no deadline: the agent ends this process when the doctor is gone. */
static bool await_input(struct probe_agent *self, struct buffer *input)
{
    struct pollfd watch = {.fd = self->requests, .events = POLLIN};
    if (self->connector && !connector_advance(self->connector, watch, INFINITY))
        return false;
    descriptors_wait(&watch, 1, self->connector ? 0 : INFINITY);
    if (watch.revents)
        channel_read(&self->requests, input);
    return input->size <= LONGEST_JSON_LINE ||
           failure("a request is longer than %d bytes", LONGEST_JSON_LINE);
}

bool probe_agent_serve(void)
{
    if (isatty(STDIN_FILENO))
        return failure(PROBE_AGENT_FLAG " is for the doctor's own use");
    struct probe_agent *self = allocate(1, sizeof *self);
    if (!self)
        return false;
    self->requests = STDIN_FILENO;
    self->discoveries = -1;
    struct buffer input = {0};
    bool ok = true;
    while (ok && self->requests >= 0) {
        const char *end = input.size ? memchr(input.data, '\n', input.size) : NULL;
        ok = end ? answer_line(self, input.data, end - input.data) : await_input(self, &input);
        if (end)
            buffer_remove_front(&input, end + 1 - input.data);
    }
    end_pair_test(self);
    descriptor_close(&self->discoveries);
    job_env_free(&self->job_env);
    buffer_free(&input);
    free(self);
    return ok;
}
