#include "server/access.h"

#include <sodium.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { LONGEST_HOST = 255 };

/* People write origins with a final slash too. */
static bool is_listed(const char *list, const char *word)
{
    while (list && *(list += strspn(list, ", "))) {
        size_t length = strcspn(list, ", "), size = length - (list[length - 1] == '/');
        if ((size == 1 && *list == '*') || (size == strlen(word) && strncasecmp(list, word, size) == 0))
            return true;
        list += length;
    }
    return false;
}

/* With or without the ending that Bonjour gives it. */
static bool is_our_name(const char *name)
{
    char ours[LONGEST_HOST + 1] = "";
    gethostname(ours, LONGEST_HOST);
    size_t first = strcspn(ours, ".");
    return strcasecmp(name, ours) == 0 ||
           (strncasecmp(name, ours, first) == 0 && (!name[first] || strcasecmp(name + first, ".local") == 0));
}

/* A page can make a name of its own lead here, but not an address. */
bool access_check_host(const struct server *server, const char *host)
{
    if (!host)
        return true;
    char name[LONGEST_HOST + 1] = "";
    bool bracketed = *host == '[';
    size_t size = strcspn(host + bracketed, bracketed ? "]" : ":");
    memcpy(name, host + bracketed, size <= LONGEST_HOST ? size : 0);
    struct address address;
    bool local = address_is_loopback(&server->address);
    bool known = address_make(&address, name, 0)
                     ? !local || address_is_loopback(&address)
                     : strcasecmp(name, "localhost") == 0 || (!local && is_our_name(name));
    return known || is_listed(server->settings->hosts, name) || is_listed(server->settings->hosts, host) ||
           failure("this server does not answer to the name %.80s; --allowed-hosts would add it", host);
}

bool access_check_origin(const struct server *server, const char *origin, const char *host)
{
    const char *site = origin ? strstr(origin, "://") : NULL;
    return !origin || (site && host && strcasecmp(site + 3, host) == 0) ||
           is_listed(server->settings->origins, origin) ||
           failure("pages of %.80s may not use this server; --allowed-origins would let them", origin);
}

/* Compares hashes, so that the time taken tells nothing about the key. */
static bool is_key(const char *given, const char *key)
{
    unsigned char hashes[2][crypto_generichash_BYTES];
    crypto_generichash(hashes[0], sizeof *hashes, (const unsigned char *)given, strlen(given), NULL, 0);
    crypto_generichash(hashes[1], sizeof *hashes, (const unsigned char *)key, strlen(key), NULL, 0);
    return sodium_memcmp(hashes[0], hashes[1], sizeof *hashes) == 0;
}

bool access_check_key(const struct server *server, const char *authorization, const char *api_key)
{
    static const char scheme[] = "Bearer ";
    const char *key = server->settings->api_key;
    bool bears = authorization && strncasecmp(authorization, scheme, strlen(scheme)) == 0;
    return !key || (bears && is_key(authorization + strlen(scheme), key)) ||
           (api_key && is_key(api_key, key)) ||
           failure("%s", bears || api_key
                             ? "the API key is wrong"
                             : "an API key is required, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'");
}
