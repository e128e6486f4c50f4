/* A message travels in pieces, so that copying overlaps with sending, and a wait sees that data is moving. */
#include "comm/mpi.h"

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/system.h"
#include "comm/mpi/library.h"
#include "comm/mpi/runtime.h"

enum { PIECE_BYTES = 1 << 20, NAME_BYTES = LONGEST_HOST_NAME + 1 };

/* Enough for MPI to end in order if the other ranks have given up too. */
static const double FORSAKEN_SECONDS = 0.5;

enum tag { TAG_MORE, TAG_LAST, TAG_GOODBYE };

struct mpi_fragment {
    struct mpi_fragment *next;
    void *request;
    size_t size;
    char data[];
};

/* MPI's lock guards it. MPI holds on to its buffers, so once closed it is the runtime's thread that frees it.
 */
struct mpi_link {
    struct link link;
    struct mpi_chore chore;
    void *group;
    int peer;

    struct mpi_fragment *first, *last; /* being sent */
    size_t waiting;

    struct buffer incoming;
    void *request; /* for the piece that is arriving, or NULL */
    enum tag tag;  /* of that piece */
    bool whole;    /* `incoming` is a message */

    bool late, closed, departed;
    char error[ERROR_CAPACITY / 4]; /* empty unless MPI has failed */
};

static bool check(struct mpi_link *link, bool ok)
{
    if (!ok && !*link->error)
        snprintf(link->error, sizeof link->error, "%s", error_message());
    return ok;
}

static bool usable(const struct mpi_link *link)
{
    return *link->error ? failure("%s", link->error) : !link->departed || failure("it left the job");
}

/* These two return whether anything moved. */
static bool push(struct mpi_link *link)
{
    bool moved = false;
    for (int done; link->first && !*link->error; moved = true) {
        struct mpi_fragment *piece = link->first;
        if (!check(link, mpi_succeeded(mpi.Test(&piece->request, &done, NULL))) || !done)
            break;
        link->first = piece->next;
        link->waiting -= piece->size;
        free(piece);
    }
    return moved;
}

static bool begin_piece(struct mpi_link *link)
{
    int found = 0, size = 0;
    struct mpi_status status;
    if (!mpi_succeeded(mpi.Iprobe(link->peer, MPI_ANY_TAG, link->group, &found, &status)))
        return false;
    if (!found)
        return true;
    link->tag = status.tag;
    void *place =
        mpi_succeeded(mpi.Get_count(&status, mpi.byte, &size)) ? buffer_extend(&link->incoming, size) : NULL;
    return place && mpi_succeeded(mpi.Irecv(place, size, mpi.byte, link->peer, status.tag, link->group,
                                            &link->request));
}

static bool pull(struct mpi_link *link)
{
    int done = 0;
    if (link->whole || link->departed || *link->error || !check(link, link->request || begin_piece(link)) ||
        !link->request || !check(link, mpi_succeeded(mpi.Test(&link->request, &done, NULL))) || !done)
        return false;
    link->request = NULL;
    link->whole = link->tag == TAG_LAST;
    link->departed = link->tag == TAG_GOODBYE;
    return true;
}

static bool discard(struct mpi_link *link)
{
    if (!link->request)
        buffer_truncate(&link->incoming, 0);
    link->whole = false;
    return pull(link);
}

/* A closed link reads on until the peer's goodbye, or else the peer's sends could never complete. */
static enum chore_state step(struct mpi_chore *chore)
{
    struct mpi_link *link = (struct mpi_link *)((char *)chore - offsetof(struct mpi_link, chore));
    bool moved = push(link);
    if (*link->error)
        return CHORE_DONE;
    if (link->closed && discard(link))
        return CHORE_MOVED;
    if (link->first || (link->closed && !link->departed))
        return moved ? CHORE_MOVED : CHORE_WAITING;
    if (link->closed) {
        buffer_free(&link->incoming);
        free(link);
    }
    return CHORE_DONE;
}

static bool send_piece(struct mpi_link *link, const struct iovec *parts, int count, enum tag tag)
{
    size_t size = parts_size(parts, count);
    struct mpi_fragment *piece = malloc(sizeof *piece + size);
    if (!piece)
        return failure("out of memory");
    *piece = (struct mpi_fragment){.size = size};
    parts_copy(piece->data, parts, count);
    *(link->first ? &link->last->next : &link->first) = piece;
    link->last = piece;
    link->waiting += size;
    return mpi_succeeded(
        mpi.Isend(piece->data, (int)size, mpi.byte, link->peer, tag, link->group, &piece->request));
}

static bool mpi_send(struct link *base, const struct iovec *parts, int count)
{
    struct mpi_link *link = (struct mpi_link *)base;
    size_t size = parts_size(parts, count);
    if (!mpi_lock())
        return false;
    bool ok = usable(link) && link_has_room(link->waiting, size);
    for (size_t sent = 0; ok && (sent == 0 || sent < size); sent += PIECE_BYTES) {
        struct iovec slice[LINK_MOST_PARTS];
        int slices = parts_slice(parts, count, sent, PIECE_BYTES, slice);
        ok = check(link, send_piece(link, slice, slices, sent + PIECE_BYTES < size ? TAG_MORE : TAG_LAST));
        push(link);
    }
    if (link->first)
        mpi_assign(&link->chore);
    mpi_unlock();
    return ok;
}

