/* Lookaheads, removed by a product construction. Each new junction is an old one together with the lookaheads
 * that are still undecided there, and each of those is the set of junctions that it has reached. */
#include "text/grammar/automaton.h"

enum { MOST_UNDECIDED = 64 };

/* The kinds of keys in the one interner. Lists are linked, and end with 0. */
enum { KEY_REACHED, KEY_LOOKAHEAD, KEY_LIST, KEY_THREAD };

enum lookahead_result { UNDECIDED, PASSES, FAILS };

struct expansion {
    struct automaton *automaton;
    struct interner keys; /* of memos, in which a thread's `rule` is its new junction */
    struct condition before, after;
    size_t old_count;  /* of junctions */
    uint32_t *visits;  /* [old_count] */
    uint32_t *reached; /* [old_count]: those of this visit */
    uint32_t visit;
    size_t reached_count;
};

struct lookahead {
    uint32_t junctions, goal; /* a list, and the one that makes a match */
    bool negated;
};

/* Sorted, and each once. */
struct undecided {
    uint32_t items[MOST_UNDECIDED];
    size_t count;
};

static uint32_t intern(struct expansion *self, uint32_t a, uint32_t b, uint32_t c, uint32_t kind)
{
    return rules_intern(self->automaton->grammar, &self->keys, (uint32_t[]){a, b, c, kind});
}

static struct memo *memo_of(const struct expansion *self, uint32_t number)
{
    return (struct memo *)self->keys.items + number;
}

static struct lookahead lookahead_of(const struct expansion *self, uint32_t number)
{
    const uint32_t *key = memo_of(self, number)->key;
    return (struct lookahead){key[0], key[1], key[2]};
}

static void reach(struct expansion *self, uint32_t junction)
{
    if (self->visits[junction] != self->visit)
        self->reached[self->reached_count++] = junction;
    self->visits[junction] = self->visit;
}

/* Ends a visit, after following the moves that take no character. */
static enum lookahead_result settle(struct expansion *self, struct lookahead *lookahead, bool at_start,
                                    bool at_end)
{
    const struct automaton *automaton = self->automaton;
    for (size_t i = 0; i < self->reached_count; i++)
        for (uint32_t at = automaton->junctions[self->reached[i]].moves; at;) {
            struct move move = automaton->moves[at];
            if (move.low == MOVE_FREE || (move.low == MOVE_AT_START && at_start) ||
                (move.low == MOVE_AT_END && at_end))
                reach(self, move.to);
            at = move.previous;
        }
    bool matched = self->visits[lookahead->goal] == self->visit;
    bool decided = matched || at_end || self->reached_count == 0;
    automaton_sort(self->reached, self->reached_count);
    lookahead->junctions = 0;
    for (size_t i = 0; !decided && i < self->reached_count; i++)
        lookahead->junctions = intern(self, self->reached[i], lookahead->junctions, 0, KEY_REACHED);
    rules_spend(automaton->grammar, self->reached_count);
    self->reached_count = 0;
    self->visit++;
    return !decided ? UNDECIDED : matched != lookahead->negated ? PASSES : FAILS;
}

/* Settles a lookahead, and adds it to the list if it is undecided. Returns false if it fails. */
static bool carry(struct expansion *self, struct lookahead lookahead, bool at_start, struct undecided *list)
{
    enum lookahead_result verdict = settle(self, &lookahead, at_start, false);
    if (verdict != UNDECIDED)
        return verdict == PASSES;
    uint32_t number = intern(self, lookahead.junctions, lookahead.goal, lookahead.negated, KEY_LOOKAHEAD);
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i] == number)
            return true;
    if (!rules_check(self->automaton->grammar,
                     list->count < MOST_UNDECIDED || failure("a pattern looks ahead in too many ways")))
        return false;
    list->items[list->count++] = number;
    automaton_sort(list->items, list->count);
    return true;
}

static uint32_t junction_of(struct expansion *self, uint32_t old, const struct undecided *list, bool at_start)
{
    uint32_t linked = 0;
    for (size_t i = list->count; i-- > 0;)
        linked = intern(self, list->items[i], linked, 0, KEY_LIST);
    uint32_t thread = intern(self, old, linked, at_start, KEY_THREAD);
    if (thread && !memo_of(self, thread)->rule)
        memo_of(self, thread)->rule = automaton_junction(self->automaton);
    return thread ? memo_of(self, thread)->rule : 0;
}

