#include "launch/link_survey.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/system.h"

#define STEP_SECONDS "10"

enum { SECONDS_EACH_HOST = 30 };

static bool is_current(struct rank_handle *const *members, int count)
{
    for (int rank = 0; rank < count; rank++)
        if (members[rank]->network != members[rank]->host->surveyed_network)
            return false;
    return true;
}

static bool begin(struct link_survey *survey, struct rank_handle *const *members, int count)
{
    struct buffer names = {0};
    for (int rank = 0; rank < count; rank++)
        buffer_print(&names, "%s%s", rank ? "," : "", members[rank]->host->name);
    char *program = system_program_path();
    const char *command[] = {program,      "doctor",  SURVEY_FLAG, "--timeout",
                             STEP_SECONDS, "--hosts", names.data,  NULL};
    bool ok =
        program && !names.failed &&
        process_start(&survey->doctor, command, (struct process_options){.detached = true, .mortal = true});
    survey->deadline = clock_now() + SECONDS_EACH_HOST * count;
    free(program);
    buffer_free(&names);
    return ok;
}

/* The matrix for all hosts, from that of the members. */
static json_t *spread_cables(const json_t *found, const int *places, int count, int size)
{
    json_t *rows = json_new_array();
    for (int place = 0; place < size; place++) {
        json_array_append_new(rows, json_new_array());
        for (int peer = 0; peer < size; peer++)
            json_array_append_new(json_array_get(rows, place), json_null());
    }
    for (int rank = 0; rank < count; rank++)
        for (int peer = 0; peer < count; peer++)
            json_array_set_new(json_array_get(rows, places[rank]), places[peer],
                               json_incref(json_array_get(json_array_get(found, rank), peer)));
    return rows;
}

static void adopt(struct hosts *hosts, const struct hosts *found, struct rank_handle *const *members)
{
    int places[GROUP_MOST_RANKS];
    for (struct host *host = hosts->items; host < hosts->items + hosts->count; host++)
        host->surveyed_network = host->ip_count = 0;
    for (int rank = 0; rank < found->count; rank++) {
        struct host *host = &hosts->items[places[rank] = (int)(members[rank]->host - hosts->items)];
        host->surveyed_network = members[rank]->network;
        for (int i = 0; i < found->items[rank].ip_count; i++) {
            const char *ip = found->items[rank].ips[i];
            if ((host->ips[host->ip_count] = arena_copy(&hosts->arena, ip, strlen(ip))))
                host->ip_count++;
        }
    }
    json_decref(hosts->cables);
    hosts->cables = found->cables && hosts_use(hosts, "auto")
                        ? spread_cables(found->cables, places, found->count, hosts->count)
                        : NULL;
}

static void conclude(const struct link_survey *survey, struct hosts *hosts,
                     struct rank_handle *const *members, int count)
{
    struct hosts found = {0};
    json_t *hostfile =
        survey->output.size ? json_parse("the survey", survey->output.data, survey->output.size) : NULL;
    if (!hostfile || !hosts_add_json(&found, hostfile) || !hosts_settle(&found, "auto") ||
        found.count != count)
        hosts_free(&found);
    adopt(hosts, &found, members);
    hosts_free(&found);
    json_decref(hostfile);
}

bool link_survey_advance(struct link_survey *survey, struct hosts *hosts, struct rank_handle *const *members,
                         int count)
{
    if (survey->stage == SURVEY_NEW) {
        bool needed = hosts->surveyed && count > 1 && !is_current(members, count);
        survey->stage = needed && begin(survey, members, count) ? SURVEY_RUNNING : SURVEY_DONE;
    }
    if (survey->stage == SURVEY_DONE)
        return true;
    if (clock_now() >= survey->deadline)
        process_signal(&survey->doctor, SIGKILL);
    bool ended = process_reap(&survey->doctor);
    while (channel_read(&survey->doctor.pipes[STDOUT_FILENO], &survey->output))
        continue;
    if (!ended)
        return false;
    conclude(survey, hosts, members, count);
    link_survey_free(survey);
    return true;
}

void link_survey_free(struct link_survey *survey)
{
    if (survey->stage == SURVEY_RUNNING)
        process_free(&survey->doctor);
    buffer_free(&survey->output);
    survey->stage = SURVEY_DONE;
}
