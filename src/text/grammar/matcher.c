/* A mask is one walk of the tries through the grammar's states. It leaves a branch at the first
 * byte that is refused, and takes a branch whole where the state takes any characters like those in it. */
#include <stdlib.h>
#include <string.h>

#include "text/grammar/token_trie.h"
#include "text/grammar/unique.h"

enum { FARTHEST_LOOK = 32 }; /* characters */

struct matcher {
    const struct token_trie *token_trie;
    const struct token_view *reading; /* of the next token */
    struct states states;
    uint32_t state;
    struct unique_items set;
    bool ended;
    uint8_t *allowed; /* [vocabulary] */
    uint32_t masked;  /* the state that `allowed` is for, or 0 */
};

/* The state that all bytes from `low` to `high` lead to, if they agree, or else 0. */
static uint32_t common_next(const struct row *row, size_t low, size_t high)
{
    uint32_t differences = 0;
    for (size_t byte = low; byte <= high; byte++)
        differences |= row->next[byte] ^ row->next[low];
    return differences ? 0 : row->next[low];
}

/* The same for all characters that start with a byte. Its second rules out overlong forms and surrogates. */
static uint32_t character_target(struct states *states, const struct row *row, uint8_t lead)
{
    uint32_t state = row->next[lead];
    uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    for (int left = (lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0); state && left > 0; left--) {
        state = common_next(states_row(states, state, false), low, high);
        low = 0x80;
        high = 0xbf;
    }
    return state;
}

/* Finds the kinds of characters that lead where most text does. */
static struct row *sort_row(struct states *states, struct row *row)
{
    if (row->sorted)
        return row;
    uint32_t wide = character_target(states, row, 0xe4);
    row->sorted = true;
    row->target = wide ? wide : common_next(row, 'a', 'z');
    row->kinds = row->target ? KIND_BROKEN - 1 : 0;
    for (uint8_t lead = 1; lead <= 0xf4; lead = lead == 0x7f ? 0xc2 : lead + 1) {
        uint32_t kind = kind_of(lead);
        row->possible |= row->next[lead] ? kind : 0;
        if (row->kinds & kind && character_target(states, row, lead) != row->target)
            row->kinds &= ~kind;
    }
    return row;
}

static void measure_kv_memory(struct states *states, struct row *row)
{
    const struct row *at = sort_row(states, row);
    for (row->room = 1; at->target && row->room < FARTHEST_LOOK; row->room++) {
        const struct row *next = sort_row(states, states_row(states, at->target, false));
        row->full = !(row->kinds & next->possible);
        if (next == at)
            row->room = LONGEST_SPELLING;
        if (next == at || row->kinds & ~next->kinds)
            break;
        at = next;
    }
}

/* Returns whether it allowed any token. */
static bool walk(struct matcher *matcher, const struct trie *shared, bool literal)
{
    struct states *states = &matcher->states;
    const struct trie trie = *shared;
    uint8_t *allowed = matcher->allowed;
    const struct row *path[LONGEST_SPELLING + 1] = {NULL};
    bool any = false;
    for (size_t at = 0, after; at < trie.count; at = after) {
        const struct trie_node *node = &trie.nodes[at];
        uint32_t state = at ? path[node->depth - 1]->next[node->byte] : matcher->state;
        size_t longest = node->length;
        after = node->end;
        if (!state)
            continue;
        if (after > at + 1) {
            struct row *row = states_row(states, state, literal);
            if (!row->room && !literal)
                measure_kv_memory(states, row);
            if (node->kinds & ~row->kinds || (node->longest > row->room && !row->full))
                after = at + 1;
            longest += row->room;
            path[node->depth] = row;
        }
        for (size_t i = node->first_token, end = trie.nodes[after].first_token; i < end; i++)
            any |= allowed[trie.tokens[i]] = trie.lengths[i] <= longest;
    }
    return any;
}

/* `set` follows the token too. */
static uint32_t state_after(struct matcher *matcher, size_t token, struct unique_items *set)
{
    struct states *states = &matcher->states;
    const struct token_view *reading = matcher->reading;
    enum token_role role =
        token < matcher->token_trie->vocabulary ? matcher->token_trie->roles[token] : TOKEN_UNUSED;
    uint32_t state = matcher->state;
    if (role == TOKEN_UNUSED)
        return 0;
    if (role == TOKEN_STOP)
        return states_row(states, state, false)->may_end ? states_end(states) : 0;
    for (size_t at = reading->starts[token]; state && at < reading->starts[token + 1]; at++) {
        const struct row *row = states_row(states, state, role == TOKEN_ADDED);
        uint8_t byte = reading->bytes.data[at];
        state = row->next[byte];
        if (state && states->grammar->has_sets && !unique_take(set, row, byte))
            return 0;
    }
    return state;
}