/* Takes `code` from each of a lookahead's junctions. Lowers `end` to the next character that may differ. */
static void advance(struct expansion *self, struct lookahead lookahead, uint32_t code, uint32_t *end)
{
    const struct automaton *automaton = self->automaton;
    for (uint32_t link = lookahead.junctions; link; link = memo_of(self, link)->key[1])
        for (uint32_t at = automaton->junctions[memo_of(self, link)->key[0]].moves; at;) {
            struct move move = automaton->moves[at];
            if (move.low < MOVE_FREE && code <= move.high) {
                *end = smaller(*end, code < move.low ? move.low : move.high + 1);
                if (code >= move.low)
                    reach(self, move.to);
            }
            rules_spend(automaton->grammar, 1);
            at = move.previous;
        }
}

static void copy_reading(struct expansion *self, uint32_t from, struct move move,
                         const struct undecided *list)
{
    for (uint32_t code = move.low, end; code <= move.high && !self->automaton->grammar->failed; code = end) {
        struct undecided next = {.count = 0};
        bool passes = true;
        end = move.high + 1;
        for (size_t i = 0; passes && i < list->count; i++) {
            struct lookahead lookahead = lookahead_of(self, list->items[i]);
            advance(self, lookahead, code, &end);
            passes = carry(self, lookahead, false, &next);
        }
        if (passes)
            automaton_move(self->automaton, from, code, end - 1, junction_of(self, move.to, &next, false));
    }
}

static bool all_pass_at_end(struct expansion *self, const struct undecided *list, bool at_start)
{
    for (size_t i = 0; i < list->count; i++) {
        struct lookahead lookahead = lookahead_of(self, list->items[i]);
        for (uint32_t link = lookahead.junctions; link; link = memo_of(self, link)->key[1])
            reach(self, memo_of(self, link)->key[0]);
        if (settle(self, &lookahead, at_start, true) == FAILS)
            return false;
    }
    return true;
}

static void expand_thread(struct expansion *self, struct memo thread)
{
    struct automaton *automaton = self->automaton;
    uint32_t old = thread.key[0], from = thread.rule;
    bool at_start = thread.key[2];
    struct undecided list = {.count = 0};
    for (uint32_t link = thread.key[1]; link; link = memo_of(self, link)->key[1])
        list.items[list.count++] = memo_of(self, link)->key[0];
    if (old == self->before.end && all_pass_at_end(self, &list, at_start))
        automaton_move(automaton, from, MOVE_AT_END, MOVE_AT_END, self->after.end);
    for (uint32_t at = automaton->junctions[old].moves; at && !automaton->grammar->failed;) {
        struct move move = automaton->moves[at];
        struct undecided next = list;
        at = move.previous;
        if (move.low < MOVE_FREE) {
            copy_reading(self, from, move, &list);
        } else if (move.low < MOVE_IF_AHEAD) {
            automaton_move(automaton, from, move.low, move.low, junction_of(self, move.to, &list, at_start));
        } else {
            reach(self, move.high);
            if (carry(self, (struct lookahead){0, move.high + 1, move.low == MOVE_UNLESS_AHEAD}, at_start,
                      &next))
                automaton_link(automaton, from, junction_of(self, move.to, &next, at_start));
        }
    }
}

void automaton_expand_lookaheads(struct automaton *automaton)
{
    if (automaton->grammar->failed)
        return;
    struct condition *condition = &automaton->conditions[automaton->condition_count - 1];
    struct expansion self = {.automaton = automaton,
                             .keys.item_size = sizeof(struct memo),
                             .before = *condition,
                             .old_count = automaton->junction_count,
                             .visit = 1};
    self.visits = allocate(self.old_count, sizeof *self.visits);
    self.reached = allocate(self.old_count, sizeof *self.reached);
    bool allocated = self.visits && self.reached;
    if (rules_check(automaton->grammar, allocated) && allocated) {
        self.after =
            (struct condition){junction_of(&self, condition->start, &(struct undecided){.count = 0}, true),
                               automaton_junction(automaton), condition->negated};
        for (uint32_t number = 1; number <= self.keys.count && !automaton->grammar->failed; number++)
            if (memo_of(&self, number)->key[3] == KEY_THREAD)
                expand_thread(&self, *memo_of(&self, number));
        *condition = self.after;
    }
    interner_free(&self.keys);
    deallocate(self.visits);
    deallocate(self.reached);
}
