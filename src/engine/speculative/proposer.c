#include "engine/speculative/proposer.h"

#include <math.h>

#include "base/system.h"
#include "engine/sequences.h"
#include "engine/steps.h"

/* The model whose sizes the guesser has. */
static const struct decoder *decoder_of(const struct scheduler *scheduler)
{
    const struct model *model = scheduler->leader->stage.model;
    return model->guesser.draft ? &model->guesser.draft->decoder : &model->decoder;
}

static size_t state_bytes(const struct scheduler *scheduler)
{
    return decoder_of(scheduler)->hidden * sizeof(float);
}

/* The position after the last of the model's states that the prediction layer has had. */
static size_t heard_end(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->drafting.done + sequence->drafting.states.size / state_bytes(scheduler);
}

static struct step empty_step(struct scheduler *scheduler)
{
    buffer_truncate(&scheduler->workbench.input, 0);
    return (struct step){.tokens = scheduler->workbench.tokens, .runs = scheduler->workbench.runs};
}

/* A token that a draft lacks is one that it could never guess either. */
static void add_run(struct scheduler *scheduler, struct step *step, struct sequence *sequence, struct seq_chunk run)
{
    const int32_t *tokens = sequence->tokens.ids + run.position + guesser_hears(scheduler);
    run.restored = sequence->drafting.restored;
    scheduler->workbench.runs[step->run_count++] = run;
    for (size_t i = 0; i < run.count; i++)
        scheduler->workbench.tokens[step->rows++] =
            (size_t)tokens[i] < decoder_of(scheduler)->vocabulary ? tokens[i] : 0;
}

/* Each state goes into one `half` of its row. */
static bool add_input(struct scheduler *scheduler, const char *states, size_t rows, size_t half)
{
    size_t bytes = state_bytes(scheduler);
    char *input = buffer_extend(&scheduler->workbench.input, 2 * rows * bytes);
    if (!input)
        return false;
    memset(input, 0, 2 * rows * bytes);
    for (size_t row = 0; row < rows; row++)
        memcpy(input + (2 * row + half) * bytes, states + row * bytes, bytes);
    return true;
}

/* Adds the positions from those that are done up to `end`. The buffer is made anew, so that it does not keep
 * the size of a prompt's step. */
static bool add_known(struct scheduler *scheduler, struct step *step, struct sequence *sequence, size_t end)
{
    struct drafting *drafting = &sequence->drafting;
    size_t count = end - drafting->done, used = count * state_bytes(scheduler);
    if (guesser_hears(scheduler)) {
        struct buffer *states = &drafting->states, rest = {0};
        if (!add_input(scheduler, states->data, count, 0) ||
            !buffer_append(&rest, states->data + used, states->size - used))
            return false;
        buffer_free(states);
        *states = rest;
    }
    add_run(scheduler, step, sequence, sequence_run(scheduler, sequence, drafting->done, end));
    drafting->done = end;
    return true;
}

static const float *compute(struct scheduler *scheduler, const struct step *step)
{
    const float *input = guesser_hears(scheduler) ? (const float *)scheduler->workbench.input.data : NULL;
    engage(scheduler);
    const float *states = leader_guess(scheduler->leader, step, input);
    for (size_t i = 0; i < step->run_count; i++)
        replace_slot(scheduler, &scheduler->sequences[step->runs[i].slot].drafting.restored, 0);
    return disengage(scheduler, states) ? states : NULL;
}

static bool advance_to(struct scheduler *scheduler, struct sequence *sequence, size_t end)
{
    size_t rows = scheduler->leader->stage.capacity.rows;
    while (sequence->drafting.done < end) {
        struct step step = empty_step(scheduler);
        if (!add_known(scheduler, &step, sequence, smaller(end, sequence->drafting.done + rows)) ||
            !compute(scheduler, &step))
            return false;
    }
    return true;
}

static bool has_draft(const struct scheduler *scheduler)
{
    return scheduler->leader->stage.model->guesser.draft;
}

bool drafter_catch_up(struct scheduler *scheduler, struct sequence *sequence)
{
    return !has_draft(scheduler) || advance_to(scheduler, sequence, sequence->sent);
}

bool drafter_follow(struct scheduler *scheduler, const struct step *step)
{
    struct step own = empty_step(scheduler);
    for (const struct seq_chunk *run = step->runs; has_draft(scheduler) && run < step->runs + step->run_count;
         run++) {
        struct sequence *sequence = &scheduler->sequences[run->slot];
        if (run->by_token)
            continue;
        add_run(scheduler, &own, sequence, *run);
        sequence->drafting.done = run->position + run->count;
    }
    return own.rows == 0 || compute(scheduler, &own);
}

bool drafter_hear(struct scheduler *scheduler, struct sequence *sequence, size_t position, size_t end,
                  const float *states)
{
    struct drafting *drafting = &sequence->drafting;
    if (!has_guesser(scheduler))
        return true;
    bool page_ends = keeps_prefixes(scheduler) && end / PAGE_TOKENS > position / PAGE_TOKENS;
    bool due = page_ends || end >= drafting->done + unsettled_limit(scheduler);
    if (!guesser_hears(scheduler))
        return !due || advance_to(scheduler, sequence, end);
    if (position != heard_end(scheduler, sequence)) {
        buffer_truncate(&drafting->states, 0);
        drafting->done = position;
    }
    /* The state before the last token stays, since the next guess comes of it. */
    return buffer_append(&drafting->states, states, (end - position) * state_bytes(scheduler)) &&
           (!due || advance_to(scheduler, sequence, smaller(end, larger(sequence->tokens.count, 2) - 2)));
}

