/* The files of page/, which the build turns into these arrays. Each ends with a NUL. */
#pragma once

extern const unsigned char index_html[], page_css[], page_js[];
