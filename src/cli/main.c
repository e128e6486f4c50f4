#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "cli/commands.h"
#include "cli/help.h"
#include "cli/mlx_flags.h"
#include "cli/oom_handler.h"
#include "cli/options.h"
#include "comm/rdma.h"
#include "device/device.h"
#include "hub/hub.h"

const struct subcommand SUBCOMMANDS[] = {
    {"generate", "Answer one prompt", command_generate},
    {"chat", "Talk with a model", command_chat},
    {"server", "Serve a model to OpenAI's, Anthropic's and Ollama's clients", command_server},
    {"serve", "The same as server", command_server},
    {"cache_prompt", "Save the KV cache of a long prompt, to go on from it later", command_cache_prompt},
    {"clear_cache", "Delete the prefix cache that servers keep on disk", command_clear_cache},
    {"plan", "Say whether a model fits and how fast it should run, before downloading it", command_plan},
    {"benchmark", "Measure speed and memory", command_benchmark},
    {"perplexity", "Measure how well a model predicts a text", command_perplexity},
    {"convert", "Write a model in MLX's format, quantised or not", command_convert},
    {"lora", "Fine-tune a model with a LoRA adapter", command_lora},
    {"fuse", "Write a model with a LoRA adapter added in", command_fuse},
    {"tokenize", "Show the tokens of a text or a conversation", command_tokenize},
    {"logits", "Write the logits of some tokens to a file", command_logits},
    {"pull", "Fetch each machine's shard of a model, or manage what was fetched", command_pull},
    {"node", "Start ranks for paired machines, or install the service that does", command_node},
    {"invite", "Print an invitation for another machine to pair with this one", command_invite},
    {"join", "Pair this machine with a cluster, by an invitation", command_join},
    {"nodes", "List the paired machines, or remove one", command_nodes},
    {"doctor", "Check the hosts and cables of a cluster, and write its hostfile", command_doctor},
    {"launch", "Run any program on several ranks, here or over ssh", command_launch},
    {"follow", "Start the other ranks for a program that uses the library", command_follow},
    {"help", "Explain a command, or write man pages and shell completions", command_help},
    {0},
};

const struct subcommand *find_command(const char *name)
{
    const char *closest = NULL, *refusal = mlx_command_refusal(name);
    size_t distance = SIZE_MAX;
    for (const struct subcommand *command = SUBCOMMANDS; command->name; command++) {
        if (strcmp(name, command->name) == 0)
            return command;
        if (help_is_closer(name, strlen(name), command->name, strlen(command->name), &distance))
            closest = command->name;
    }
    if (refusal)
        fprintf(stderr, "yoke: mlx-lm's %s is not supported: %s\n", name, refusal);
    else if (closest)
        fprintf(stderr, "yoke: unknown command '%s'; did you mean %s?\nSee `yoke --help`.\n", name, closest);
    else
        fprintf(stderr, "yoke: unknown command '%s'\nSee `yoke --help`.\n", name);
    return NULL;
}

/* The devices go to stderr, since scripts read the version from stdout. */
static int print_version(void)
{
    struct buffer devices = {0};
    puts("yoke " YOKE_VERSION);
    fflush(stdout);
    bool ok = device_list(&devices);
    if (ok)
        fprintf(stderr, "Devices:\n%s", devices.data);
    buffer_free(&devices);
    return ok ? EXIT_SUCCESS : report_failure();
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2) {
        print_commands(stderr);
        return EXIT_USAGE;
    }
    if (argc == 3 && strcmp(argv[1], RDMA_PROXY_COMMAND) == 0)
        return rdma_proxy_main(argv[2]);
    if (strcmp(argv[1], "--version") == 0)
        return print_version();
    bool asks_help = strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0;
    const struct subcommand *command = find_command(asks_help ? "help" : argv[1]);
    if (!command)
        return EXIT_USAGE;
    if (command->run != command_node) /* its ranks do that for themselves */
        system_stay_awake("yoke is running a job");
    return command->run(argc - 1, argv + 1);
}

static void announce_rate_limit(double seconds)
{
    fprintf(stderr, "yoke: the hub's rate limit is reached; waiting %.0f s, as it asks\n", seconds);
}

int main(int argc, char **argv)
{
    /* A closed pipe or a full quota is an error to report, and no reason to die without cleaning up. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    system_prepare_program();
    oom_handler_install();
    hub_on_rate_limit(announce_rate_limit);
    int status = dispatch(argc, argv);
    if (status == EXIT_SUCCESS && (fflush(stdout) != 0 || ferror(stdout))) {
        error_set("cannot write to standard output");
        return report_failure();
    }
    return status;
}
