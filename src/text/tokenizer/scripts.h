/* The UnicodeScripts pre-tokenizer, as a pattern that matches each of its words. */
#pragma once

struct pattern *pattern_of_scripts(void);
