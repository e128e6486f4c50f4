#include "node/invitation.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/address.h"
#include "base/file.h"
#include "base/folder.h"
#include "base/memory.h"
#include "node/home.h"

#define PREFIX "yoke1-"
#define FOLDER "invitations"

enum { SECRET_BYTES = 16, CHECKSUM_BYTES = 4, BASE64 = sodium_base64_VARIANT_URLSAFE_NO_PADDING };

struct entry_name {
    char text[sizeof FOLDER + KEY_TEXT];
};

static struct entry_name entry_of(const char *text)
{
    uint8_t hash[KEY_SIZE];
    struct entry_name name = {FOLDER "/"};
    crypto_generichash(hash, sizeof hash, (const uint8_t *)text, strlen(text), NULL, 0);
    sodium_bin2hex(name.text + sizeof FOLDER, KEY_TEXT, hash, sizeof hash);
    return name;
}

static void checksum(const void *bytes, size_t size, uint8_t hash[static crypto_generichash_BYTES])
{
    crypto_generichash(hash, crypto_generichash_BYTES, bytes, size, NULL, 0);
}

char *invitation_encode(const struct roster *roster)
{
    uint8_t head[KEY_SIZE + SECRET_BYTES], hash[crypto_generichash_BYTES];
    sodium_hex2bin(head, KEY_SIZE, roster->own, KEY_TEXT - 1, NULL, NULL, NULL);
    randombytes_buf(head + KEY_SIZE, SECRET_BYTES);
    struct buffer bytes = {0};
    buffer_append(&bytes, head, sizeof head);
    buffer_append_text(&bytes, roster_name(roster, roster->own));
    const json_t *addresses = json_member(roster_own(roster), "addresses");
    for (size_t i = 0; i < json_array_size(addresses); i++)
        buffer_print(&bytes, " %s", json_string_value(json_array_get(addresses, i)));
    checksum(bytes.data, bytes.size, hash);
    char text[LONGEST_INVITATION];
    bool ok = buffer_append(&bytes, hash, CHECKSUM_BYTES);
    if (ok)
        sodium_bin2base64(text, sizeof text, (const uint8_t *)bytes.data, bytes.size, BASE64);
    buffer_free(&bytes);
    return ok ? format_text(PREFIX "%s", text) : NULL;
}

static bool is_open(const char *entry)
{
    json_t *record = home_read(entry);
    bool open = json_number_value(json_member(record, "expires")) > (double)time(NULL);
    json_decref(record);
    return open;
}

static bool remove_if_expired(void *context, const char *path, const char *name)
{
    (void)context;
    struct entry_name entry;
    snprintf(entry.text, sizeof entry.text, FOLDER "/%s", name);
    if (strlen(name) == KEY_TEXT - 1 && !is_open(entry.text))
        remove(path);
    return true;
}

char *invitation_issue(const struct roster *roster, double seconds)
{
    char *folder = home_path(FOLDER), *text = invitation_encode(roster);
    json_t *record = json_pack("{s:f}", "expires", (double)time(NULL) + seconds);
    bool ok = folder && text && folder_create(folder) && folder_visit(folder, "*", remove_if_expired, NULL) &&
              home_write(entry_of(text).text, record);
    json_decref(record);
    free(folder);
    if (ok)
        return text;
    free(text);
    return NULL;
}

static bool take_words(char *words, struct invitation *invitation)
{
    char *rest, *name = strtok_r(words, " ", &rest);
    if (!name || !members_check_name(name))
        return false;
    snprintf(invitation->name, sizeof invitation->name, "%s", name);
    for (char *word; (word = strtok_r(NULL, " ", &rest));)
        if (json_array_size(invitation->addresses) == MOST_NODE_ADDRESSES ||
            !address_parse(&(struct address){0}, word) ||
            json_array_append_new(invitation->addresses, json_of_text(word)) != 0)
            return false;
    return true;
}

bool invitation_decode(const char *text, struct invitation *invitation)
{
    *invitation = (struct invitation){.addresses = json_new_array()};
    if (!text_starts_with(text, PREFIX))
        return failure("that is no invitation: `yoke invite` prints one word that starts with " PREFIX);
    uint8_t bytes[LONGEST_INVITATION], hash[crypto_generichash_BYTES];
    size_t size = 0;
    text += strlen(PREFIX);
    bool ok = sodium_base642bin(bytes, sizeof bytes, text, strlen(text), NULL, &size, NULL, BASE64) == 0 &&
              size > KEY_SIZE + SECRET_BYTES + CHECKSUM_BYTES;
    if (ok) {
        checksum(bytes, size -= CHECKSUM_BYTES, hash);
        ok = memcmp(hash, bytes + size, CHECKSUM_BYTES) == 0;
        bytes[size] = '\0';
        sodium_bin2hex(invitation->key, sizeof invitation->key, bytes, KEY_SIZE);
    }
    return (ok && take_words((char *)bytes + KEY_SIZE + SECRET_BYTES, invitation)) ||
           failure("the invitation is cut off or altered; copy all of it");
}

#define NOT_OPEN                                                                                             \
    "the invitation has been used, has expired or is not this machine's; `yoke invite` makes another"

bool invitation_check(const char *text)
{
    return is_open(entry_of(text).text) || failure(NOT_OPEN);
}

bool invitation_redeem(const char *text)
{
    return invitation_check(text) && (home_remove(entry_of(text).text) || failure(NOT_OPEN));
}