static enum arrival mpi_receive(struct link *base, struct buffer *message, double deadline)
{
    struct mpi_link *link = (struct mpi_link *)base;
    if (!mpi_lock())
        return LOST;
    for (double quiet_since = clock_now(); !link->whole && usable(link);) {
        if (pull(link))
            quiet_since = clock_now();
        else if (clock_now() >= deadline)
            break;
        else if (!mpi_nap(quiet_since))
            return LOST;
    }
    enum arrival arrival = link->whole ? ARRIVED : usable(link) ? LATE : LOST;
    link->late = arrival == LATE;
    if (arrival == ARRIVED) {
        link_hand_over(&link->incoming, message);
        link->whole = false;
    }
    mpi_unlock();
    return arrival;
}

static bool mpi_settle(struct link *base)
{
    struct mpi_link *link = (struct mpi_link *)base;
    if (!mpi_lock())
        return true;
    for (int turn = 0; turn < 64 && discard(link);)
        turn++;
    push(link);
    bool done = !link->first || link->departed || *link->error;
    mpi_unlock();
    return done;
}

/* A peer is in doubt while its link is open, and stays so if it was not answering. */
static void mpi_close(struct link *base)
{
    struct mpi_link *link = (struct mpi_link *)base;
    if (!mpi_lock())
        return;
    if (link->departed || !(link->late || link->first || *link->error))
        mpi_doubt(-1);
    link->closed = true;
    if (!*link->error && check(link, send_piece(link, NULL, 0, TAG_GOODBYE)))
        mpi_assign(&link->chore);
    mpi_unlock();
}

void mpi_forsake(void)
{
    if (!mpi_lock())
        return;
    mpi_doubt(1);
    mpi_limit_doubt(FORSAKEN_SECONDS);
    mpi_unlock();
}

/* The size that the launcher announces, or 0. */
static long announced_size(void)
{
    static const char *const variables[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
    const char *text = NULL;
    for (size_t i = 0; i < COUNT_OF(variables) && !text; i++)
        text = getenv(variables[i]);
    return text ? strtol(text, NULL, 10) : 0;
}

bool mpi_launched(void)
{
    return announced_size() > 1;
}

/* Waits for a collective, if the call that began it succeeded. It takes the lock as it needs it. */
static bool await(bool begun, void **request, double deadline)
{
    for (double start = clock_now(); begun && mpi_lock();) {
        int done = 0;
        bool ok = mpi_succeeded(mpi.Test(request, &done, NULL)) &&
                  (done || clock_now() < deadline || failure("not every rank has joined in time"));
        if (ok && !done && !mpi_nap(start))
            return false;
        mpi_unlock();
        if (!ok || done)
            return ok;
    }
    return false;
}

/* MPI may write here even after we have given up, so after a failure it is not freed. Nor is the communicator
 * ever, since a later one could get its number, and with that a straggling goodbye. */
struct mpi_rendezvous {
    void *group, *request;
    char ours[NAME_BYTES], names[GROUP_MOST_RANKS][NAME_BYTES];
};

static bool begin_copy(struct job_env *job_env, struct mpi_rendezvous *meeting)
{
    if (!mpi_lock())
        return false;
    int size = 0;
    bool ok = mpi_succeeded(mpi.Comm_size(mpi.world, &size)) &&
              (size == announced_size() ||
               failure("%ld ranks were started, but Open MPI sees %d; use its own mpirun, or srun --mpi=pmix",
                       announced_size(), size)) &&
              (size <= GROUP_MOST_RANKS || failure("a job can have at most %d ranks", GROUP_MOST_RANKS)) &&
              mpi_succeeded(mpi.Comm_rank(mpi.world, &job_env->rank)) &&
              mpi_succeeded(mpi.Comm_idup(mpi.world, &meeting->group, &meeting->request));
    job_env->size = ok ? size : job_env->size;
    mpi_doubt(1);
    mpi_limit_doubt(job_env->timeout);
    mpi_unlock();
    return ok;
}

static bool begin_names(struct mpi_rendezvous *meeting)
{
    if (!mpi_lock())
        return false;
    bool ok = mpi_succeeded(mpi.Comm_set_errhandler(meeting->group, mpi.errors_return)) &&
              mpi_succeeded(mpi.Get_processor_name(meeting->ours, &(int){0})) &&
              mpi_succeeded(mpi.Iallgather(meeting->ours, NAME_BYTES, mpi.byte, meeting->names, NAME_BYTES,
                                           mpi.byte, meeting->group, &meeting->request));
    mpi_unlock();
    return ok;
}

static struct link *make_link(void *group, int peer)
{
    struct mpi_link *link = allocate(1, sizeof *link);
    if (!link)
        return NULL;
    link->link =
        (struct link){.send = mpi_send, .receive = mpi_receive, .settle = mpi_settle, .close = mpi_close};
    link->chore.step = step;
    link->group = group;
    link->peer = peer;
    return &link->link;
}

/* Open MPI would abort the process. */
static bool check_launcher(void)
{
    return getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_SIZE") ||
           failure("srun gave its tasks no way to find each other; use srun --mpi=pmix");
}

bool mpi_join(struct job_env *job_env, struct link **links, double deadline)
{
    struct mpi_rendezvous *meeting =
        check_launcher() && mpi_start(deadline) ? allocate(1, sizeof *meeting) : NULL;
    if (!meeting || !await(begin_copy(job_env, meeting), &meeting->request, deadline) ||
        !await(begin_names(meeting), &meeting->request, deadline) || !mpi_lock())
        return failure_within("cannot join through MPI");
    bool ok = true;
    for (int rank = 0; rank < job_env->size; rank++) {
        snprintf(job_env->ranks[rank].host, NAME_BYTES, "%s", meeting->names[rank]);
        if (rank != job_env->rank && !(links[rank] = make_link(meeting->group, rank)))
            ok = false;
        mpi_doubt(rank != job_env->rank);
    }
    mpi_doubt(-1);
    mpi_unlock();
    free(meeting);
    return ok;
}
