/* All that a node parses behind TLS. Sections: a request from a member; one from anybody else; an invitation;
 * and a launcher's orders, each a line that starts with a letter for its kind. */
#include <sodium.h>
#include <stdlib.h>

#include "fuzz/harness.h"
#include "node/answer.h"
#include "node/home.h"
#include "node/invitation.h"
#include "node/order_policy.h"

#define KEY(digits) digits digits digits digits digits digits digits digits

static const char MEMBER[] = KEY("11111111"), REMOVED[] = KEY("22222222"), STRANGER[] = KEY("33333333");

/* Nobody has an address, so nothing is ever dialled. */
static json_t *reset_roster(void)
{
    struct roster roster;
    json_t *none = json_new_array();
    require(setenv(HOME_VARIABLE, scratch_folder(), 1) == 0);
    home_remove(ROSTER_FILE);
    require(roster_lock(&roster) && roster_start_anew(&roster));
    members_describe(roster.members, roster.own, "ash", none);
    members_describe(roster.members, MEMBER, "elm", none);
    members_describe(roster.members, REMOVED, "oak", none);
    members_remove(roster.members, roster.own, REMOVED);
    require(roster_save(&roster));
    json_t *members = json_incref(roster.members);
    roster_free(&roster);
    json_decref(none);
    return members;
}

static json_t *stored_members(void)
{
    struct roster roster;
    require(roster_read(&roster) && members_include(roster.members, roster.own));
    json_t *members = json_incref(roster.members);
    roster_free(&roster);
    return members;
}

static bool is_granted(const json_t *request, const char *caller)
{
    json_t *answer = answer_request(request, caller);
    bool granted = !json_text(answer, "error");
    require(answer && (granted || !json_member(answer, "members")));
    json_decref(answer);
    return granted;
}

/* With an invitation, only the record and name are left to refuse. */
static void ask_as_outsiders(struct span text)
{
    json_t *before = reset_roster(), *request = section_json(text);
    require(!is_granted(request, STRANGER) && !is_granted(request, REMOVED));
    json_t *after = stored_members();
    require(json_equal(before, after));
    struct roster roster;
    require(roster_read(&roster));
    char *invitation = json_text_is(request, "do", "join") ? invitation_issue(&roster, 60) : NULL;
    if (invitation && json_object_set_new(request, "invitation", json_of_text(invitation)) == 0) {
        require(!is_granted(request, REMOVED));
        bool joined = is_granted(request, STRANGER);
        require(invitation_redeem(invitation) != joined);
        json_decref(stored_members());
    }
    free(invitation);
    roster_free(&roster);
    json_decref(before);
    json_decref(after);
    json_decref(request);
}

static bool ask_as_member(struct span text)
{
    json_decref(reset_roster());
    json_t *request = section_json(text);
    bool granted = !json_text_is(request, "do", "describe") && is_granted(request, MEMBER);
    json_t *after = stored_members();
    require(!members_include(after, REMOVED));
    json_decref(after);
    json_decref(request);
    return granted;
}

/* The section is tried as it is, and as what stands behind the key and secret, with a right checksum. */
static void decode_invitation(struct span text)
{
    static uint8_t bytes[48 + LARGEST_INPUT + crypto_generichash_BYTES];
    static char word[2 * sizeof bytes] = "yoke1-";
    size_t size = 48 + smaller(text.size, LARGEST_INPUT);
    memcpy(bytes + 48, text.data, size - 48);
    crypto_generichash(bytes + size, crypto_generichash_BYTES, bytes, size, NULL, 0);
    sodium_bin2base64(word + 6, sizeof word - 6, bytes, size + 4, sodium_base64_VARIANT_URLSAFE_NO_PADDING);
    const char *const words[] = {text.data, word};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        struct invitation invitation;
        if (attempt(invitation_decode(words[i], &invitation)))
            require(members_check_name(invitation.name) &&
                    json_array_size(invitation.addresses) <= MOST_NODE_ADDRESSES);
        json_decref(invitation.addresses);
    }
}

/* What the agent would make of the orders that pass. */
static void follow_orders(struct channel *channel)
{
    struct order_policy policy = {0};
    struct buffer command = {0};
    for (const struct frame *order;
         (order = channel_next(channel)) && attempt(order_policy_allows(&policy, order));) {
        const char *text = order->body.data;
        require(order->kind != ORDER_ATTACH && order->kind < REPORT_ADDRESS);
        if (order->kind == ORDER_VARIABLE || order->kind == ORDER_FILE)
            require((text_starts_with(text, "YOKE_") || text_starts_with(text, "MLX_") ||
                     text_starts_with(text, "HF_")) &&
                    !text_starts_with(text, CONFINED_VARIABLE) && !text_starts_with(text, HOME_VARIABLE));
        if (order->kind == ORDER_RENEW)
            buffer_truncate(&command, 0);
        if (order->kind == ORDER_SELF || order->kind == ORDER_WORD)
            buffer_print(&command, "%s ", order->kind == ORDER_SELF ? "\1" : text);
        if (order->kind == ORDER_START)
            require(command.size && text_starts_with(command.data, "\1 ") &&
                    !text_starts_with(command.data, "\1 launch ") &&
                    !text_starts_with(command.data, "\1 node ") &&
                    !text_starts_with(command.data, "\1 convert "));
    }
    buffer_free(&command);
    channel_free(channel);
}

static void give_orders(struct span text)
{
    struct channel raw = {0}, framed = {0};
    buffer_append(&raw.incoming, text.data, text.size);
    follow_orders(&raw);
    for (const char *line = text.data; *line; line += *line == '\n') {
        size_t length = strcspn(line, "\n");
        uint8_t header[1 + NUMBER_BYTES] = {(uint8_t)(*line - 'a')};
        number_encode(header + 1, (uint32_t)(length - (length > 0)));
        if (length && buffer_append(&framed.incoming, header, sizeof header))
            buffer_append(&framed.incoming, line + 1, length - 1);
        line += length;
    }
    follow_orders(&framed);
}

bool fuzz_node(const struct input *input)
{
    ask_as_outsiders(input->sections[1]);
    decode_invitation(input->sections[2]);
    give_orders(input->sections[3]);
    return ask_as_member(input->sections[0]);
}
