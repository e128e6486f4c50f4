#include "engine/admission.h"

/* What is left to give out. Prefills are counted for the requests' first choices, and for all. */
struct admission {
    struct admission_limits left;
    size_t first_prefills, prefills;
    bool complete;
};

static size_t first_unfinished(const struct yoke_request *request, size_t index)
{
    while (index < params_choices(&request->params) && request->choices[index].finished)
        index++;
    return index;
}

static void reset_request(struct admission *admission, struct yoke_request *request)
{
    request->next_choice = first_unfinished(request, 0);
    request->stalled = false;
    for (size_t index = request->next_choice; index < params_choices(&request->params); index++) {
        struct choice *choice = &request->choices[index];
        bool prefills = choice->sequence && !choice->prompted;
        admission->first_prefills += prefills && index == request->next_choice;
        admission->prefills += prefills;
        choice->admitted = false;
    }
}

/* A request's further choices never keep another request from its prefill. */
static bool may_start(const struct admission *admission, const struct choice *choice, bool first)
{
    size_t prefills = choice->prompted ? 0 : first ? admission->first_prefills : admission->prefills;
    return prefills < admission->left.prefills;
}

static bool admit(struct admission *admission, struct choice *choice, bool first)
{
    struct admission_limits *left = &admission->left;
    if (!choice_fit(choice, left->context)) {
        request_fail(choice->request, YOKE_UNAVAILABLE, NO_KV_MEMORY_LEFT);
        return false;
    }
    size_t pages = divide_up(choice_kv_tokens(choice), PAGE_TOKENS);
    if (!left->sequences || pages > left->pages ||
        (!choice->sequence && !may_start(admission, choice, first)))
        return admission->complete = false;
    if (!choice->sequence && (choice->request->stalled || !choice_prepare(choice)))
        return false;
    left->sequences--;
    left->pages -= pages;
    bool prefills = !choice->sequence && !choice->prompted;
    admission->first_prefills += prefills && first;
    admission->prefills += prefills;
    return true;
}

/* Each round takes one more choice from every request. */
bool admission_decide(struct yoke_request *requests, struct admission_limits limits)
{
    struct admission admission = {limits, .complete = true};
    for (struct yoke_request *request = requests; request; request = request->next)
        reset_request(&admission, request);
    for (bool first = true, more = true; more; first = false) {
        more = false;
        for (struct yoke_request *request = requests; request; request = request->next) {
            if (request->over || request->next_choice == params_choices(&request->params))
                continue;
            struct choice *choice = &request->choices[request->next_choice];
            request->next_choice = first_unfinished(request, request->next_choice + 1);
            choice->admitted = admit(&admission, choice, first);
            request->stalled |= !choice->admitted;
            more = true;
        }
    }
    return admission.complete;
}
