/* OpenAI's chat completions, and its older completions of plain text. */
#include "server/fields.h"
#include "server/response.h"

json_t *openai_error(int status, const char *code, const char *message)
{
    const char *type = status == 401   ? "authentication_error"
                       : status == 403 ? "permission_error"
                       : status == 429 ? "rate_limit_error"
                       : status >= 500 ? "server_error"
                                       : "invalid_request_error";
    return json_pack("{s:{s:o, s:s, s:n, s:s?}}", "error", "message", json_of_text(message), "type", type,
                     "param", "code", code);
}

static bool is_chat(const struct transaction *transaction)
{
    return transaction->dialect == &CHAT_DIALECT;
}

static json_t *json_of_usage(const struct transaction *transaction)
{
    struct usage_counts usage = transaction_usage(transaction);
    return json_pack("{s:I, s:I, s:I, s:{s:I}, s:{s:I}}", "prompt_tokens", usage.prompt, "completion_tokens",
                     usage.generated, "total_tokens", usage.prompt + usage.generated, "prompt_tokens_details",
                     "cached_tokens", usage.cached, "completion_tokens_details", "reasoning_tokens",
                     usage.reasoning);
}

/* Takes `choices`, and `usage`, which may be NULL. */
static json_t *envelope(const struct transaction *transaction, json_t *choices, json_t *usage)
{
    const char *object = !is_chat(transaction)              ? "text_completion"
                         : transaction->task->order.streams ? "chat.completion.chunk"
                                                            : "chat.completion";
    return json_pack("{s:s+, s:s, s:I, s:o, s:s, s:o, s:o*}", "id",
                     is_chat(transaction) ? "chatcmpl-" : "cmpl-", transaction->key, "object", object,
                     "created", (json_int_t)transaction->created, "model",
                     json_of_text(transaction->server->settings->name), "system_fingerprint",
                     "yoke-" YOKE_VERSION, "choices", choices, "usage", usage);
}

static const char *finish_reason(const struct choice_output *choice)
{
    return choice->outcome.cut_off ? "length" : choice->calls ? "tool_calls" : "stop";
}

/* Completions have their logprobs in columns. mlx-lm gives the chat's form there too, so both are. */
static json_t *take_new_logprobs(struct transaction *transaction, struct choice_output *choice)
{
    static const char *const names[] = {[LOGPROBS_ENTRIES] = "content",
                                        [LOGPROBS_TOKENS] = "tokens",
                                        [LOGPROBS_VALUES] = "token_logprobs",
                                        [LOGPROBS_ALTERNATIVES] = "top_logprobs",
                                        [LOGPROBS_OFFSETS] = "text_offset"};
    json_t *lists = json_new_object();
    for (enum logprobs_list list = 0; list < (is_chat(transaction) ? 1 : COUNT_OF(names)); list++)
        field_set(lists, names[list], new_logprobs(transaction, choice, list));
    choice->scores_told = choice->logprobs.count;
    return lists;
}

/* Takes `content`, which is a message, a change to one, or a text. */
static json_t *json_of_choice(struct transaction *transaction, struct choice_output *choice, json_t *content,
                              bool ended)
{
    const struct order *order = &transaction->task->order;
    bool scored = order->scored && (!order->streams || choice->scores_told < choice->logprobs.count);
    json_t *logprobs = scored ? take_new_logprobs(transaction, choice) : NULL;
    return json_pack("{s:I, s:o, s:o?, s:s?}", "index", (json_int_t)choice->index,
                     !is_chat(transaction) ? "text"
                     : order->streams      ? "delta"
                                           : "message",
                     content, "logprobs", logprobs, "finish_reason", ended ? finish_reason(choice) : NULL);
}

static json_t *joined_text(const struct choice_output *choice, enum piece_kind kind)
{
    struct buffer text = {0};
    for (size_t i = 0; i < choice->block_count; i++)
        if (choice->blocks[i].kind == kind)
            buffer_append(&text, choice->blocks[i].text.data, choice->blocks[i].text.size);
    json_t *string = text.failed ? NULL : json_of_bytes(text.data, text.size);
    buffer_free(&text);
    return string;
}

