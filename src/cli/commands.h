/* Each command takes the words from its own name on, and returns the exit status. */
#pragma once

int command_benchmark(int argc, char **argv);
int command_cache_prompt(int argc, char **argv);
int command_chat(int argc, char **argv);
int command_clear_cache(int argc, char **argv);
int command_convert(int argc, char **argv);
int command_doctor(int argc, char **argv);
int command_fuse(int argc, char **argv);
int command_generate(int argc, char **argv);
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
