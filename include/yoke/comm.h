/* Messages and collectives between the processes of a job, over shared memory, RDMA, TCP or MPI. It needs
 * nothing else of yoke. Start the job with `yoke launch`, `mlx.launch`, `mpirun` or `srun`.
 *
 * Every rank of a group makes the same collective calls in the same order. One thread at a time may use a
 * group, and different groups may be in use at once. Each call that waits fails at the group's timeout, or as
 * soon as a peer that it waits for is gone, and yoke_error then names that peer by its rank in the job. After
 * a collective has failed, the group can only be left. */
#ifndef YOKE_COMM_H
#define YOKE_COMM_H

#include "yoke/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct yoke_group yoke_group;

typedef enum yoke_type {
    YOKE_F16,
    YOKE_BF16,
    YOKE_F32,
    YOKE_F64,
    YOKE_I8,
    YOKE_I16,
    YOKE_I32,
    YOKE_I64,
    YOKE_U8,
    YOKE_U16,
    YOKE_U32,
    YOKE_U64,
} yoke_type;

/* Connects to the job's other ranks, which wait a minute for this call. Without a launcher it gives a group
 * of one. `backend` is "auto", "shm", "ring", "jaccl", "jaccl-ring" or "mpi"; NULL takes the launcher's. */
YOKE_API yoke_group *yoke_group_join(const char *backend);

/* A collective. The ranks that give the same `color` form a new group, ordered by `key` and then by rank. */
YOKE_API yoke_group *yoke_group_split(yoke_group *group, int color, int key);

/* Frees a group. The last of a job's groups first delivers what is queued, for at most 10 s. Takes NULL too,
 * and leaves yoke_error as it is. Groups may be left in any order. */
YOKE_API void yoke_group_leave(yoke_group *group);

YOKE_API int yoke_group_rank(const yoke_group *group);
YOKE_API int yoke_group_size(const yoke_group *group);

/* How long each later call may take: 600 s at first, and in a new sub-group as in its parent. */
YOKE_API void yoke_group_set_timeout(yoke_group *group, double seconds);

/* For people: how this rank reaches a peer at present. Each link that failed, and each cable that is down,
 * follows a semicolon. Any thread may call it, and the text stays as it is until the group is left. */
YOKE_API const char *yoke_group_link(const yoke_group *group, int peer);

/* Messages between two ranks arrive in order. Sending does not wait for the peer, and `data` is free on
 * return. A message has at most 1 GiB. Receiving fails, and drops the next message, if that has another size.
 */
YOKE_API bool yoke_group_send(yoke_group *group, const void *data, size_t size, int peer);
YOKE_API bool yoke_group_receive(yoke_group *group, void *data, size_t size, int peer);

/* These combine `count` items of every rank; `out` may be `in`. A sum is ((rank 0 + rank 1) + rank 2) + ...,
 * rounded to the type at each step, so its bits are the same on every rank, link and topology. Integers wrap
 * around, and a NaN wins a maximum or minimum. */
YOKE_API bool yoke_group_all_sum(yoke_group *group, const void *in, void *out, size_t count, yoke_type type);
YOKE_API bool yoke_group_all_max(yoke_group *group, const void *in, void *out, size_t count, yoke_type type);
YOKE_API bool yoke_group_all_min(yoke_group *group, const void *in, void *out, size_t count, yoke_type type);

/* `in` has `count` items for each rank in turn, and `out` gets the sums of those for this rank. It may be
 * `in`, or this rank's place there. */
YOKE_API bool yoke_group_sum_scatter(yoke_group *group, const void *in, void *out, size_t count,
                                     yoke_type type);

/* `out` gets `size` bytes from each rank in turn. `in` may be this rank's place in `out`. */
YOKE_API bool yoke_group_all_gather(yoke_group *group, const void *in, void *out, size_t size);

YOKE_API bool yoke_group_broadcast(yoke_group *group, void *data, size_t size, int root);
YOKE_API bool yoke_group_barrier(yoke_group *group);

#ifdef __cplusplus
}
#endif

#endif
