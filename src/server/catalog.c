#include "server/catalog.h"

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/memory.h"
#include "base/memory_tracker.h"
#include "base/system.h"

#define SHUTTING_DOWN "the server is shutting down"

bool catalog_open(struct catalog *catalog)
{
    catalog->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    catalog->changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    catalog->wakeup[0] = catalog->wakeup[1] = -1;
    return descriptor_pipe(catalog->wakeup) && fcntl(catalog->wakeup[0], F_SETFL, O_NONBLOCK) == 0 &&
           fcntl(catalog->wakeup[1], F_SETFL, O_NONBLOCK) == 0;
}

void catalog_free(struct catalog *catalog)
{
    for (size_t i = 0; i < catalog->count; i++)
        free(catalog->entries[i].status);
    descriptor_close(&catalog->wakeup[0]);
    descriptor_close(&catalog->wakeup[1]);
    pthread_cond_destroy(&catalog->changed);
    pthread_mutex_destroy(&catalog->lock);
}

/* It scales the model's need by what fills the memory for the fullest set that it can be loaded with. */
size_t catalog_allowance(const struct catalog *catalog, size_t model)
{
    size_t own = catalog->entries[model].parts, fullest = MEMORY_PARTS;
    bool reachable[MEMORY_PARTS + 1] = {false};
    reachable[own] = true;
    for (size_t other = 0; other < catalog->count; other++) {
        size_t parts = catalog->entries[other].parts;
        for (size_t sum = MEMORY_PARTS; other != model && sum >= own + parts; sum--)
            reachable[sum] |= reachable[sum - parts];
    }
    while (!reachable[fullest])
        fullest--;
    return own * MEMORY_PARTS / fullest;
}

static bool takes_users(const struct catalog_entry *entry)
{
    return entry->state == MODEL_LOADED && !entry->evicted && !entry->dismissed;
}

static void refuse(struct catalog_ticket *ticket)
{
    ticket->state = TICKET_REFUSED;
    ticket->refusal = error_save();
}

/* Grants what can be, and drops from the queue all that no longer waits. */
static void settle_queue(struct catalog *catalog, double now)
{
    for (struct catalog_ticket **link = &catalog->waiting, *ticket; (ticket = *link);) {
        struct catalog_entry *entry = &catalog->entries[ticket->model];
        if (ticket->state == TICKET_WAITING && takes_users(entry)) {
            ticket->state = TICKET_GRANTED;
            ticket->port = entry->port;
            entry->users++;
            entry->acquired_at = now;
            entry->keep_alive = isnan(ticket->keep_alive) ? entry->idle_seconds : ticket->keep_alive;
        }
        if (ticket->state == TICKET_WAITING)
            link = &ticket->next;
        else
            *link = ticket->next;
    }
    pthread_cond_broadcast(&catalog->changed);
}

/* A full pipe wakes the owner as well. */
static void unlock_and_wake_owner(struct catalog *catalog)
{
    pthread_mutex_unlock(&catalog->lock);
    while (write(catalog->wakeup[1], "", 1) < 0 && errno == EINTR)
        continue;
}

bool catalog_request(struct catalog *catalog, struct catalog_ticket *ticket, double now)
{
    pthread_mutex_lock(&catalog->lock);
    struct catalog_ticket **end = &catalog->waiting;
    size_t waiting = 0;
    for (; *end; end = &(*end)->next)
        waiting++;
    bool ok = (!catalog->closed || failure_as(YOKE_UNAVAILABLE, SHUTTING_DOWN)) &&
              (waiting < larger(catalog->max_queue, 1) || takes_users(&catalog->entries[ticket->model]) ||
               failure_as(YOKE_BUSY, "%zu requests wait for their models already", waiting));
    if (ok) {
        ticket->state = TICKET_WAITING;
        *end = ticket;
        settle_queue(catalog, now);
    }
    unlock_and_wake_owner(catalog);
    return ok;
}

