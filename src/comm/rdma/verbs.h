/* libibverbs, or Apple's librdma, loaded when first needed. Its header must have been there for the build,
 * which then defines YOKE_VERBS. Posting and polling are that header's inline functions, and need no table.
 */
#pragma once

#include <stdbool.h>

#define VERBS_LIBRARY_VARIABLE "YOKE_VERBS_LIBRARY" /* a path to load in place of the system's */
#define VERBS_UNBUILT "this yoke was built without RDMA, for lack of infiniband/verbs.h"

enum device_search { DEVICE_FOUND, DEVICE_UNKNOWN, DEVICES_ABSENT /* this host has no RDMA at all */ };

/* Unless the device is found, the thread's error says what there is and what to do. */
enum device_search verbs_find(const char *name);

#ifdef YOKE_VERBS
#include <infiniband/verbs.h>

/* Each is the library's ibv_NAME. */
extern struct verbs {
    struct ibv_device **(*get_device_list)(int *count);
    void (*free_device_list)(struct ibv_device **list);
    const char *(*get_device_name)(struct ibv_device *device);
    struct ibv_context *(*open_device)(struct ibv_device *device);
    int (*close_device)(struct ibv_context *context);
    int (*query_device)(struct ibv_context *context, struct ibv_device_attr *attributes);
    int (*query_port)(struct ibv_context *context, uint8_t port, struct ibv_port_attr *state);
    int (*query_gid)(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid);
    struct ibv_pd *(*alloc_pd)(struct ibv_context *context);
    int (*dealloc_pd)(struct ibv_pd *domain);
    struct ibv_mr *(*reg_mr)(struct ibv_pd *domain, void *data, size_t size, int access);
    int (*dereg_mr)(struct ibv_mr *region);
    struct ibv_cq *(*create_cq)(struct ibv_context *context, int depth, void *owner,
                                struct ibv_comp_channel *channel, int vector);
    int (*destroy_cq)(struct ibv_cq *queue);
    struct ibv_qp *(*create_qp)(struct ibv_pd *domain, struct ibv_qp_init_attr *wishes);
    int (*query_qp)(struct ibv_qp *pair, struct ibv_qp_attr *state, int mask, struct ibv_qp_init_attr *grant);
    int (*modify_qp)(struct ibv_qp *pair, struct ibv_qp_attr *state, int mask);
    int (*destroy_qp)(struct ibv_qp *pair);

    /* Completion events. No source says that Apple's driver has them, so all four may be NULL. */
    struct ibv_comp_channel *(*create_comp_channel)(struct ibv_context *context);
    int (*destroy_comp_channel)(struct ibv_comp_channel *channel);
    int (*get_cq_event)(struct ibv_comp_channel *channel, struct ibv_cq **queue, void **owner);
    void (*ack_cq_events)(struct ibv_cq *queue, unsigned count);
} verbs;

/* After either has succeeded once, the table above is filled. */
bool verbs_load(void);
struct ibv_context *verbs_open(const char *name);

/* The number of the first port that is active, or else of the last, with its state. 0 after a failure. */
uint8_t verbs_find_port(struct ibv_context *context, struct ibv_port_attr *state);

/* The index of the GID that holds the port's IPv4 address, among its first `count`, or -1. */
int verbs_ipv4_gid(struct ibv_context *context, uint8_t port, int count);
#endif
