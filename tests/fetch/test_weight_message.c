/* Whatever a peer names, a rank reads and writes only the bytes of its job's model. */
#include <stdlib.h>

#include "base/json.h"
#include "fetch/weight_message.h"
#include "folder.h"

#define KEY "0123456789012345678901234567890123456789"
#define COMMIT "\"name\": \"a/b\", \"revision\": \"main\", \"commit\": \"" KEY "\""

static struct store *whole_store(uint64_t size)
{
    put_file("0123456789", "model/weights");
    assert_int_equal(truncate("model/weights", (off_t)size), 0);
    put_file("secret", "model/other");
    json_t *names = json_pack("{sb}", "weights", true);
    struct store *store = store_of_folder("model", names);
    json_decref(names);
    assert_ok(store);
    return store;
}

/* Of a manifest with these members, and one file of 6 bytes. */
static struct store *told_store(const char *members, const char *name, const char *key)
{
    setenv("YOKE_CACHE", "cache/slices", 1);
    setenv("HF_HUB_CACHE", "cache/hub", 1);
    char *text =
        format_text("{%s, \"files\": [{\"name\": \"%s\", \"key\": \"%s\", \"size\": 6, \"whole\": true}]}",
                    members, name, key);
    struct store *store = store_open(json_parse("the manifest", text, strlen(text)), true);
    free(text);
    return store;
}

/* Whether it was served. If so, it must have brought `expected`. */
static bool serves(struct store *store, struct byte_region region, const char *to_keep, const char *expected)
{
    struct weight_message reply,
        request = {.kind = to_keep ? WEIGHT_MESSAGE_KEEP_BYTES : WEIGHT_MESSAGE_ASK_BYTES,
                   .regions = &region,
                   .count = 1,
                   .data = to_keep,
                   .size = to_keep ? strlen(to_keep) : 0};
    struct buffer message = {0};
    bool served = weight_message_serve(store, &request, &message);
    if (served) {
        assert_ok(read_weight_message(&message, &reply));
        assert_string_equal(reply.data, expected);
    }
    buffer_free(&message);
    return served;
}

static void only_ranges_of_the_models_files_are_read(void **state)
{
    (void)state;
    struct store *store = whole_store(10);
    assert_ok(serves(store, (struct byte_region){0, 1, 3, {1, 3}, {1, 3}, 0}, NULL, "5689"));
    const struct byte_region outside[] = {
        {1, 0, 6, {0, 1}, {0, 6}, 0},          {0, 0, 11, {0, 1}, {0, 11}, 0},
        {0, 2, 3, {1, 3}, {1, 3}, 0},          {0, 0, 3, {0, 1}, {0, 4}, 0},
        {0, UINT64_MAX, 2, {0, 1}, {1, 2}, 0}, {0, 0, 2, {(1ull << 63) - 1, 1ull << 63}, {0, 2}, 0},
        {0, 0, 0, {0, 1}, {0, 0}, 0},          {0, 0, 2, {3, 1}, {0, 2}, 0},
    };
    for (size_t i = 0; i < COUNT_OF(outside); i++)
        assert_refused(serves(store, outside[i], NULL, ""), "makes no sense");
    assert_refused(serves(store, (struct byte_region){0, 0, 2, {0, 1}, {0, 2}, 0}, "ab", ""),
                   "makes no sense");
    store_close(store);
}

static void rows_far_apart_take_no_memory_for_what_is_between(void **state)
{
    (void)state;
    uint64_t half = 1ull << 39;
    struct store *store = whole_store(2 * half);
    assert_ok(serves(store, (struct byte_region){0, 0, half, {0, 2}, {1, 3}, 0}, NULL, "12"));
    assert_refused(serves(store, (struct byte_region){0, 0, half, {0, 1}, {0, half}, 0}, NULL, ""),
                   "makes no sense");
    store_close(store);
}

static void a_manifest_opens_no_file_of_a_folder(void **state)
{
    (void)state;
    put_file("secret", "model/other");
    struct store *store = told_store("\"name\": \"model\"", "../model/other", KEY);
    struct byte_region all = {0, 0, 6, {0, 1}, {0, 6}, 0};
    assert_ok(store);
    assert_refused(serves(store, all, NULL, ""), "is not on this machine");
    assert_refused(serves(store, all, "too long", ""), "makes no sense");
    assert_ok(serves(store, all, "public", "") && serves(store, all, NULL, "public"));
    assert_non_null(strstr(store->shards[0].packs[0].path, "cache/slices/"));
    store_close(store);
    struct buffer text = {0};
    assert_ok(file_read_text("model/other", 9, &text));
    assert_string_equal(text.data, "secret");
    buffer_free(&text);
}

static void a_manifest_cannot_leave_the_caches(void **state)
{
    (void)state;
    assert_refused(told_store(COMMIT, "../../other", KEY), "malformed");
    assert_refused(told_store(COMMIT, "/other", KEY), "malformed");
    assert_refused(told_store("\"name\": \"model\"", "weights", "../../other"), "malformed");
    assert_refused(
        told_store("\"name\": \"a/b\", \"revision\": \"main\", \"commit\": \"..\"", "weights", KEY),
        "malformed");
    assert_refused(
        told_store("\"name\": \"../none\", \"revision\": \"main\", \"commit\": \"" KEY "\"", "weights", KEY),
        "no model id");
    assert_false(folder_exists("cache"));
    char *place = store_place("cache", "../../other");
    assert_null(strchr(place + strlen("cache/"), '/'));
    free(place);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        unit_test_in_folder(only_ranges_of_the_models_files_are_read),
        unit_test_in_folder(rows_far_apart_take_no_memory_for_what_is_between),
        unit_test_in_folder(a_manifest_opens_no_file_of_a_folder),
        unit_test_in_folder(a_manifest_cannot_leave_the_caches),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
