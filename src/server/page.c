#include "server/page.h"

#include "base/memory.h"

#define SCRIPT "text/javascript; charset=utf-8"

const struct page_file *page_find(const char *path)
{
    static const struct page_file files[] = {
        {"/", "text/html; charset=utf-8", index_html},
        {"/page.css", "text/css; charset=utf-8", page_css},
        {"/page.js", SCRIPT, page_js},
        {"/api.js", SCRIPT, api_js},
        {"/chat.js", SCRIPT, chat_js},
        {"/cluster.js", SCRIPT, cluster_js},
        {"/conversations.js", SCRIPT, conversations_js},
        {"/dom.js", SCRIPT, dom_js},
        {"/markdown.js", SCRIPT, markdown_js},
    };
    for (size_t i = 0; i < COUNT_OF(files); i++)
        if (strcmp(path, files[i].path) == 0)
            return &files[i];
    return NULL;
}
