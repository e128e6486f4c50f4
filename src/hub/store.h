/* A model's weight files as this machine has them.
 *
 * A manifest says which they are, the same on every rank. It has the model's "name", which is its id or the
 * full path of its folder on rank 0, for an id its "revision" and "commit", and "files", each with a "name",
 * a "key" and a "size". GGUF files have "container": "gguf", any "variant" that chose them, and in a folder
 * the first one's path as their name. */
#pragma once

#include "base/json.h"
#include "base/memory.h"
#include "hub/shard.h"

enum { MOST_SHARDS = 1 << 16 };

enum store_kind { STORE_MODEL, STORE_ADAPTER, STORE_DRAFT_HEAD, STORE_KINDS };

struct store;

/* Makes the store have a tidy list of regions that it lacks. */
typedef bool store_supplier(void *context, struct store *store, const struct byte_regions *missing);

struct store {
    enum store_kind kind;
    json_t *manifest;
    const char *name, *revision, *commit; /* the last two are NULL for a folder */
    const char *folder;                   /* for slices; NULL if every file was whole */
    struct shard *shards;
    size_t count;
    bool offline; /* the hub cannot be asked */
    bool is_gguf;
    size_t sidecars; /* how many of the last GGUF files are an mmproj or an MTP layer, and no parts of the
                        model */
    store_supplier *supplier;
    void *context;
    struct arena arena;
};

/* Of files in a plain folder, whose names are the keys of an object. */
struct store *store_of_folder(const char *folder, json_t *names);
struct store *store_of_gguf(const char *folder, json_t *names, size_t sidecars);

/* Takes the reference to the manifest, which may be NULL after a failure, and checks it. Unless it
 * `uses_whole`, it leaves the Hugging Face cache's files aside. */
struct store *store_open(json_t *manifest, bool uses_whole);

/* The store of rank 0's manifest: the same folder if it has the same files here, or else slices that the
 * supplier brings. Training rewrites an adapter in place, so a copy of the same name proves nothing. */
struct store *store_join(json_t *manifest, store_supplier *supplier, void *context);
void store_close(struct store *store); /* takes NULL too */

/* An entry of "files" for one that is here, and has no hash. */
json_t *store_describe_file(const char *folder, const char *name);

/* The manifest for other ranks: each file also says whether it is "whole" here. */
json_t *store_describe(const struct store *store);

/* Saves the manifest beside the slices, if there may be any, and reads one back. */
bool store_record(const struct store *store, bool replace);
json_t *store_recall(const char *root, const char *name, const char *revision, const char *variant);

/* The folder under `root` for the slices of all revisions of a model. Release it with free. */
char *store_place(const char *root, const char *name);

bool store_is_whole(const struct store *store);

/* Whether it holds a good part of its other files, and not just their headers. */
bool store_has_slices(const struct store *store);

/* Differs between two stores of one machine if their whole files were written in between. */
uint64_t store_stamp(const struct store *store);

/* Finds the packs that are on the disk now. */
bool store_scan(struct store *store);

/* Fails unless each region lies in its file. */
bool store_check(const struct store *store, const struct byte_region *regions, size_t count);

/* Appends what this machine lacks of a list. Only the packs that have the rest are then wanted. */
bool store_find_missing(struct store *store, const struct byte_regions *wanted, struct byte_regions *missing);

/* Has the supplier bring what it lacks. It is for the little that is read before there is a plan. */
bool store_obtain(struct store *store, const struct byte_regions *wanted);

/* After the model failed to open: headers that were never checked may be why, and must not stay. */
void store_forget_headers(struct store *store);
