#include "base/address.h"

#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"

/* Fills in the texts from the socket address. */
static bool describe(struct address *address)
{
    char port[6];
    if (getnameinfo(&address->any, address->size, address->ip, sizeof address->ip, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return failure("an address is neither IPv4 nor IPv6");
    bool six = address->any.sa_family == AF_INET6;
    char text[sizeof address->text];
    snprintf(text, sizeof text, six ? "[%s]:%s" : "%s:%s", address->ip, port);
    memcpy(address->text, text, sizeof text);
    return true;
}

bool address_copy(struct address *address, const struct sockaddr *source)
{
    if (!source || (source->sa_family != AF_INET && source->sa_family != AF_INET6))
        return false;
    *address =
        (struct address){.size = source->sa_family == AF_INET ? sizeof address->four : sizeof address->six};
    memcpy(&address->six, source, address->size);
    return describe(address);
}

bool address_of_socket(int socket, struct address *address)
{
    *address = (struct address){.size = sizeof address->six};
    if (getsockname(socket, &address->any, &address->size) != 0)
        return system_failure("cannot read a socket's address");
    return describe(address);
}

bool address_make(struct address *address, const char *ip, int port)
{
    if (port < 0 || port > LAST_PORT)
        return failure("port %d is not between 0 and %d", port, LAST_PORT);
    char service[12];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM}, *found;
    if (getaddrinfo(ip, service, &hints, &found) != 0)
        return failure("'%s' is not an IP address", ip);
    bool ok = address_copy(address, found->ai_addr);
    freeaddrinfo(found);
    return ok;
}

bool address_parse(struct address *address, const char *text)
{
    const char *colon = strrchr(text, ':');
    size_t digits = colon ? strspn(colon + 1, "0123456789") : 0;
    if (digits == 0 || digits > 5 || colon[1 + digits] || colon - text >= ADDRESS_TEXT)
        return failure("'%s' is not of the form IP:PORT", text);
    int bracket = text[0] == '[' && colon[-1] == ']';
    char ip[ADDRESS_TEXT];
    snprintf(ip, sizeof ip, "%.*s", (int)(colon - text) - 2 * bracket, text + bracket);
    return address_make(address, ip, (int)strtol(colon + 1, NULL, 10));
}

int address_port(const struct address *address)
{
    return ntohs(address->any.sa_family == AF_INET ? address->four.sin_port : address->six.sin6_port);
}

bool address_is_loopback(const struct address *address)
{
    return strncmp(address->ip, "127.", 4) == 0 || strcmp(address->ip, "::1") == 0;
}

/* Looks through this host's addresses for `ip`, or else for an IPv4 address on interface `index`. Returns the
 * index of the interface that has it, or 0. */
static unsigned find_ours(const char *ip, unsigned index, struct address *found)
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return 0;
    unsigned match = 0;
    for (const struct ifaddrs *one = all; one && !match; one = one->ifa_next)
        if (address_copy(found, one->ifa_addr) &&
            (ip ? strcmp(found->ip, ip) == 0
                : found->any.sa_family == AF_INET && if_nametoindex(one->ifa_name) == index))
            match = if_nametoindex(one->ifa_name);
    freeifaddrs(all);
    return match;
}

bool address_is_ours(const struct address *address)
{
    struct address found;
    return find_ours(address->ip, 0, &found);
}

size_t address_list_ours(struct address *addresses, size_t most, int port)
{
    static const int families[] = {AF_INET, AF_INET6};
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return 0;
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(families); i++)
        for (const struct ifaddrs *one = all; one && count < most; one = one->ifa_next) {
            struct address found;
            bool usable = one->ifa_flags & IFF_RUNNING && !(one->ifa_flags & IFF_LOOPBACK) &&
                          address_copy(&found, one->ifa_addr) && found.any.sa_family == families[i] &&
                          (families[i] == AF_INET || !IN6_IS_ADDR_LINKLOCAL(&found.six.sin6_addr));
            count += usable && address_make(&addresses[count], found.ip, port);
        }
    freeifaddrs(all);
    return count;
}

uint64_t address_hash_ours(void)
{
    struct address addresses[64];
    uint64_t hash = 0;
    for (size_t i = address_list_ours(addresses, COUNT_OF(addresses), 0); i-- > 0;)
        hash += hash_bytes(0, addresses[i].ip, strlen(addresses[i].ip));
    return hash | 1;
}

bool address_make_shareable(struct address *address)
{
    if (address->any.sa_family != AF_INET6 || !IN6_IS_ADDR_LINKLOCAL(&address->six.sin6_addr))
        return true;
    struct address found;
    if (!find_ours(NULL, address->six.sin6_scope_id, &found))
        return failure("the interface of %s has no IPv4 address", address->ip);
    *address = found;
    return true;
}

bool address_facing(const struct address *target, struct address *ours)
{
    /* Connecting a datagram socket picks a route and sends nothing. Any port but 0 will do. */
    struct address far;
    if (!address_make(&far, target->ip, 1))
        return false;
    int descriptor = socket(far.any.sa_family, SOCK_DGRAM, 0);
    bool ok = descriptor >= 0 && connect(descriptor, &far.any, far.size) == 0
                  ? address_of_socket(descriptor, ours)
                  : system_failure("cannot reach %s", target->ip);
    if (descriptor >= 0)
        close(descriptor);
    return ok;
}

static int configure(int descriptor)
{
    if (descriptor < 0) {
        error_set_system("cannot open a socket");
        return -1;
    }
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    fcntl(descriptor, F_SETFL, O_NONBLOCK);
    setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return descriptor;
}

int address_bind(struct address *address)
{
    int descriptor = configure(socket(address->any.sa_family, SOCK_STREAM, 0));
    if (descriptor < 0)
        return -1;
    /* A chosen port may still have the last job's closed connections. A free one is shared with nobody. */
    int reuse = address_port(address) != 0;
    setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof reuse);
    if (bind(descriptor, &address->any, address->size) != 0)
        error_set_system("cannot listen on %s", reuse ? address->text : address->ip);
    else if (address_of_socket(descriptor, address))
        return descriptor;
    close(descriptor);
    return -1;
}

int address_dial(const struct address *address)
{
    int descriptor = configure(socket(address->any.sa_family, SOCK_STREAM, 0));
    if (descriptor < 0 || connect(descriptor, &address->any, address->size) == 0 || errno == EINPROGRESS)
        return descriptor;
    int cause = errno;
    error_set_system("cannot connect to %s", address->text);
    close(descriptor);
    errno = cause;
    return -1;
}

int address_accept(int listener)
{
    return configure(accept(listener, NULL, NULL));
}

bool address_connected(int socket)
{
    struct address far = {.size = sizeof far.six};
    return getpeername(socket, &far.any, &far.size) == 0;
}

unsigned address_interface(int socket)
{
    struct address ours, found;
    return address_of_socket(socket, &ours) ? find_ours(ours.ip, 0, &found) : 0;
}
