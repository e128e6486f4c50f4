#include "image/source.h"

#include <curl/curl.h>
#include <limits.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/memory.h"
#include "hub/http.h"
#include "image/decode.h"

enum { DOWNLOAD_SECONDS = 60 };

static const char BASE64[] = ";base64,";

static bool has_prefix(const char *text, const char *prefix)
{
    return strncasecmp(text, prefix, strlen(prefix)) == 0;
}

static bool too_large(void)
{
    return failure("it is larger than the limit of %d MiB", LARGEST_IMAGE_FILE >> 20);
}

/* Clients wrap lines, drop the padding, and use either alphabet. */
static bool read_data_url(const char *url, struct buffer *file)
{
    const char *start = strstr(url, BASE64);
    if (!start)
        return failure("its data URL is not in base64");
    start += strlen(BASE64);
    size_t length = strlen(start), size = 0;
    int variant = strpbrk(start, "-_") ? sodium_base64_VARIANT_URLSAFE_NO_PADDING
                                       : sodium_base64_VARIANT_ORIGINAL_NO_PADDING;
    if (length / 4 * 3 > LARGEST_IMAGE_FILE)
        return too_large();
    if (!buffer_extend(file, length / 4 * 3 + 2))
        return false;
    if (sodium_base642bin((uint8_t *)file->data, file->size, start, length, "= \r\n", &size, NULL, variant) !=
        0)
        return failure("its base64 is malformed");
    buffer_truncate(file, size);
    return true;
}

static size_t receive(char *bytes, size_t one, size_t size, void *context)
{
    struct buffer *file = context;
    (void)one;
    file->failed |= file->size + size > LARGEST_IMAGE_FILE && !too_large();
    return !file->failed && buffer_append(file, bytes, size) ? size : 0;
}

static bool download(const char *url, struct buffer *file)
{
    CURL *curl = http_create_handle(false);
    if (!curl)
        return false;
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, (long)DOWNLOAD_SECONDS);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, file);
    CURLcode code = curl_easy_perform(curl);
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_cleanup(curl);
    if (code == CURLE_HTTP_RETURNED_ERROR)
        return failure("its URL gives status %ld", status);
    return !file->failed &&
           (code == CURLE_OK || failure("it cannot be fetched: %s", curl_easy_strerror(code)));
}

/* Links are resolved first. A file outside gets the same answer whether it exists or not. */
static bool read_path(const struct image_access *access, const char *path, struct buffer *file)
{
    char root[PATH_MAX], found[PATH_MAX];
    struct stat status;
    if (access->any_file)
        return file_read_bytes(path, LARGEST_IMAGE_FILE, file);
    if (!realpath(access->folder, root))
        return system_failure("cannot open the folder for images");
    char *whole = *path == '/' ? format_text("%s", path) : format_text("%s/%s", root, path);
    bool inside = whole && realpath(whole, found) && text_starts_with(found, root) &&
                  (!root[1] || found[strlen(root)] == '/') && stat(found, &status) == 0 &&
                  S_ISREG(status.st_mode);
    deallocate(whole);
    return inside ? file_read_bytes(found, LARGEST_IMAGE_FILE, file)
                  : failure("it is no file in the folder that images may come from");
}

static bool read_file_url(const struct image_access *access, const char *url, struct buffer *file)
{
    char *path = curl_easy_unescape(NULL, url + strlen("file://"), 0, NULL);
    bool ok = path ? read_path(access, path, file) : failure("out of memory");
    curl_free(path);
    return ok;
}

bool image_source_read(const char *source, const struct image_access *access, struct buffer *file)
{
    if (has_prefix(source, "data:"))
        return read_data_url(source, file);
    if (has_prefix(source, "http://") || has_prefix(source, "https://"))
        return access->urls ? download(source, file)
                            : failure("it is named by a URL, and fetching those is not turned on; send it as "
                                      "base64 in a data URL");
    if (!access->folder && !access->any_file)
        return failure(
            "it is no data URL, and reading files is not turned on; send it as base64 in a data URL");
    return has_prefix(source, "file://") ? read_file_url(access, source, file)
                                         : read_path(access, source, file);
}

json_t *image_data_url(const struct buffer *file)
{
    size_t size = sodium_base64_ENCODED_LEN(file->size, sodium_base64_VARIANT_ORIGINAL);
    char *text = allocate(size, 1);
    json_t *url = text ? json_pack("s++", "data:", BASE64,
                                   sodium_bin2base64(text, size, (const uint8_t *)file->data, file->size,
                                                     sodium_base64_VARIANT_ORIGINAL))
                       : NULL;
    deallocate(text);
    return url;
}
