/* Opening a model on the ranks that its settings ask for, or else on those of this process's job. */
#include <stdlib.h>

#include "api/model.h"
#include "base/installation.h"
#include "comm/job_env.h"

enum { MOST_WORDS = 24 };

/* All of its words are allocated. */
struct follow_command {
    char *words[MOST_WORDS];
    size_t count;
};

static bool add_word(struct follow_command *command, char *word)
{
    return (command->words[command->count++] = word);
}

static bool add_text(struct follow_command *command, const char *flag, const char *value)
{
    return !value || add_word(command, format_text("%s=%s", flag, value));
}

static bool add_count(struct follow_command *command, const char *flag, size_t value)
{
    return !value || add_word(command, format_text("%s=%zu", flag, value));
}

static bool add_switch(struct follow_command *command, const char *flag, bool on)
{
    return !on || add_word(command, format_text("%s", flag));
}

/* Rank 0 tells the others all that is not here. */
static bool make_command(struct follow_command *command, const yoke_load_settings *settings, bool serving)
{
    return add_word(command, installation_program()) && add_switch(command, "follow", true) &&
           add_text(command, "--model", settings->model) && add_count(command, "--ranks", settings->ranks) &&
           add_text(command, "--hosts", settings->hosts) &&
           add_text(command, "--hostfile", settings->hostfile) &&
           add_text(command, "--quantize", settings->quantize) &&
           add_text(command, "--quantize-except", settings->quantize_except) &&
           add_text(command, "--device", settings->device) &&
           add_count(command, "--threads", settings->threads) &&
           add_count(command, "--memory-limit", settings->memory_limit) &&
           add_count(command, "--kv-bits", settings->kv_bits) &&
           add_switch(command, "--precise", settings->precise) &&
           add_switch(command, "--random-weights", settings->random_weights) &&
           add_switch(command, "--serving", serving);
}

static yoke_group *start_ranks_of(struct embedded_leader *leader, const yoke_load_settings *settings,
                                  bool serving)
{
    struct follow_command command = {0};
    bool ok =
        (!job_env_launched() ||
         failure_as(YOKE_INVALID, "ranks, hosts and hostfile are for a program that no launcher started")) &&
        make_command(&command, settings, serving);
    yoke_group *group = ok ? embedded_leader_start(leader, (const char *const *)command.words) : NULL;
    for (size_t i = 0; i < command.count; i++)
        free(command.words[i]);
    return group;
}

static bool connect_launcher(yoke_model *model)
{
    int line = model->embedded.line;
    model->embedded.line = -1;
    return recovery_connect(&model->recovery, line,
                            (struct recovery_settings){USUAL_RESTARTS, .places = yoke_rank_count(model)});
}

yoke_model *api_start(const yoke_load_settings *given, bool serving)
{
    yoke_load_settings settings;
    yoke_load_defaults(&settings, sizeof settings);
    if (!api_adopt(&settings, sizeof settings, given))
        return NULL;
    bool starts_ranks = settings.model && (settings.ranks > 1 || settings.hosts || settings.hostfile);
    struct embedded_leader leader = {0};
    yoke_model *model = api_open(&settings, starts_ranks ? start_ranks_of(&leader, &settings, serving)
                                                         : yoke_group_join(NULL));
    if (!model) {
        embedded_leader_stop(&leader);
        return NULL;
    }
    model->embedded = leader;
    model->settings.serving = serving;
    if (!starts_ranks || connect_launcher(model))
        return model;
    yoke_close(model);
    return NULL;
}
