/* The files of page/. */
#pragma once

/* The build turns them into these arrays. Each ends with a NUL. */
extern const unsigned char index_html[], page_css[], page_js[], api_js[], chat_js[], cluster_js[],
    conversations_js[], dom_js[], markdown_js[];

struct page_file {
    const char *path, *type;
    const unsigned char *text;
};

const struct page_file *page_find(const char *path); /* or NULL */
