/* What machines ask of each other's nodes. A request has a "protocol" and names what to "do". An answer that
 * is a refusal has only an "error", and "removed" if the caller's key was.
 *
 *     join       invitation, its record, named        the "members", and the "version". Anyone may ask this
 *     sync       members                              the "members", with the caller's taken in
 *     describe                                        "version", "memory_bytes", "device" and "links"
 *     agent      session, installed                   nothing; the connection then carries launch/channel.h
 */
#pragma once

#include "node/dial.h"

enum { NODE_PROTOCOL = 1 };

json_t *request_make(const char *what, json_t *members); /* takes the reference to more members, or NULL */

/* Gives the answer, which may be a refusal. */
json_t *request_exchange(struct node_link *link, const json_t *request);

/* Fails with the error of a refusal, and for NULL. */
bool request_was_granted(const json_t *answer);

/* Asks these members at once, and gives an object with each key's answer, which has the "address" that was
 * reached. A failure counts as a refusal. Takes the reference to the request. */
json_t *request_of_each(const struct roster *roster, const char *const *keys, size_t count, json_t *request);
