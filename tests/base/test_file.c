/* Files, and the JSON in them. The tests run in a folder of their own. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json.h"
#include "folder.h"

#define save(path, bytes) assert_ok(file_write(path, bytes, sizeof(bytes) - 1))

static void assert_text(const char *path, const char *expected)
{
    struct buffer text = {0};
    assert_ok(file_read_text(path, 64, &text));
    assert_string_equal(text.data, expected);
    buffer_free(&text);
}

static void every_encoding_gives_utf8(void **state)
{
    (void)state;
    save("empty", "");
    assert_text("empty", "");
    save("marked", "\xef\xbb\xbfhé😀");
    assert_text("marked", "hé😀");
    save("little", "\xff\xfeh\0\xe9\0\x3d\xd8\0\xde");
    assert_text("little", "hé😀");
    save("big", "\xfe\xff\0h\0\xe9\xd8\x3d\xde\0");
    assert_text("big", "hé😀");
}

static void a_large_file_is_refused_unread(void **state)
{
    (void)state;
    struct buffer text = {0};
    save("huge", "");
    assert_int_equal(truncate("huge", (off_t)1 << 40), 0);
    assert_refused(file_read_text("huge", (size_t)1 << 39, &text), "huge is larger than the limit");
}

static void only_values_count_towards_their_limit(void **state)
{
    (void)state;
    size_t size = JSON_MOST_VALUES + 8;
    char *text = memset(allocate(size, 1), ',', size);
    assert_refused(json_parse("it", text, size), "it has more than the limit of 8388608 JSON values");
    assert_refused(json_parse_within("it", text, size, 9), "it has more than the limit");
    text[0] = text[2] = text[size - 1] = '"';
    text[1] = '\\';
    json_t *string = json_parse("it", text, size);
    assert_int_equal(json_string_length(string), size - 3);
    json_decref(string);
    free(text);
}

static void unreadable_text_is_named(void **state)
{
    (void)state;
    struct buffer text = {0};
    assert_refused(file_read_text("absent", 64, &text), "cannot open absent");
    save("lone", "\xff\xfe\x3d\xd8h\0");
    assert_refused(file_read_text("lone", 64, &text), "lone starts as UTF-16");
    save("odd", "\xff\xfeh");
    assert_refused(file_read_text("odd", 64, &text), "odd starts as UTF-16");
    save("pointer", "version https://git-lfs.github.com/spec/v1\n");
    assert_refused(file_read_text("pointer", 64, &text), "pointer is a Git LFS pointer");
    save("five", "12345");
    assert_refused(file_read_text("five", 4, &text), "five is larger than the limit of 4 bytes");
    assert_ok(file_read_text("five", 5, &text));
    buffer_free(&text);
}

static void reads_reach_past_4_gib(void **state)
{
    (void)state;
    const uint64_t offset = (uint64_t)5 << 30;
    char found[5] = "";
    int descriptor = open("sparse", O_RDWR | O_CREAT, 0600);
    assert_int_equal(pwrite(descriptor, "yoke", 4, (off_t)offset), 4);
    assert_ok(file_read_at(descriptor, "sparse", offset, found, 4));
    assert_string_equal(found, "yoke");
    assert_refused(file_read_at(descriptor, "sparse", offset + 1, found, 4), "sparse is cut off");
    close(descriptor);
}

static void a_draft_appears_whole_or_not_at_all(void **state)
{
    (void)state;
    assert_ok(folder_create("a/b") && folder_create("a/b"));
    save("a/b/file", "old");
    for (int keep = 0; keep < 2; keep++) {
        struct temp_file temp_file;
        assert_ok(temp_file_open(&temp_file, "a/b/file") && temp_file_write(&temp_file, "new", 3));
        assert_text("a/b/file", "old");
        assert_int_equal(temp_file_close(&temp_file, keep), keep);
    }
    assert_text("a/b/file", "new");
    assert_true(file_exists("a/b/file") && !folder_exists("a/b/file") && !file_exists("a/b"));
    assert_refused(folder_create("a/b/file/c"), "cannot create the folder a/b/file");
    assert_refused(file_write("absent/file", "", 0), "cannot create absent/file");
    assert_true(unlink("a/b/file") == 0 && rmdir("a/b") == 0); /* nothing else was left in it */
}

static void json_is_read_as_python_writes_it(void **state)
{
    (void)state;
    save("config", "\xef\xbb\xbf{\"text\": \"\\\"NaN\",\r\n\"a\": NaN, \"b\": -Infinity, \"c\": 1}\r\n");
    json_t *config = json_read_object(".", "config", true);
    assert_int_equal(json_object_size(config), 4);
    assert_true(json_text_is(config, "text", "\"NaN") && json_member(config, "c"));
    assert_false(json_member(config, "a") || json_member(config, "b") || json_text(config, "c"));
    json_decref(config);
    config = json_read_object(".", "absent", false);
    assert_true(json_is_object(config) && json_object_size(config) == 0);
    json_decref(config);
}

static void bad_json_is_named(void **state)
{
    (void)state;
    assert_refused(json_read_object(".", "absent", true), "cannot open ./absent");
    save("list", "[]");
    assert_refused(json_read_object(".", "list", false), "list must hold a JSON object");
    save("short", "{\"a\":\n[1,");
    assert_refused(json_read("short"), "short is cut off");
    save("comma", "{\"a\": NaN,\n}");
    assert_refused(json_read("comma"), "comma is not valid JSON: line 2");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_encoding_gives_utf8),
        cmocka_unit_test(a_large_file_is_refused_unread),
        cmocka_unit_test(only_values_count_towards_their_limit),
        cmocka_unit_test(unreadable_text_is_named),
        cmocka_unit_test(reads_reach_past_4_gib),
        cmocka_unit_test(a_draft_appears_whole_or_not_at_all),
        cmocka_unit_test(json_is_read_as_python_writes_it),
        cmocka_unit_test(bad_json_is_named),
    };
    return cmocka_run_group_tests(tests, enter_folder, remove_folder);
}
