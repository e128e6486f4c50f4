/* A mask is one walk of the lexicon's tries through the grammar's states. It leaves a branch at the first
 * byte that is refused, and takes a branch whole where the state takes any characters like those in it. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "text/grammar/lexicon.h"
#include "text/grammar/states.h"

enum { FARTHEST_LOOK = 32 }; /* characters */

struct matcher {
    const struct lexicon *lexicon;
    const struct reading *reading; /* of the next token */
    struct states states;
    uint32_t state;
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

/* The same for all characters beyond ASCII. */
static uint32_t common_wide_next(struct states *states, const struct row *row)
{
    static const struct {
        uint8_t size, lead[2], second[2];
    } forms[] = {
        {2, {0xc2, 0xdf}, {0x80, 0xbf}}, {3, {0xe0, 0xe0}, {0xa0, 0xbf}}, {3, {0xe1, 0xec}, {0x80, 0xbf}},
        {3, {0xed, 0xed}, {0x80, 0x9f}}, {3, {0xee, 0xef}, {0x80, 0xbf}}, {4, {0xf0, 0xf0}, {0x90, 0xbf}},
        {4, {0xf1, 0xf3}, {0x80, 0xbf}}, {4, {0xf4, 0xf4}, {0x80, 0x8f}},
    };
    uint32_t common = 0;
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        uint32_t state = common_next(row, forms[i].lead[0], forms[i].lead[1]);
        for (size_t at = 1; state && at < forms[i].size; at++)
            state = common_next(states_row(states, state, false), at == 1 ? forms[i].second[0] : 0x80,
                                at == 1 ? forms[i].second[1] : 0xbf);
        if (!state || (common && state != common))
            return 0;
        common = state;
    }
    return common;
}

/* Finds the kinds of characters that lead where most text does. */
static struct row *sort_row(struct states *states, struct row *row)
{
    if (row->sorted)
        return row;
    uint32_t wide = common_wide_next(states, row);
    row->sorted = true;
    row->target = wide ? wide : common_next(row, 'a', 'z');
    if (!row->target)
        return row;
    row->kinds = (KIND_BROKEN - 1) & ~(wide ? 0 : KIND_WIDE);
    for (uint8_t byte = 1; byte < 0x80; byte++)
        if (row->next[byte] != row->target)
            row->kinds &= ~kind_of(byte);
    return row;
}

static void measure_room(struct states *states, struct row *row)
{
    const struct row *at = sort_row(states, row);
    for (row->room = 1; at->target && row->room < FARTHEST_LOOK; row->room++) {
        const struct row *next = sort_row(states, states_row(states, at->target, false));
        if (next == at)
            row->room = LONGEST_SPELLING;
        if (next == at || row->kinds & ~next->kinds)
            break;
        at = next;
    }
}

/* Returns whether it allowed any token. */
static bool walk(struct matcher *matcher, const struct trie *trie, bool literal)
{
    struct states *states = &matcher->states;
    const struct trie_node *nodes = trie->nodes;
    const int32_t *tokens = trie->tokens;
    uint8_t *allowed = matcher->allowed;
    const struct row *path[LONGEST_SPELLING + 1] = {NULL};
    bool any = false;
    for (size_t at = 0, after, count = trie->count; at < count; at = after) {
        const struct trie_node *node = &nodes[at];
        uint32_t state = at ? path[node->depth - 1]->next[node->byte] : matcher->state;
        after = node->end;
        if (!state)
            continue;
        if (after > at + 1) {
            struct row *row = states_row(states, state, literal);
            if (!row->room && !literal)
                measure_room(states, row);
            if (node->kinds & ~row->kinds || node->longest > row->room)
                after = at + 1;
            path[node->depth] = row;
        }
        size_t end = nodes[after].first_token;
        any |= node->first_token < end;
        for (size_t i = node->first_token; i < end; i++)
            allowed[tokens[i]] = true;
    }
    return any;
}

