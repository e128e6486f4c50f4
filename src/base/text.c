#include "base/text.h"

#include <iconv.h>
#include <stdint.h>
#include <string.h>
#include <utf8proc.h>

static bool decode_utf16(const char *name, struct buffer *text)
{
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return system_failure("cannot read %s, which is UTF-16", name);
    struct buffer decoded = {0};
    size_t unread = text->size, room = unread / 2 * 3;
    char *from = text->data, *to = buffer_extend(&decoded, room);
    bool ok = to && (iconv(converter, &from, &unread, &to, &room) != (size_t)-1 ||
                     failure("%s starts as UTF-16 but is not; save it as UTF-8", name));
    iconv_close(converter);
    buffer_truncate(&decoded, decoded.size - room);
    buffer_free(text);
    *text = decoded;
    return ok;
}

bool text_decode(const char *name, struct buffer *text)
{
    const char *start = text->size ? text->data : "";
    if (strncmp(start, "\xff\xfe", 2) == 0 || strncmp(start, "\xfe\xff", 2) == 0)
        return decode_utf16(name, text);
    if (strncmp(start, "\xef\xbb\xbf", 3) == 0)
        buffer_remove_front(text, 3);
    return true;
}

size_t text_valid_size(const char *bytes, size_t size)
{
    size_t at = 0;
    for (ptrdiff_t length; at < size; at += length) {
        const uint8_t *next = (const uint8_t *)bytes + at;
        if ((length = *next < 0x80 ? 1 : utf8proc_iterate(next, (ptrdiff_t)(size - at), &(int32_t){0})) < 0)
            break;
    }
    return at;
}

bool text_append_mended(struct buffer *text, const char *bytes, size_t size)
{
    for (size_t at = 0; at < size; at++) {
        size_t valid = text_valid_size(bytes + at, size - at);
        buffer_append(text, bytes + at, valid);
        if ((at += valid) < size)
            buffer_append_text(text, "\xef\xbf\xbd");
    }
    return !text->failed;
}