bool catalog_await(struct catalog *catalog, struct catalog_ticket *ticket, double deadline, bool *granted)
{
    pthread_mutex_lock(&catalog->lock);
    if (ticket->state == TICKET_WAITING)
        clock_await(&catalog->changed, &catalog->lock, deadline);
    bool refused = ticket->state == TICKET_REFUSED;
    *granted = ticket->state == TICKET_GRANTED;
    pthread_mutex_unlock(&catalog->lock);
    if (refused)
        error_restore(&ticket->refusal);
    return !refused;
}

void catalog_release(struct catalog *catalog, struct catalog_ticket *ticket, double now)
{
    pthread_mutex_lock(&catalog->lock);
    struct catalog_entry *entry = &catalog->entries[ticket->model];
    if (ticket->state == TICKET_GRANTED) {
        entry->users--;
        entry->expires_at = now + entry->keep_alive;
    }
    ticket->state = TICKET_NONE;
    settle_queue(catalog, now);
    unlock_and_wake_owner(catalog);
}

void catalog_dismiss(struct catalog *catalog, size_t model)
{
    pthread_mutex_lock(&catalog->lock);
    struct catalog_entry *entry = &catalog->entries[model];
    entry->dismissed = entry->state == MODEL_LOADING || entry->state == MODEL_LOADED;
    unlock_and_wake_owner(catalog);
}

void catalog_close(struct catalog *catalog)
{
    pthread_mutex_lock(&catalog->lock);
    catalog->closed = true;
    error_set(SHUTTING_DOWN);
    error_set_code(YOKE_UNAVAILABLE);
    for (struct catalog_ticket *ticket = catalog->waiting; ticket; ticket = ticket->next)
        refuse(ticket);
    settle_queue(catalog, 0);
    unlock_and_wake_owner(catalog);
}

bool catalog_is_closed(struct catalog *catalog)
{
    pthread_mutex_lock(&catalog->lock);
    bool closed = catalog->closed;
    pthread_mutex_unlock(&catalog->lock);
    return closed;
}

struct catalog_entry catalog_look(struct catalog *catalog, size_t model)
{
    pthread_mutex_lock(&catalog->lock);
    struct catalog_entry entry = catalog->entries[model];
    pthread_mutex_unlock(&catalog->lock);
    entry.status = NULL;
    return entry;
}

json_t *catalog_status(struct catalog *catalog, size_t model)
{
    pthread_mutex_lock(&catalog->lock);
    const char *text = catalog->entries[model].status;
    json_t *status = json_parse("a model's status", text, strlen(text));
    pthread_mutex_unlock(&catalog->lock);
    return status;
}

void catalog_note_status(struct catalog *catalog, size_t model, const json_t *status)
{
    struct memory_tracker *tracker = memory_tracker_enter(NULL);
    char *text = json_dumps(status, JSON_COMPACT);
    memory_tracker_enter(tracker);
    if (!text)
        return;
    pthread_mutex_lock(&catalog->lock);
    free(catalog->entries[model].status);
    catalog->entries[model].status = text;
    pthread_mutex_unlock(&catalog->lock);
}

/* Idle models go first, and then those that were used longest ago. An evicted one gets no more use, so it
 * stays the choice while its requests end. */
static struct catalog_entry *choose_victim(struct catalog *catalog)
{
    struct catalog_entry *best = NULL;
    for (struct catalog_entry *entry = catalog->entries; entry < catalog->entries + catalog->count; entry++)
        if (takes_users(entry) &&
            (!best ||
             (!entry->users != !best->users ? !entry->users : entry->acquired_at < best->acquired_at)))
            best = entry;
    return best;
}

/* Evicts no more than it takes. If even all are too few, others are still loading, and it tries again then.
 */
