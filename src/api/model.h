/* What is behind a yoke_model. The program reaches in for what the public API does not offer yet. */
#pragma once

#include "engine/leader_executor.h"
#include "engine/scheduler.h"
#include "engine/text_processor.h"
#include "launch/embedded_leader.h"
#include "yoke/yoke.h"

struct yoke_model {
    struct worker_settings settings;
    size_t step_rows;
    yoke_group *followed;            /* NULL on rank 0, where the leader has the group */
    struct standby *standby;         /* of a follower that outlasts its jobs, or NULL */
    struct embedded_leader embedded; /* zeroed unless this process has started the other ranks */
    struct leader leader;
    struct recovery recovery;
    struct leader_executor executor;
    struct scheduler scheduler;
    struct text_processor text_processor; /* these two are loaded when first needed */
    struct token_trie *token_trie;

    /* What the latest calls returned */
    struct tokens prompt, reply_tokens;
    struct image_spans images; /* of that prompt. Only the program's own prompts have any */
    struct buffer reply_text;
    yoke_reply reply;
    json_t *reports;
    yoke_rank_report report;
    const char *report_links[GROUP_MOST_RANKS];
};

/* On rank 0 it lasts only until the next fault. */
static inline yoke_group *api_group(const yoke_model *model)
{
    return model->followed ? model->followed : model->leader.group;
}

/* yoke_load in two halves, so that a bad prompt can be refused before the weights are read. It takes the
 * group, which may be NULL after a failure. */
yoke_model *api_open(const yoke_load_settings *given, yoke_group *group);
yoke_model *api_start(const yoke_load_settings *given, bool serving); /* the same, but it finds the group */
bool api_load(yoke_model *model, size_t sequences);
bool api_load_for(yoke_model *model, const struct kv_request *kv_request);

/* Before loading: makes that fail unless sequences of this length fit, as `prompt` must too. */
void api_expect(yoke_model *model, size_t tokens);

/* Fails on other ranks than 0. */
bool api_leads(const yoke_model *model);

/* Loads `model->language`. */
bool api_prepare_text(yoke_model *model);

/* Fills `model->prompt`. */
bool api_tokenize_request(yoke_model *model, const json_t *request);

/* These tokens, with their images if they are the model's own `prompt`. */
static inline struct prompt api_prompt(const yoke_model *model, const int32_t *tokens, size_t count)
{
    return (struct prompt){tokens, count, tokens == model->prompt.ids ? &model->images : NULL};
}

/* Copies a caller's settings, which may be from an older version, over `defaults`. */
bool api_adopt(void *defaults, size_t size, const void *given);