/* Whether the prediction layer has the model's own state for its next guess. */
static bool has_state(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->drafting.states.size && heard_end(scheduler, sequence) + 1 == guessed_end(sequence);
}

bool drafter_ready(struct scheduler *scheduler, struct sequence *sequence)
{
    size_t end = guessed_end(sequence);
    if (guesser_hears(scheduler))
        return has_state(scheduler, sequence) || sequence->drafting.linked == end;
    return sequence->drafting.done < end && (!scheduler->leader->guesser_cost.recurrent ||
                                             sequence_lay_trail(scheduler, sequence, end) == end);
}

/* Adds the run whose last row gives the next guess. */
static bool add_guessing(struct scheduler *scheduler, struct step *step, struct sequence *sequence)
{
    size_t end = guessed_end(sequence) - guesser_hears(scheduler);
    if (!sequence_cover(scheduler, sequence, guessed_end(sequence)))
        return false;
    if (!guesser_hears(scheduler) || has_state(scheduler, sequence))
        return add_known(scheduler, step, sequence, end);
    add_run(scheduler, step, sequence, sequence_run(scheduler, sequence, end - 1, end));
    return add_input(scheduler, sequence->drafting.link.data, 1, 1);
}

/* Samples a token after each run, as the sequence's own sampling would. */
static bool sample_guesses(struct scheduler *scheduler, const struct step *step, struct sample *samples)
{
    static const struct sampling greedy = {0};
    const struct worker *stage = &scheduler->leader->stage;
    struct runner *head = stage->runners[PART_GUESS_HEAD];
    struct sample_request requests[HEAD_ROWS];
    for (size_t i = 0; i < step->run_count; i++) {
        const struct sequence *sequence = &scheduler->sequences[step->runs[i].slot];
        const struct sampling *sampling = sequence->guesses.allowance.sampling;
        requests[i] = (struct sample_request){i,
                                              stage->model->decoder.vocabulary,
                                              sampling ? sampling : &greedy,
                                              sequence->tokens.ids,
                                              guessed_end(sequence),
                                              .scored = true};
    }
    for (size_t first = 0, count; first < step->run_count; first += count) {
        count = step->run_count - first;
        if (!runner_sample(head, requests + first, &count) || !runner_wait(head))
            return false;
        memcpy(samples + first, program_samples(runner_program(head)), count * sizeof *samples);
    }
    return true;
}

/* Logits that are no numbers make a guess of the lowest grade. */
static struct draft_token guess_of(const struct sample *sample)
{
    float probability = sample->status == SAMPLE_OK ? expf(sample->scores[0].value) : 0;
    return (struct draft_token){sample->token, .grade = grade_of_probability(probability)};
}

static bool guess_from(struct scheduler *scheduler, const struct step *step)
{
    struct buffer *lasts = &scheduler->workbench.input;
    size_t bytes = state_bytes(scheduler);
    const char *states = (const char *)compute(scheduler, step);
    if (!states)
        return false;
    buffer_truncate(lasts, 0);
    for (size_t i = 0, rows = 0; i < step->run_count; i++) {
        rows += step->runs[i].count;
        if (!buffer_append(lasts, states + (rows - 1) * bytes, bytes))
            return false;
    }
    struct sample samples[HEAD_ROWS];
    engage(scheduler);
    bool ok = leader_head(scheduler->leader, PART_GUESS_HEAD, (const float *)lasts->data, NULL,
                          step->run_count, false) &&
              sample_guesses(scheduler, step, samples);
    disengage(scheduler, ok);
    for (size_t i = 0; ok && i < step->run_count; i++) {
        struct sequence *sequence = &scheduler->sequences[step->runs[i].slot];
        struct drafting *drafting = &sequence->drafting;
        buffer_truncate(&drafting->link, 0);
        ok = buffer_append(&drafting->link, lasts->data + i * bytes, bytes) &&
             sequence_add_guess(sequence, guess_of(&samples[i]));
        drafting->linked = guessed_end(sequence);
    }
    return ok;
}

/* Catching up is no cost of a round: it would have to be done anyway. */
bool drafter_guess(struct scheduler *scheduler, struct sequence *const *sequences, size_t count)
{
    size_t most = scheduler->leader->stage.capacity.rows, rows = 0;
    double start = clock_now();
    for (size_t i = 0; i < count;) {
        struct step step = empty_step(scheduler);
        do {
            if (!add_guessing(scheduler, &step, sequences[i++]))
                return false;
        } while (i < count && step.run_count < HEAD_ROWS &&
                 step.rows + guessed_end(sequences[i]) - sequences[i]->drafting.done <= most);
        if (!guess_from(scheduler, &step))
            return false;
        rows += step.rows;
    }
    if (count && rows <= 2 * count)
        odds_note_round(&scheduler->odds, clock_now() - start);
    return true;
}
