#include "text/grammar/states.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_WORK = 1 << 27, DEEPEST_UNION = 1024, SPARE_STATES = 1 << 16, SPARE_ROWS = 8 << 20 };

static bool check(struct states *states, bool ok)
{
    states->failed |= !ok;
    return !states->failed;
}

static bool spend(struct states *states, size_t work)
{
    states->work += work;
    return !states->failed &&
           check(states, states->work <= MOST_WORK || failure("the grammar can be read in too many ways"));
}

static struct state *state_at(const struct states *states, uint32_t number)
{
    return (struct state *)states->all.items + number;
}

static uint32_t join(struct states *states, struct stack first, uint32_t others)
{
    size_t count = states->all.count;
    uint32_t number = interner_add(&states->all, (uint32_t[]){first.rule, first.budget, first.under, others});
    return check(states, number) && spend(states, number > count ? sizeof(struct state) : 4) ? number : 0;
}

static void push(struct states *states, struct stacks *stacks, struct stack stack)
{
    if (spend(states, 4) &&
        check(states, reserve(&stacks->items, &stacks->capacity, stacks->count + 1, sizeof stack)))
        stacks->items[stacks->count++] = stack;
}

static void push_state(struct states *states, uint32_t state)
{
    for (; state && !states->failed; state = state_at(states, state)->others)
        push(states, &states->pending, state_at(states, state)->first);
}

static bool same_top(struct stack a, struct stack b)
{
    return a.rule == b.rule && a.budget == b.budget;
}

static int compare_stacks(const void *first, const void *second)
{
    const struct stack *a = first, *b = second;
    if (a->rule != b->rule)
        return a->rule < b->rule ? -1 : 1;
    if (a->budget != b->budget)
        return a->budget < b->budget ? -1 : 1;
    return (a->under > b->under) - (a->under < b->under);
}

/* Takes the pending stacks from `base` on, and gives the state that has them all. */
static uint32_t unite(struct states *states, size_t base, size_t depth)
{
    struct stacks *pending = &states->pending;
    size_t end = pending->count;
    uint32_t state = 0;
    if (end - base > 1)
        qsort(pending->items + base, end - base, sizeof *pending->items, compare_stacks);
    for (size_t at = base, next; at < end && spend(states, depth < DEEPEST_UNION ? 0 : MOST_WORK);
         at = next) {
        struct stack stack = pending->items[at];
        for (next = at + 1; next < end && same_top(stack, pending->items[next]);)
            next++;
        if (pending->items[next - 1].under != stack.under) {
            for (size_t i = at; i < next; i++)
                push_state(states, pending->items[i].under);
            stack.under = unite(states, end, depth + 1);
        }
        state = join(states, stack, state);
    }
    pending->count = base;
    return state;
}

/* Opens the top rules of a state until each reads a byte, and leaves those stacks in `readers`. Rules that
 * cannot be completed are dropped here, which is why there are no dead ends. Returns whether the text may
 * end. */
static bool find_readers(struct states *states, uint32_t state, bool literal)
{
    const struct rule *rules = states->grammar->rules;
    struct stacks *pending = &states->pending;
    bool may_end = false;
    states->readers.count = 0;
    states->visit++;
    push_state(states, state);
    while (pending->count > 0) {
        struct stack stack = pending->items[--pending->count];
        struct rule rule = rules[stack.rule];
        if (rule.cost > stack.budget)
            continue;
        if (rule.kind == RULE_BYTES || rule.kind == RULE_LITERAL || rule.kind == RULE_SET_BYTE) {
            if (!literal || rule.kind == RULE_LITERAL)
                push(states, &states->readers, stack);
            continue;
        }
        uint32_t number = join(states, stack, 0);
        if (!number || state_at(states, number)->visit == states->visit)
            continue;
        state_at(states, number)->visit = states->visit;
        struct stack first = {rule.first, stack.budget, stack.under},
                     second = {rule.second, stack.budget, stack.under};
        if (rule.kind == RULE_END) {
            may_end = true;
        } else if (rule.kind == RULE_EMPTY) {
            push_state(states, stack.under);
        } else if (rule.kind == RULE_EITHER) {
            push(states, pending, first);
            push(states, pending, second);
        } else if (rule.kind == RULE_LIMIT) {
            push(states, pending, (struct stack){rule.first, rule.second, stack.under});
        } else {
            second.budget -= rule.kind == RULE_STEP && stack.budget != UNLIMITED;
            push(states, pending, (struct stack){rule.first, UNLIMITED, join(states, second, 0)});
        }
    }
    return may_end;
}

struct row *states_make_row(struct states *states, uint32_t state, bool literal)
{
    struct row *row = spend(states, sizeof *row) ? arena_allocate(&states->rows, 1, sizeof *row) : NULL;
    if (!row) {
        states->failed = true;
        return &states->nothing;
    }
    row->may_end = find_readers(states, state, literal);
    row->may_go_on = states->readers.count > 0;
    for (uint32_t byte = 0, end; byte < 256 && spend(states, states->readers.count);) {
        end = 256; /* of the bytes that the same readers take */
        for (size_t i = 0; i < states->readers.count; i++) {
            struct stack reader = states->readers.items[i];
            struct rule rule = states->grammar->rules[reader.rule];
            row->opens_set |= rule.kind == RULE_SET_BYTE && rule.first == '[';
            row->continues_set |= rule.kind == RULE_SET_BYTE && rule.first == ',';
            if (byte <= rule.second)
                end = smaller(end, byte < rule.first ? rule.first : rule.second + 1);
            if (rule.first <= byte && byte <= rule.second)
                push_state(states, reader.under);
        }
        for (uint32_t next = unite(states, 0, 0); byte < end; byte++)
            row->next[byte] = next;
    }
    return states->failed ? &states->nothing : (state_at(states, state)->rows[literal] = row);
}

uint32_t states_start(struct states *states, const struct grammar *grammar)
{
    *states = (struct states){grammar, .all.item_size = sizeof(struct state)};
    return join(states, (struct stack){grammar->whole, UNLIMITED, 0}, 0);
}

uint32_t states_end(struct states *states)
{
    return join(states, (struct stack){RULE_END, UNLIMITED, 0}, 0);
}

void states_free(struct states *states)
{
    interner_free(&states->all);
    arena_free(&states->rows);
    deallocate(states->pending.items);
    deallocate(states->readers.items);
}

/* A state refers only to older ones. So one pass down marks what is needed, and one pass up copies it. */
bool states_tidy(struct states *states, uint32_t *state)
{
    states->work = 0;
    if (states->all.count < 2 * states->kept + SPARE_STATES && states->rows.size < SPARE_ROWS)
        return false;
    struct interner before = states->all;
    struct state *old = before.items;
    uint32_t needed = old[*state].visit = ++states->visit;
    for (uint32_t at = *state; at > 0; at--)
        if (old[at].visit == needed)
            old[old[at].first.under].visit = old[old[at].others].visit = needed;

    /* From here on, `visit` is the new number. */
    states->all = (struct interner){.item_size = before.item_size};
    old[0].visit = 0;
    for (uint32_t at = 1; at <= *state; at++)
        if (old[at].visit == needed) {
            old[at].first.under = old[old[at].first.under].visit;
            old[at].visit = join(states, old[at].first, old[old[at].others].visit);
        }
    *state = old[*state].visit;
    states->kept = states->all.count;
    interner_free(&before);
    arena_free(&states->rows);
    return true;
}
