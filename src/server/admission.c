#include "server/admission.h"

/* What is left to give out. Prefills are counted for the tasks' first choices, and for all. */
struct admission {
    struct admission_limits left;
    size_t first_prefills, prefills;
    bool complete;
};

static size_t first_unfinished(const struct yoke_request *task, size_t choice)
{
    while (choice < order_choices(&task->order) && task->seats[choice].finished)
        choice++;
    return choice;
}

static void reset_task(struct admission *admission, struct yoke_request *task)
{
    task->next_choice = first_unfinished(task, 0);
    task->stalled = false;
    for (size_t choice = task->next_choice; choice < order_choices(&task->order); choice++) {
        struct choice *seat = &task->seats[choice];
        bool prefills = seat->sequence && !seat->prompted;
        admission->first_prefills += prefills && choice == task->next_choice;
        admission->prefills += prefills;
        seat->admitted = false;
    }
}

/* A task's further choices never keep another task from its prefill. */
static bool may_start(const struct admission *admission, const struct choice *seat, bool first)
{
    size_t prefills = seat->prompted ? 0 : first ? admission->first_prefills : admission->prefills;
    return prefills < admission->left.prefills;
}

static bool admit(struct admission *admission, struct choice *seat, bool first)
{
    struct admission_limits *left = &admission->left;
    if (!seat_fit(seat, left->context)) {
        task_fail(seat->task, 503, NO_ROOM_LEFT);
        return false;
    }
    size_t pages = divide_up(seat_reach(seat), PAGE_TOKENS);
    if (!left->sequences || pages > left->pages || (!seat->sequence && !may_start(admission, seat, first)))
        return admission->complete = false;
    if (!seat->sequence && (seat->task->stalled || !seat_prepare(seat)))
        return false;
    left->sequences--;
    left->pages -= pages;
    bool prefills = !seat->sequence && !seat->prompted;
    admission->first_prefills += prefills && first;
    admission->prefills += prefills;
    return true;
}

/* Each round takes one more choice from every task. */
bool admission_decide(struct yoke_request *tasks, struct admission_limits limits)
{
    struct admission admission = {limits, .complete = true};
    for (struct yoke_request *task = tasks; task; task = task->next)
        reset_task(&admission, task);
    for (bool first = true, more = true; more; first = false) {
        more = false;
        for (struct yoke_request *task = tasks; task; task = task->next) {
            if (task->over || task->next_choice == order_choices(&task->order))
                continue;
            struct choice *seat = &task->seats[task->next_choice];
            task->next_choice = first_unfinished(task, task->next_choice + 1);
            seat->admitted = admit(&admission, seat, first);
            task->stalled |= !seat->admitted;
            more = true;
        }
    }
    return admission.complete;
}
