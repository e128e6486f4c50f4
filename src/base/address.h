/* IP addresses with a port. They are always numbers, so nothing here waits for a name server. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

enum { ADDRESS_TEXT = 80, LAST_PORT = 65535 };

struct address {
    union {
        struct sockaddr any;
        struct sockaddr_in four;
        struct sockaddr_in6 six;
    };
    socklen_t size;
    char ip[ADDRESS_TEXT];
    char text[ADDRESS_TEXT + 8]; /* 10.0.0.1:80 or [::1]:80 */
};

bool address_make(struct address *address, const char *ip, int port);
bool address_parse(struct address *address, const char *text);
bool address_copy(struct address *address, const struct sockaddr *source); /* false unless that is of IP */
bool address_of_socket(int socket, struct address *address);               /* its own end */

int address_port(const struct address *address);
bool address_is_loopback(const struct address *address);
bool address_is_ours(const struct address *address);

/* Lists up to `most` addresses at which other hosts might reach this one, IPv4 first, and gives their count.
 */
size_t address_list_ours(struct address *addresses, size_t most, int port);
uint64_t address_hash_ours(void); /* of those; never 0 */

/* The address from which this host would reach `target`. */
bool address_facing(const struct address *target, struct address *ours);

/* A link-local IPv6 address of ours means nothing to another host. Replaces it with the IPv4 address of
 * its interface, and fails if there is none. Other addresses stay. */
bool address_make_shareable(struct address *address);

/* These return a TCP socket that never blocks, delays no small write and is closed on exec, or -1. */
int address_bind(struct address *address);       /* replaces port 0 with a free one */
int address_dial(const struct address *address); /* the connection may still be under way */
int address_accept(int listener);

bool address_connected(int socket);

/* The index of the interface that has a socket's own address, or 0. */
unsigned address_interface(int socket);
