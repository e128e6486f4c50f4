/* A pipe whose bytes cross another pipe in encrypted records. */
#pragma once

#include "comm/cipher.h"
#include "comm/framing.h"

/* Takes over `carrier`, also when it fails. */
struct pipe *sealed_pipe(struct pipe *carrier, const struct ciphers *ciphers);