/* Takes `text`. Unless it `opens` the call, it has only that. */
static json_t *json_of_call(const struct content_block *block, json_t *text, bool opens)
{
    const char *type = block->is_custom ? "custom" : "function";
    return json_pack("{s:s+*, s:s*, s:{s:O*, s:o}}", "id", opens ? "call_" : NULL, block->key, "type",
                     opens ? type : NULL, type, "name", opens ? block->name : NULL,
                     block->is_custom ? "input" : "arguments", text);
}

/* Clients read one name or the other. Takes `text`. */
static json_t *with_reasoning(json_t *message, json_t *text)
{
    if (json_string_length(text))
        json_object_update_new(message,
                               json_pack("{s:O, s:O}", "reasoning", text, "reasoning_content", text));
    json_decref(text);
    return message;
}

static json_t *json_of_message(const struct choice_output *choice)
{
    json_t *calls = choice->calls ? json_new_array() : NULL, *text = joined_text(choice, PIECE_ANSWER);
    for (size_t i = 0; i < choice->block_count; i++)
        if (choice->blocks[i].kind == PIECE_CALL)
            list_add(calls, json_of_call(&choice->blocks[i], block_text(&choice->blocks[i]), true));
    json_t *message = json_pack("{s:s, s:O, s:o*}", "role", "assistant", "content",
                                calls && !json_string_length(text) ? json_null() : text, "tool_calls", calls);
    json_decref(text);
    return with_reasoning(message, joined_text(choice, PIECE_REASONING));
}

static json_t *whole(struct transaction *transaction)
{
    json_t *choices = json_new_array();
    for (size_t i = 0; i < transaction->choice_count; i++) {
        struct choice_output *choice = &transaction->choices[i];
        json_t *content = is_chat(transaction) ? json_of_message(choice) : joined_text(choice, PIECE_ANSWER);
        list_add(choices, json_of_choice(transaction, choice, content, true));
    }
    return envelope(transaction, choices, json_of_usage(transaction));
}

static json_t *json_of_change(struct choice_output *choice)
{
    struct content_block *block = last_block(choice);
    if (block->kind == PIECE_REASONING)
        return with_reasoning(json_new_object(), take_new_text(choice));
    if (block->kind == PIECE_ANSWER)
        return json_pack("{s:o}", "content", take_new_text(choice));
    json_t *call = json_of_call(block, take_new_text(choice), !block->announced);
    block->announced = true;
    field_set(call, "index", json_integer((json_int_t)choice->call_blocks - 1));
    return json_pack("{s:[o]}", "tool_calls", call);
}

static void send_choice(struct transaction *transaction, struct choice_output *choice, json_t *content, bool ended)
{
    transaction_send(
        transaction,
        envelope(transaction, json_pack("[o]", json_of_choice(transaction, choice, content, ended)), NULL));
}

static void tell(struct transaction *transaction, enum moment moment, struct choice_output *choice)
{
    const json_t *options = json_member(transaction->task->order.body, "stream_options");
    bool chat = is_chat(transaction);
    for (size_t i = 0; moment == MOMENT_BEGIN && chat && i < transaction->choice_count; i++)
        send_choice(transaction, &transaction->choices[i],
                    json_pack("{s:s, s:s}", "role", "assistant", "content", ""), false);
    if (moment == MOMENT_BLOCK_GROWS)
        send_choice(transaction, choice, chat ? json_of_change(choice) : take_new_text(choice), false);
    if (moment == MOMENT_CHOICE_ENDS || moment == MOMENT_SILENCE)
        send_choice(transaction, choice, chat ? json_new_object() : json_of_text(""), choice->ended);
    if (moment == MOMENT_END && json_is_true(json_member(options, "include_usage")))
        transaction_send(transaction, envelope(transaction, json_new_array(), json_of_usage(transaction)));
    if (moment == MOMENT_FAILURE)
        transaction_send(transaction, openai_error(transaction->status, NULL, error_message()));
    if (moment == MOMENT_END || moment == MOMENT_FAILURE)
        buffer_append_text(&transaction->output.text, "data: [DONE]\n\n");
}

static bool read_chat(struct transaction *transaction, struct order *order)
{
    return order_read_chat(order, transaction->server);
}

static bool read_completion(struct transaction *transaction, struct order *order)
{
    return order_read_completion(order, transaction->server);
}

const struct dialect CHAT_DIALECT = {false, read_chat, whole, tell, openai_error};
const struct dialect COMPLETION_DIALECT = {false, read_completion, whole, tell, openai_error};
