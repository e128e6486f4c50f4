#include "unit.h"

#include <sodium.h>

#include "comm/cipher.h"

enum { SIZE = 21 };

static const uint8_t SECRET[CIPHER_KEY_BYTES] = {7}, DATA[SIZE] = "twenty bytes of text";

static bool opens(struct cipher *cipher, const uint8_t *record)
{
    uint8_t data[SIZE];
    size_t size;
    return cipher_read_header(cipher, record, &size) && size == SIZE &&
           cipher_open(cipher, record, data, size) && memcmp(data, DATA, SIZE) == 0;
}

static void check_kind(enum cipher_kind kind)
{
    struct cipher out, in;
    cipher_start(&out, kind, SECRET);
    cipher_start(&in, kind, SECRET);
    uint8_t records[2][RECORD_HEADER + SIZE + RECORD_MOST_TAG];
    for (int i = 0; i < 2; i++)
        cipher_seal(&out, records[i], DATA, SIZE);
    assert_memory_not_equal(records[0] + RECORD_HEADER, records[1] + RECORD_HEADER, SIZE);
    for (size_t bit = 0; bit < 8 * cipher_record_size(&in, SIZE); bit++) {
        records[0][bit / 8] ^= 1 << bit % 8;
        assert_false(opens(&in, records[0]));
        records[0][bit / 8] ^= 1 << bit % 8;
    }
    assert_false(opens(&in, records[1]));
    assert_true(opens(&in, records[0]));
    assert_false(opens(&in, records[0]));
    assert_true(opens(&in, records[1]));

    struct cipher early = in;
    for (int i = 0; i < 70000; i++) {
        cipher_seal(&out, records[0], DATA, SIZE);
        assert_true(opens(&in, records[0]));
    }
    assert_memory_not_equal(early.key, in.key, sizeof in.key);
}

static void a_record_is_good_only_unchanged_and_in_its_place(void **state)
{
    (void)state;
    assert_true(sodium_init() >= 0);
    assert_true(cipher_offer() >> CIPHER_CHACHA20_POLY1305 & 1);
    for (enum cipher_kind kind = 0; kind < CIPHER_KINDS; kind++)
        if (cipher_offer() >> kind & 1)
            check_kind(kind);
}

static void the_fastest_common_kind_is_chosen(void **state)
{
    (void)state;
    uint8_t arm = 1 << CIPHER_CHACHA20_POLY1305, old = arm | 1 << CIPHER_AES256_GCM,
            recent = old | 1 << CIPHER_AEGIS128L;
    assert_int_equal(cipher_choose(recent, arm), CIPHER_CHACHA20_POLY1305);
    assert_int_equal(cipher_choose(old, recent), CIPHER_AES256_GCM);
    assert_int_equal(cipher_choose(recent, UINT8_MAX), CIPHER_AEGIS128L);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_record_is_good_only_unchanged_and_in_its_place),
        cmocka_unit_test(the_fastest_common_kind_is_chosen),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
