/* Reads the messages of `yoke chat`: edited on a terminal, and otherwise one to a line. */
#pragma once

struct line_editor *line_editor_open(void);
void line_editor_close(struct line_editor *self); /* takes NULL too */

/* A message without its final newline, or NULL when input ends. Release it with free. */
char *line_editor_read(struct line_editor *self);