static void make_room(struct catalog *catalog, size_t needed)
{
    struct catalog_entry *victims[MOST_MODELS];
    size_t staying = 0, count = 0;
    for (const struct catalog_entry *entry = catalog->entries; entry < catalog->entries + catalog->count;
         entry++)
        staying +=
            takes_users(entry) || (entry->state == MODEL_LOADING && !entry->dismissed) ? entry->parts : 0;
    for (; staying + needed > MEMORY_PARTS && (victims[count] = choose_victim(catalog)); count++) {
        victims[count]->evicted = true;
        staying -= victims[count]->parts;
    }
    bool enough = staying + needed <= MEMORY_PARTS;
    while (count-- > 0) {
        if (enough && staying + victims[count]->parts + needed > MEMORY_PARTS)
            continue;
        victims[count]->evicted = false;
        staying += victims[count]->parts;
    }
}

/* Models load in the order of their oldest requests, so none waits for ever. Gives NULL if none is wanted. */
static struct catalog_entry *find_wanted(struct catalog *catalog)
{
    for (const struct catalog_ticket *ticket = catalog->waiting; ticket; ticket = ticket->next) {
        struct catalog_entry *entry = &catalog->entries[ticket->model];
        if (entry->state == MODEL_UNLOADED || entry->state == MODEL_UNLOADING || entry->dismissed)
            return entry;
    }
    return NULL;
}

static struct catalog_order decide(struct catalog *catalog, double now)
{
    struct catalog_entry *entries = catalog->entries, *wanted = find_wanted(catalog);
    size_t held = 0;
    for (size_t i = 0; i < catalog->count; i++) {
        held += entries[i].state == MODEL_UNLOADED ? 0 : entries[i].parts;
        entries[i].evicted = false;
    }
    if (wanted && wanted->state == MODEL_UNLOADED && held + wanted->parts <= MEMORY_PARTS) {
        wanted->state = MODEL_LOADING;
        return (struct catalog_order){CATALOG_LOAD, wanted - entries};
    }
    if (wanted)
        make_room(catalog, wanted->parts);
    settle_queue(catalog, now);
    for (size_t i = 0; i < catalog->count; i++) {
        struct catalog_entry *entry = &entries[i];
        if (entry->state == MODEL_LOADED && !entry->users &&
            (!takes_users(entry) || now >= entry->expires_at)) {
            entry->state = MODEL_UNLOADING;
            return (struct catalog_order){CATALOG_UNLOAD, i};
        }
    }
    return (struct catalog_order){CATALOG_NOTHING, 0};
}

struct catalog_order catalog_next_order(struct catalog *catalog, double now)
{
    while (read(catalog->wakeup[0], (char[64]){0}, 64) > 0)
        continue;
    pthread_mutex_lock(&catalog->lock);
    struct catalog_order order = decide(catalog, now);
    pthread_mutex_unlock(&catalog->lock);
    return order;
}

void catalog_loaded(struct catalog *catalog, size_t model, int port, double now)
{
    pthread_mutex_lock(&catalog->lock);
    struct catalog_entry *entry = &catalog->entries[model];
    entry->state = MODEL_LOADED;
    entry->port = port;
    entry->acquired_at = now;
    entry->expires_at = now + entry->idle_seconds;
    settle_queue(catalog, now);
    pthread_mutex_unlock(&catalog->lock);
}

void catalog_ended(struct catalog *catalog, size_t model, const char *cause)
{
    pthread_mutex_lock(&catalog->lock);
    struct catalog_entry *entry = &catalog->entries[model];
    error_set("%s cannot be loaded: %s", entry->name, cause);
    error_set_code(YOKE_UNAVAILABLE);
    for (struct catalog_ticket *ticket = catalog->waiting; ticket; ticket = ticket->next)
        if (ticket->model == model && entry->state == MODEL_LOADING)
            refuse(ticket);
    entry->state = MODEL_UNLOADED;
    entry->evicted = entry->dismissed = false;
    settle_queue(catalog, 0);
    pthread_mutex_unlock(&catalog->lock);
}