/* Returns whether any token is left. */
static bool forbid_duplicates(struct matcher *matcher)
{
    const struct token_view *reading = matcher->reading;
    int needed = matcher->set.place == SET_OUTSIDE ? '[' : matcher->set.place >= SET_STRING ? '"' : 0;
    bool any = false;
    for (size_t token = 0; token < matcher->token_trie->vocabulary; token++) {
        if (!matcher->allowed[token])
            continue;
        size_t start = reading->starts[token], size = reading->starts[token + 1] - start;
        if (!needed || memchr(reading->bytes.data + start, needed, size)) {
            struct unique_items trial = matcher->set;
            matcher->allowed[token] = state_after(matcher, token, &trial) != 0;
        }
        any |= matcher->allowed[token];
    }
    return any;
}

static bool find_allowed(struct matcher *matcher)
{
    const struct token_trie *token_trie = matcher->token_trie;
    matcher->masked = 0;
    memset(matcher->allowed, false, token_trie->vocabulary);
    bool may_stop = states_row(&matcher->states, matcher->state, false)->may_end && token_trie->stops.count;
    for (size_t i = 0; may_stop && i < token_trie->stops.count; i++)
        matcher->allowed[token_trie->stops.ids[i]] = true;
    bool ordinary = walk(matcher, &matcher->reading->tries[TOKEN_ORDINARY], false);
    bool added = walk(matcher, &matcher->reading->tries[TOKEN_ADDED], true);
    bool has_sets = matcher->states.grammar->has_sets;
    bool any = has_sets ? forbid_duplicates(matcher) : may_stop || ordinary || added;
    if (!matcher->states.failed) /* a request may have many matchers, but computes one mask at a time */
        states_tidy(&matcher->states, &matcher->state);
    if (matcher->states.failed)
        return false;
    if (!any)
        return failure("the vocabulary has no token with which the text could go on");
    matcher->masked = has_sets ? 0 : matcher->state;
    return true;
}

static bool is_sound(const struct matcher *matcher)
{
    return !matcher->states.failed || failure("the matcher has failed before");
}

const uint8_t *matcher_allowed(struct matcher *matcher)
{
    bool known = is_sound(matcher) && (matcher->masked == matcher->state || find_allowed(matcher));
    return known ? matcher->allowed : NULL;
}

static bool enter(struct matcher *matcher, uint32_t state, const struct token_view *reading)
{
    if (!state)
        return false;
    if (states_tidy(&matcher->states, &state) || reading != matcher->reading)
        matcher->masked = 0;
    if (matcher->states.grammar->has_sets && !unique_prepare(&matcher->set))
        matcher->states.failed = true;
    matcher->state = state;
    matcher->reading = reading;
    matcher->ended = state && !states_row(&matcher->states, state, false)->may_go_on;
    return !matcher->states.failed;
}

bool matcher_accept(struct matcher *matcher, int32_t token)
{
    if (!is_sound(matcher))
        return false;
    struct unique_items set = matcher->set;
    uint32_t state = state_after(matcher, token, &set);
    if (!state && !matcher->states.failed)
        return failure("the grammar does not allow token %d here", token);
    matcher->set = set;
    return enter(matcher, state, &matcher->token_trie->later);
}

bool matcher_ended(const struct matcher *matcher)
{
    return matcher->ended;
}

struct matcher *matcher_create(const struct grammar *grammar, const struct token_trie *token_trie)
{
    if (grammar->failed || grammar->whole == RULE_NEVER) {
        error_set("the grammar is not finished");
        return NULL;
    }
    struct matcher *matcher = allocate(1, sizeof *matcher);
    if (!matcher)
        return NULL;
    matcher->token_trie = token_trie;
    matcher->allowed = allocate(token_trie->vocabulary, 1);
    if (matcher->allowed && enter(matcher, states_start(&matcher->states, grammar),
                                  token_trie->first.starts ? &token_trie->first : &token_trie->later))
        return matcher;
    matcher_free(matcher);
    return NULL;
}

void matcher_free(struct matcher *matcher)
{
    if (!matcher)
        return;
    states_free(&matcher->states);
    deallocate(matcher->set.hashes);
    deallocate(matcher->allowed);
    deallocate(matcher);
}
