#include "launch/job.h"

#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/system.h"
#include "launch/supervisor_server.h"

/* In seconds. */
enum {
    START_SECONDS = 30,  /* for all agents to get ready */
    AFTER_FAILURE = 1,   /* for the other ranks to end by themselves */
    AFTER_SIGNAL = 2,    /* likewise */
    AFTER_LEADER = 5,    /* likewise, after rank 0's success */
    FOR_LEADER = 5,      /* for rank 0 to explain a follower's error */
    UPDATE_SECONDS = 1,  /* between looks for new hosts */
    AFTER_DISMISSAL = 5, /* for agents to end their ranks */
};

/* Input is read ahead of the quickest rank by a window, and kept for the slowest up to a limit. */
enum { INPUT_WINDOW = 4 * CHANNEL_PIECE, MOST_UNREAD = 256 << 20 };

enum { LONGEST_LINE = 4096, MOST_NAMED = 4, JOB_ID_TEXT = 33, SIGNALLED = 128 };

struct supervisor {
    const struct job *job;
    int count;
    struct rank_handle members[GROUP_MOST_RANKS];
    struct buffer lines[GROUP_MOST_RANKS]; /* each follower's unfinished line */
    struct rendezvous rendezvous;
    struct supervisor_server supervisor_server;
    int failures[GROUP_MOST_RANKS], failure_count; /* ranks, in the order that we heard of them */

    char id[JOB_ID_TEXT];
    double update_time; /* when the hosts are next looked at */
    int signals, input;
    int signal; /* that ends the job */
    bool started, dismissed;
    char *trouble; /* an error of our own */
    double deadline;
};

static void end_within(struct supervisor *supervisor, double seconds)
{
    if (!supervisor->dismissed)
        supervisor->deadline = fmin(supervisor->deadline, clock_now() + (supervisor->started ? seconds : 0));
}

/* The ranks that get input and signals are those below this. */
static int audience(const struct supervisor *supervisor)
{
    return supervisor->job->led ? 1 : supervisor->count;
}

static void tell_audience(struct supervisor *supervisor, enum frame_kind kind, const char *data, size_t size)
{
    for (int rank = 0; rank < audience(supervisor); rank++) {
        struct rank_handle *member = &supervisor->members[rank];
        if (member->stage == STAGE_RUNNING) {
            channel_send(&member->channel, kind, data, size);
            member->unread += kind == ORDER_INPUT ? size : 0;
        }
    }
}

static void take_signal(struct supervisor *supervisor, int number)
{
    const char *passed = number == SIGINT ? "2" : "15";
    tell_audience(supervisor, ORDER_SIGNAL, passed, strlen(passed));
    if (number == SIGINT && supervisor->job->led && supervisor->members[0].stage == STAGE_RUNNING)
        return;
    end_within(supervisor, supervisor->signal ? 0 : AFTER_SIGNAL + supervisor->job->patience);
    supervisor->signal = number;
}

static bool wants_input(const struct supervisor *supervisor)
{
    /* Reading the terminal from the background would stop this process. */
    if (supervisor->input < 0 ||
        (tcgetpgrp(supervisor->input) > 0 && tcgetpgrp(supervisor->input) != getpgrp()))
        return false;
    size_t least = SIZE_MAX, most = 0;
    for (int rank = 0; rank < audience(supervisor); rank++) {
        const struct rank_handle *member = &supervisor->members[rank];
        if (member->stage == STAGE_RUNNING) {
            least = smaller(least, member->unread);
            most = larger(most, member->unread);
        }
    }
    return least < INPUT_WINDOW && most < MOST_UNREAD;
}

static void carry_input(struct supervisor *supervisor)
{
    struct buffer piece = {0};
    if (channel_read(&supervisor->input, &piece) || supervisor->input < 0)
        tell_audience(supervisor, ORDER_INPUT, piece.data, piece.size);
    buffer_free(&piece);
}

static void show(struct supervisor *supervisor, int descriptor, const struct buffer *text)
{
    if (!supervisor->trouble && !supervisor->job->show(descriptor, text->data, text->size)) {
        supervisor->trouble = format_text("%s", error_message());
        end_within(supervisor, 0);
    }
}

static void finish_line(struct supervisor *supervisor, int rank)
{
    struct buffer *line = &supervisor->lines[rank];
    if (line->size && buffer_append_text(line, "\n"))
        show(supervisor, STDERR_FILENO, line);
    buffer_truncate(line, 0);
}

/* What followers print is labelled line by line, so that it cannot be taken for their leader's words. */
static void show_labelled(struct supervisor *supervisor, int rank, const struct buffer *text)
{
    struct buffer *line = &supervisor->lines[rank];
    for (size_t i = 0; i < text->size; i++) {
        if (line->size == 0)
            buffer_print(line, "[rank %d on %s] ", supervisor->members[rank].rank,
                         supervisor->members[rank].host->name);
        if (text->data[i] != '\n')
            buffer_append(line, &text->data[i], 1);
        if (text->data[i] == '\n' || line->size >= LONGEST_LINE)
            finish_line(supervisor, rank);
    }
}

