/* The flags and commands of mlx-lm that have no counterpart here. Each is harmless, or is refused with what
 * to do instead. */
#pragma once

#include <stdbool.h>

struct mlx_flag {
    const char *commands, *names; /* as in struct flag; no commands stand for all */
    bool takes_value;
    const char *harmless_value; /* which asks for what yoke does anyway; may be NULL */
    const char *refusal;        /* NULL if the flag changes no result */
};

extern const struct mlx_flag MLX_FLAGS[]; /* ends with a zeroed one */

/* Why one of mlx-lm's commands is missing, or NULL for any other word. */
const char *mlx_command_refusal(const char *command);
