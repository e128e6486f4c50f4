/* Each command takes the words from its own name on, and returns the exit status. */
#pragma once

#include <stdio.h>

#define PROGRAM_SUMMARY "Runs language models that are too big for one computer on the computers you own"

struct subcommand {
    const char *name, *summary;
    int (*run)(int argc, char **argv);
};

extern const struct subcommand SUBCOMMANDS[]; /* ends with a zeroed one */

const struct subcommand *find_command(const char *name); /* or NULL, once it has said why */
void print_commands(FILE *stream);

int command_benchmark(int argc, char **argv);
int command_cache_prompt(int argc, char **argv);
int command_chat(int argc, char **argv);
int command_clear_cache(int argc, char **argv);
int command_convert(int argc, char **argv);
int command_doctor(int argc, char **argv);
int command_follow(int argc, char **argv);
int command_fuse(int argc, char **argv);
int command_generate(int argc, char **argv);
int command_help(int argc, char **argv);
int command_invite(int argc, char **argv);
int command_join(int argc, char **argv);
int command_launch(int argc, char **argv);
int command_logits(int argc, char **argv);
int command_lora(int argc, char **argv);
int command_node(int argc, char **argv);
int command_nodes(int argc, char **argv);
int command_perplexity(int argc, char **argv);
int command_plan(int argc, char **argv);
int command_pull(int argc, char **argv);
int command_server(int argc, char **argv);
int command_tokenize(int argc, char **argv);