static void tell_loss(struct supervisor *supervisor, const struct rank_handle *member)
{
    struct buffer line = {0};
    if (buffer_print(&line, "yoke: %s\n", member->fate))
        show(supervisor, STDERR_FILENO, &line);
    buffer_free(&line);
}

/* A host that ssh reaches, and that is set up wrongly, will not get better. */
static bool can_start_without(const struct supervisor *supervisor, const struct rank_handle *member)
{
    return supervisor->job->waits_for_hosts && !supervisor->rendezvous.reserving && !member->host->local &&
           (member->host->paired || member->refused ||
            (!member->framed && member->agent.id && !member->advice));
}

static void start_leader_alone(struct supervisor *supervisor)
{
    rendezvous_free(&supervisor->rendezvous);
    rendezvous_make(&supervisor->rendezvous, supervisor->job, supervisor->members,
                    (bool[GROUP_MOST_RANKS]){true});
    supervisor->supervisor_server.restarts = true;
}

static void notice_end(struct supervisor *supervisor, struct rank_handle *member)
{
    int place = (int)(member - supervisor->members);
    member->noticed = true;
    finish_line(supervisor, place);
    if (member->dismissed)
        return;
    if (place == 0)
        supervisor_server_resign(&supervisor->supervisor_server,
                                 supervisor->job->installation && !supervisor->signal);
    if (place > 0 && !supervisor->supervisor_server.restarts && can_start_without(supervisor, member))
        start_leader_alone(supervisor);
    if (place > 0 && supervisor->supervisor_server.restarts) {
        if (rank_handle_crashed(member))
            tell_loss(supervisor, member);
        return;
    }
    if (supervisor->job->note)
        supervisor->job->note(member->fate);
    if (!member->ran || member->ending != 0) {
        supervisor->failures[supervisor->failure_count++] = place;
        /* A follower may only have seen its leader leave, which has yet to say why. */
        bool leader_may_know = supervisor->job->led && member->rank > 0 && rank_handle_explained(member);
        end_within(supervisor, leader_may_know ? FOR_LEADER : AFTER_FAILURE);
    } else if (supervisor->job->led && member->rank == 0) {
        end_within(supervisor, AFTER_LEADER);
    }
}

/* A follower that was lost just before the leader said that it restarts them no longer ends the job. */
static void take_wish(struct supervisor *supervisor, const struct buffer *wish)
{
    bool restarted = supervisor->supervisor_server.restarts;
    supervisor_server_hear(&supervisor->supervisor_server, wish);
    if (!restarted && supervisor->supervisor_server.restarts && !supervisor->signal && !supervisor->trouble &&
        !supervisor->dismissed) {
        supervisor->failure_count = 0;
        supervisor->deadline = INFINITY;
    }
}

static void tend(struct supervisor *supervisor, struct rank_handle *member)
{
    int place = (int)(member - supervisor->members);
    rank_handle_exchange(member);
    for (const struct frame *output; (output = rank_handle_next_output(member));) {
        if (output->kind == REPORT_WISH && place == 0)
            take_wish(supervisor, &output->body);
        else if (output->kind == REPORT_WISH)
            continue;
        else if (place < audience(supervisor))
            show(supervisor, output->kind == REPORT_STDOUT ? STDOUT_FILENO : STDERR_FILENO, &output->body);
        else
            show_labelled(supervisor, place, &output->body);
    }
    bool owes_answer = member->stage == STAGE_CALLED || member->stage == STAGE_RESERVING;
    if (owes_answer && clock_now() >= member->called + START_SECONDS)
        rank_handle_fail(member, "it did not answer within %d s", START_SECONDS);
    if (member->stage == STAGE_ENDED && !member->noticed)
        notice_end(supervisor, member);
}

/* Waits for news and acts on it. */
static void take_turn(struct supervisor *supervisor)
{
    struct pollfd watches[2 + GROUP_MOST_RANKS * MEMBER_WATCHES] = {
        {.fd = supervisor->signals, .events = POLLIN},
        {.fd = wants_input(supervisor) ? supervisor->input : -1, .events = POLLIN},
    };
    for (int rank = 0; rank < supervisor->count; rank++)
        rank_handle_watch(&supervisor->members[rank], watches + 2 + rank * MEMBER_WATCHES);
    descriptors_wait(watches, 2 + supervisor->count * MEMBER_WATCHES,
                     fmin(supervisor->deadline, supervisor_server_due(&supervisor->supervisor_server)));
    for (int number; (number = signals_next());)
        take_signal(supervisor, number);
    if (watches[1].revents)
        carry_input(supervisor);
    for (int rank = 0; rank < supervisor->count; rank++)
        tend(supervisor, &supervisor->members[rank]);
}

static bool any_agent_left(const struct supervisor *supervisor)
{
    for (int rank = 0; rank < supervisor->count; rank++)
        if (supervisor->members[rank].agent.id)
            return true;
    return false;
}