static bool find_allowed(struct matcher *matcher)
{
    const struct lexicon *lexicon = matcher->lexicon;
    matcher->masked = 0;
    memset(matcher->allowed, false, lexicon->vocabulary);
    bool may_stop = states_row(&matcher->states, matcher->state, false)->may_end && lexicon->stops.count;
    for (size_t i = 0; may_stop && i < lexicon->stops.count; i++)
        matcher->allowed[lexicon->stops.ids[i]] = true;
    bool ordinary = walk(matcher, &matcher->reading->tries[TOKEN_ORDINARY], false);
    bool added = walk(matcher, &matcher->reading->tries[TOKEN_ADDED], true);
    if (matcher->states.failed)
        return false;
    if (!may_stop && !ordinary && !added)
        return failure("the vocabulary has no token with which the text could go on");
    matcher->masked = matcher->state;
    return true;
}

static bool is_sound(const struct matcher *matcher)
{
    return !matcher->states.failed || failure("the matcher has failed before");
}

bool matcher_mask(struct matcher *matcher, float *logits)
{
    if (!is_sound(matcher) || (matcher->masked != matcher->state && !find_allowed(matcher)))
        return false;
    const uint8_t *restrict allowed = matcher->allowed;
    for (size_t i = 0, count = matcher->lexicon->vocabulary; i < count; i++) {
        float logit = logits[i];
        logits[i] = allowed[i] ? logit : -INFINITY;
    }
    return true;
}

static uint32_t state_after(struct matcher *matcher, size_t token)
{
    struct states *states = &matcher->states;
    const struct reading *reading = matcher->reading;
    enum token_role role =
        token < matcher->lexicon->vocabulary ? matcher->lexicon->roles[token] : TOKEN_UNUSED;
    uint32_t state = matcher->state;
    if (role == TOKEN_UNUSED)
        return 0;
    if (role == TOKEN_STOP)
        return states_row(states, state, false)->may_end ? states_end(states) : 0;
    for (size_t at = reading->starts[token]; state && at < reading->starts[token + 1]; at++)
        state = states_row(states, state, role == TOKEN_ADDED)->next[(uint8_t)reading->bytes.data[at]];
    return state;
}

static bool enter(struct matcher *matcher, uint32_t state, const struct reading *reading)
{
    if (!state)
        return false;
    if (states_tidy(&matcher->states, &state) || reading != matcher->reading)
        matcher->masked = 0;
    matcher->state = state;
    matcher->reading = reading;
    matcher->ended = state && !states_row(&matcher->states, state, false)->may_go_on;
    return !matcher->states.failed;
}

bool matcher_accept(struct matcher *matcher, int32_t token)
{
    if (!is_sound(matcher))
        return false;
    uint32_t state = state_after(matcher, token);
    if (!state && !matcher->states.failed)
        return failure("the grammar does not allow token %d here", token);
    return enter(matcher, state, &matcher->lexicon->later);
}

bool matcher_ended(const struct matcher *matcher)
{
    return matcher->ended;
}

struct matcher *matcher_create(const struct grammar *grammar, const struct lexicon *lexicon)
{
    if (grammar->failed || grammar->whole == RULE_NEVER) {
        error_set("the grammar is not finished");
        return NULL;
    }
    struct matcher *matcher = allocate(1, sizeof *matcher);
    if (!matcher)
        return NULL;
    matcher->lexicon = lexicon;
    matcher->allowed = allocate(lexicon->vocabulary, 1);
    if (matcher->allowed && enter(matcher, states_start(&matcher->states, grammar),
                                  lexicon->first.starts ? &lexicon->first : &lexicon->later))
        return matcher;
    matcher_free(matcher);
    return NULL;
}

void matcher_free(struct matcher *matcher)
{
    if (!matcher)
        return;
    states_free(&matcher->states);
    free(matcher->allowed);
    free(matcher);
}
