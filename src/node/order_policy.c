#include "node/order_policy.h"

#include "base/memory.h"
#include "comm/job_env.h"
#include "comm/rdma/cables.h"
#include "doctor/probe_agent.h"
#include "launch/job.h"

enum { MOST_BYTES = 64 << 20 };

static const char *const COMMANDS[] = {"generate", "chat",      "server",     "serve", "cache_prompt",
                                       "plan",     "benchmark", "perplexity", "lora",  "logits",
                                       "pull",     "doctor",    "follow",     NULL};

static const char *const SETTINGS[] = {RANK_VARIABLE,
                                       HOSTS_VARIABLE,
                                       SECRET_VARIABLE,
                                       PLACE_VARIABLE,
                                       TIMEOUT_VARIABLE,
                                       ENCRYPTION_VARIABLE,
                                       "YOKE_BACKEND",
                                       "YOKE_API_KEY",
                                       "MLX_JACCL_COORDINATOR",
                                       "MLX_JACCL_RING",
                                       "HF_TOKEN",
                                       "HF_ENDPOINT",
                                       "HF_HUB_OFFLINE",
                                       NULL};

/* These name files, which must be ones that the agent writes. */
static const char *const FILES[] = {ADDRESSES_VARIABLE, SIDE_VARIABLE, CABLES_VARIABLE, NULL};

static const char *const UNSETTABLE[] = {PLACE_VARIABLE, LINE_VARIABLE, "MLX_JACCL_RING", NULL};

static bool is_among(const char *const *names, const char *text, size_t length)
{
    while (*names && (strlen(*names) != length || strncmp(*names, text, length) != 0))
        names++;
    return *names;
}

static bool allows_variable(struct order_policy *policy, const char *text, bool is_file)
{
    size_t length = strcspn(text, "=");
    bool allowed = is_file        ? is_among(FILES, text, length)
                   : text[length] ? is_among(SETTINGS, text, length)
                                  : is_among(FILES, text, length) || is_among(UNSETTABLE, text, length);
    policy->has_rank |= allowed && text_starts_with(text, RANK_VARIABLE "=");
    return allowed ||
           failure("a node lets no job set %.*s; set it for the node itself", (int)smaller(length, 80), text);
}

static bool allows_word(struct order_policy *policy, const char *word)
{
    size_t place = policy->words++;
    if (place == 1)
        policy->is_doctor = strcmp(word, "doctor") == 0;
    if (place == 2)
        policy->examines = policy->is_doctor && strcmp(word, PROBE_AGENT_FLAG) == 0;
    return place == 0                        ? false
           : place == 1                      ? is_among(COMMANDS, word, strlen(word))
           : place == 2 && policy->is_doctor ? policy->examines || strcmp(word, VERIFIER_FLAG) == 0
                                             : true;
}

/* A command that is no rank would start ranks itself, with ssh or mpirun. */
static bool allows_start(const struct order_policy *policy)
{
    return policy->words > 1u + policy->is_doctor && (policy->has_rank || policy->examines);
}

bool order_policy_allows(struct order_policy *policy, const struct frame *order)
{
    const char *text = order->body.data;
    error_set("a node runs only yoke's own model commands");
    switch (order->kind) {
    case ORDER_VARIABLE:
    case ORDER_FILE:
        return allows_variable(policy, text, order->kind == ORDER_FILE);
    case ORDER_SELF:
        return policy->words++ == 0;
    case ORDER_WORD:
        return (policy->bytes += order->body.size + sizeof(char *)) <= MOST_BYTES &&
               allows_word(policy, text);
    case ORDER_START:
        return allows_start(policy);
    case ORDER_RENEW:
        *policy = (struct order_policy){0};
        return true;
    case ORDER_SIGNAL:
        return strcmp(text, "2") == 0 || strcmp(text, "15") == 0;
    case ORDER_RESERVE:
    case ORDER_RESERVE_IF_ANY:
    case ORDER_NEED_DEVICE:
    case ORDER_WANT_DEVICE:
    case ORDER_FOLDER_IF_ANY:
    case ORDER_LINE:
    case ORDER_INPUT:
    case ORDER_NEWS:
    case ORDER_LEASE:
    case ORDER_STOP:
        return true;
    default:
        return false;
    }
}