/* A session is named by the host, and not by the place, which may be another in the next run. */
static void add_members(struct supervisor *supervisor)
{
    const struct job *job = supervisor->job;
    for (; supervisor->count < job->hosts->count; supervisor->count++) {
        int place = supervisor->count, earlier = 0;
        const struct host *host = &job->hosts->items[place];
        struct rank_handle *member = &supervisor->members[place];
        *member = (struct rank_handle){
            .rank = place, .host = host, .agent = NO_PROCESS, .watched = job->led && place > 0};
        for (int other = 0; other < place; other++)
            earlier += strcmp(job->hosts->items[other].name, host->name) == 0;
        if (member->watched && host->paired) {
            snprintf(member->session, sizeof member->session, "%s.%d", supervisor->id, earlier);
            member->installed = job->installation;
        }
    }
}

/* Only a leader that restarts its followers can use another host. */
static void update_hosts(struct supervisor *supervisor)
{
    const struct supervisor_server *server = &supervisor->supervisor_server;
    if (!supervisor->job->update_hosts || !server->timeout || !server->restarts ||
        clock_now() < supervisor->update_time)
        return;
    supervisor->update_time = clock_now() + UPDATE_SECONDS;
    supervisor->job->update_hosts(supervisor->job->hosts);
    add_members(supervisor);
}

static bool name_job(struct supervisor *supervisor)
{
    uint8_t random[JOB_ID_TEXT / 2];
    if (sodium_init() < 0)
        return failure("cannot start libsodium");
    randombytes_buf(random, sizeof random);
    sodium_bin2hex(supervisor->id, sizeof supervisor->id, random, sizeof random);
    if (supervisor->job->installation)
        snprintf(supervisor->id, sizeof supervisor->id, "%s", supervisor->job->installation);
    return true;
}

static void supervise(struct supervisor *supervisor)
{
    do {
        if (!supervisor->started) {
            start_calling(supervisor->job, supervisor->members);
            supervisor->started = start_advance(&supervisor->rendezvous);
        }
        update_hosts(supervisor);
        supervisor_server_act(&supervisor->supervisor_server);
        take_turn(supervisor);
    } while (any_agent_left(supervisor) && clock_now() < supervisor->deadline);

    for (int rank = 0; rank < supervisor->count; rank++)
        rank_handle_dismiss(&supervisor->members[rank]);
    supervisor->dismissed = true;
    supervisor->deadline = clock_now() + AFTER_DISMISSAL;
    while (any_agent_left(supervisor) && clock_now() < supervisor->deadline)
        take_turn(supervisor);
}

/* One failure soon brings on others, and their reports race, so the first few are all named. */
static bool judge(const struct supervisor *supervisor, int *status)
{
    const struct rank_handle *leader = &supervisor->members[0];
    bool leader_decides = supervisor->job->led && leader->ran && !leader->dismissed;
    bool interrupted = leader_decides && (leader->ending == -SIGINT || leader->ending == SIGNALLED + SIGINT);
    int signal = interrupted ? SIGINT : supervisor->signal;
    if (signal) {
        *status = leader_decides && leader->ending == 0 ? EXIT_SUCCESS : SIGNALLED + signal;
        return true;
    }
    if (supervisor->trouble)
        return failure("%s", supervisor->trouble);
    bool leader_explained = leader_decides && rank_handle_explained(leader);
    int named = 0;
    for (int i = 0; i < supervisor->failure_count && named < MOST_NAMED; i++) {
        const struct rank_handle *member = &supervisor->members[supervisor->failures[i]];
        if ((leader_explained && rank_handle_explained(member)) || (named && member->never_started))
            continue;
        error_set("%s%s%s%s%s", named ? error_message() : "", named ? "; " : "", member->fate,
                  member->advice ? "\n" : "", member->advice ? member->advice : "");
        named++;
    }
    *status = leader_explained ? leader->ending : EXIT_SUCCESS;
    return named == 0;
}

bool job_run(const struct job *job, int *status)
{
    struct supervisor *supervisor = allocate(1, sizeof *supervisor);
    if (!supervisor || (supervisor->signals = signals_catch()) < 0) {
        free(supervisor);
        return false;
    }
    supervisor->job = job;
    supervisor->deadline = INFINITY;
    supervisor->input = -1;
    bool attached = job->led && job->hosts->items[0].local;
    if (!attached && !job->inner && (supervisor->input = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 3)) < 0)
        supervisor->input = open("/dev/null", O_RDONLY | O_CLOEXEC);
    supervisor->supervisor_server = (struct supervisor_server){.job = job, .members = supervisor->members};
    bool ok = name_job(supervisor);
    if (ok) {
        add_members(supervisor);
        rendezvous_make(&supervisor->rendezvous, job, supervisor->members, NULL);
        supervise(supervisor);
    }
    ok = ok && judge(supervisor, status);

    for (int rank = 0; rank < supervisor->count; rank++) {
        rank_handle_free(&supervisor->members[rank]);
        buffer_free(&supervisor->lines[rank]);
    }
    rendezvous_free(&supervisor->rendezvous);
    supervisor_server_free(&supervisor->supervisor_server);
    descriptor_close(&supervisor->input);
    free(supervisor->trouble);
    free(supervisor);
    signals_release();
    return ok;
}
